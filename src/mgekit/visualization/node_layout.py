"""Coordinates for the nodes and edges of a diagram."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mgekit.errors import UnsupportedError
from mgekit.visualization.bands import Band, partition_into_bands

type Point = tuple[float, float]
#: The centre of each node, and the polyline of each edge.
type DiagramLayout = tuple[list[Point], list[list[Point]]]
_ROW_SPACING, _LANE_SPACING = 22.0, 14.0
_PORT_SIZE: dict[str, Any] = {"width": 0.01, "height": 0.01}  # graphlay rejects zero
_OPTIONS = {
    "direction": "topbottom",
    "effort": "fast",
    "spacing": {
        "layer_gap": _ROW_SPACING,
        "node_gap": 24.0,
        "dummy_gap": _LANE_SPACING,
        "stub": 8.0,
    },
}


class _BandLayout(NamedTuple):
    """Each key is the index of a node. A port is where its edges cross the border of the band."""

    centres: dict[int, Point]
    top_ports: dict[int, Point]
    bottom_ports: dict[int, Point]
    #: The source, target and polyline of each edge. A target of None is the source's bottom port.
    routes: list[tuple[int, int | None, list[Point]]]
    top: float
    bottom: float


def compute_layout(sizes: Sequence[Point], edges: Sequence[tuple[int, int]]) -> DiagramLayout:
    """Lay out nodes of `sizes` (width, height). Each edge goes from a node to a later one.

    The time of graphlay is superlinear in the node count, so it lays out one band at a time.
    """
    try:
        import graphlay  # noqa: F401
    except ImportError:  # graphlay has no wheel for some platforms, such as Windows on ARM
        return _compute_column_layout(sizes, edges)
    centres: dict[int, Point] = {}
    routes: list[list[Point]] = []
    # By source, the polyline through earlier bands. Only the first edge that shares it draws it.
    prefixes: dict[int, list[Point]] = {}
    layout = _BandLayout({}, {}, {}, [], 0.0, 0.0)
    for band in partition_into_bands(len(sizes), edges):
        layout = _move_below(_lay_out_band(band, list(layout.bottom_ports), sizes), layout)
        centres |= layout.centres
        for source, target, points in layout.routes:
            route = prefixes.pop(source, [])
            route += points
            if target is None:
                prefixes[source] = route
            else:
                routes.append(route)
    return [centres[node] for node in range(len(sizes))], routes


def _lay_out_band(band: Band, entries: Sequence[int], sizes: Sequence[Point]) -> _BandLayout:
    """`entries` are the exits of the previous band."""
    import graphlay

    graph = graphlay.Graph()
    nodes = {node: graph.node(width=sizes[node][0], height=sizes[node][1]) for node in band.nodes}
    top_ports = {node: graph.node(**_PORT_SIZE, rank="first") for node in entries}
    bottom_ports = {node: graph.node(**_PORT_SIZE, rank="last") for node in band.exits}
    edges = [*band.edges, *((node, None) for node in band.exits)]
    sources = nodes | top_ports
    for source, target in edges:
        graph.edge(sources[source], bottom_ports[source] if target is None else nodes[target])
    try:
        layout = graphlay.layout(graph, options=_OPTIONS)
    except graphlay.GraphlayError as error:
        raise UnsupportedError(
            f"the layout of {len(sizes)} nodes failed ({error}); write .dot instead"
        ) from error
    centres = [(node["center"]["x"], node["center"]["y"]) for node in layout.nodes]
    polylines = [[(p["x"], p["y"]) for p in edge["points"]] for edge in layout.edges]
    ys = [y for polyline in polylines for _, y in polyline]
    ys += [centres[i][1] + side * sizes[n][1] / 2 for n, i in nodes.items() for side in (-1, 1)]
    return _BandLayout(
        {node: centres[index] for node, index in nodes.items()},
        {node: centres[index] for node, index in top_ports.items()},
        {node: centres[index] for node, index in bottom_ports.items()},
        [(*edge, polyline) for edge, polyline in zip(edges, polylines)],
        min(ys),
        max(ys),
    )


def _move_below(layout: _BandLayout, previous: _BandLayout) -> _BandLayout:
    """Align the ports of the latest node, and mirror the band if that brings the others closer."""
    pairs = [(x, layout.top_ports[node][0]) for node, (x, _) in previous.bottom_ports.items()]
    upper_x, lower_x = pairs[-1] if pairs else (0.0, 0.0)
    offsets = {
        sign: max((abs(a - upper_x - sign * (b - lower_x)) for a, b in pairs), default=math.inf)
        for sign in (1, -1)
    }
    sign = min(offsets, key=offsets.__getitem__)
    band_spacing = min(offsets[sign] / 2, 2 * _ROW_SPACING)  # for diagonals between the ports
    dy = previous.bottom + band_spacing - layout.top

    def move_point(point: Point) -> Point:
        return upper_x + sign * (point[0] - lower_x), point[1] + dy

    def move_points(points: dict[int, Point]) -> dict[int, Point]:
        return {node: move_point(point) for node, point in points.items()}

    return _BandLayout(
        move_points(layout.centres),
        move_points(layout.top_ports),
        move_points(layout.bottom_ports),
        [(source, target, list(map(move_point, line))) for source, target, line in layout.routes],
        layout.top + dy,
        layout.bottom + dy,
    )


def _compute_column_layout(
    sizes: Sequence[Point], edges: Sequence[tuple[int, int]]
) -> DiagramLayout:
    """Stack the nodes, and route each edge that skips a node in the nearest free lane."""
    rows, top = [], 0.0
    for _, height in sizes:
        rows.append(top + height / 2)
        top += height + _ROW_SPACING
    right_border = max(width for width, _ in sizes) / 2
    lanes: list[int] = []  # for each lane, the index of the node at which it becomes free
    routes = []
    for source, target in sorted(edges):
        (width, height), (next_width, next_height) = sizes[source], sizes[target]
        start, end = rows[source], rows[target]
        if target == source + 1:
            routes.append([(0.0, start + height / 2), (0.0, end - next_height / 2)])
            continue
        lane = next((i for i, free in enumerate(lanes) if free <= source), len(lanes))
        lanes[lane : lane + 1] = [target]
        x, start, end = right_border + (lane + 1) * _LANE_SPACING, start + 6, end - 6
        routes.append([(width / 2, start), (x, start), (x, end), (next_width / 2, end)])
    return [(0.0, y) for y in rows], routes
