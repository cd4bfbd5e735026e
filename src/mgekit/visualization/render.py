"""Rendering of a diagram as DOT, as SVG, and as a self-contained HTML page."""

import base64
import hashlib
import re
from collections.abc import Mapping
from html import escape
from importlib import resources

from mgekit.errors import UnsupportedError
from mgekit.graph.model import Model
from mgekit.limits import DRAWN
from mgekit.visualization.diagram import Diagram, DiagramNode, build_diagram
from mgekit.visualization.node_layout import Point, compute_layout

_MAX_NOTEBOOK_ELEMENTS = 1200
#: A page has one SVG for each module, and in total may exceed the limit for one by this factor.
_PAGE_LIMIT_FACTOR = 20
#: The fill and outline colours of each category.
_COLOURS = {
    "port": ("#ffffff", "#334155"),
    "product": ("#dbeafe", "#2563eb"),
    "pooling": ("#dcfce7", "#16a34a"),
    "norm": ("#f3e8ff", "#9333ea"),
    "elementwise": ("#ffedd5", "#ea580c"),
    "weight": ("#fef9c3", "#ca8a04"),
    "module": ("#e0e7ff", "#4338ca"),
    "other": ("#f1f5f9", "#64748b"),
}
_LINE_HEIGHT, _MARGIN = 15, 16


def to_dot(diagram: Diagram) -> str:
    def quote_lines(*lines: str) -> str:
        # Graphviz reads both backslashes and entities in a label.
        escaped_lines = (
            x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in lines
        )
        return '"' + "\\n".join(escaped_lines) + '"'

    rows = [f"digraph {quote_lines(diagram.title)} {{"]
    rows.append('  node [shape=box, style="filled,rounded", fontname="Helvetica", fontsize=11];')
    for index, node in enumerate(diagram.nodes):
        fill, outline = _COLOURS[node.category]
        rows.append(
            f'  n{index} [label={quote_lines(*node.lines)}, fillcolor="{fill}", color="{outline}", '
            f"tooltip={quote_lines(*(': '.join(pair) for pair in node.details))}];"
        )
    rows += [f"  n{source} -> n{target};" for source, target in diagram.edges]
    return "\n".join([*rows, "}", ""])


def to_svg(diagram: Diagram, views: Mapping[int, int] | None = None) -> str:
    """Render without a style sheet, so that the SVG looks the same in a notebook or a page.

    In a page, `views` maps the `id` of each module's diagram to the index of its section.
    """
    _check_element_count(diagram.element_count)
    sizes = [_estimate_node_size(node) for node in diagram.nodes]
    centres, routes = compute_layout(sizes, diagram.edges)
    corners = [
        (x + side * w / 2, y + side * h / 2)
        for (x, y), (w, h) in zip(centres, sizes)
        for side in (-1, 1)
    ]
    xs, ys = zip(*corners, *(point for route in routes for point in route))
    left, top = min(xs) - _MARGIN, min(ys) - _MARGIN
    width, height = max(xs) + _MARGIN - left, max(ys) + _MARGIN - top
    marker = f"mgekit-arrow{(views or {}).get(id(diagram)) or ''}"
    rows = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height:.0f}" '
        f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="11" text-anchor="middle">',
        f'<marker id="{marker}" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" '
        'markerHeight="6" orient="auto"><path d="M0 0L8 4L0 8z" fill="#64748b"/></marker>',
        '<rect width="100%" height="100%" fill="#ffffff"/>',
        f'<g transform="translate({-left:.1f} {-top:.1f})">',
    ]
    for route in routes:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in route)
        rows.append(
            f'<polyline points="{points}" fill="none" stroke="#64748b" '
            f'marker-end="url(#{marker})"/>'
        )
    for node, centre in zip(diagram.nodes, centres):
        rows.append(_render_node(node, centre, (views or {}).get(id(node.subdiagram))))
    return "\n".join([*rows, "</g>", "</svg>", ""])


def _check_element_count(element_count: int) -> None:
    if element_count > DRAWN.value:
        hint = "or draw a subgraph with from_tensors= and to_tensors=, or write .dot"
        raise UnsupportedError(f"{DRAWN.create_limit_error()}, {hint}")


def _estimate_node_size(node: DiagramNode) -> tuple[float, float]:
    """Estimate the node's width and height from upper bounds on the font's glyph widths."""
    heading, *others = (sum(1 if c < "\u2e80" else 1.7 for c in line) for line in node.lines)
    width = max(heading * 8.6, *(length * 6.2 for length in others), 50) + 16
    return 2 * round(width / 2), len(node.lines) * _LINE_HEIGHT + 9


def _render_node(node: DiagramNode, centre: Point, view: int | None) -> str:
    (width, height), (fill, outline) = _estimate_node_size(node), _COLOURS[node.category]
    details = "\n".join(": ".join(pair) for pair in node.details)
    (x, y), link = centre, f' data-view="{view}"' if view else ""
    parts = [
        f'<g class="node"{link} transform="translate({x:.1f} {y - height / 2:.1f})">',
        f"<title>{escape(details)}</title>",
        f'<rect x="{-width / 2}" width="{width}" height="{height}" '
        f'rx="{16 if node.category == "port" else 4}" fill="{fill}" stroke="{outline}" '
        f'stroke-width="{2 if node.subdiagram else 1}"/>',
    ]
    for index, line in enumerate(node.lines, 1):
        style = (
            'font-size="12" font-weight="bold" fill="#0f172a"' if index == 1 else 'fill="#334155"'
        )
        parts.append(f'<text y="{index * _LINE_HEIGHT + 1}" {style}>{escape(line)}</text>')
    return "".join([*parts, "</g>"])


def to_html(diagram: Diagram) -> str:
    """Render a page whose script reads the details from the SVG, and contains no model data."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    script = page.partition("<script>")[2].partition("</script>")[0]
    diagrams = list(diagram.iterate_diagrams())
    _check_element_count(
        sum(subdiagram.element_count for subdiagram in diagrams) // _PAGE_LIMIT_FACTOR
    )
    views = {id(subdiagram): position for position, subdiagram in enumerate(diagrams)}
    fields = {
        "title": escape(diagram.title),
        "sections": "".join(
            f'<section aria-label="{escape(subdiagram.title)}"'
            f"{'' if subdiagram is diagram else ' hidden'}>"
            f"{to_svg(subdiagram, views)}</section>"
            for subdiagram in diagrams
        ),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: fields[match[1]], page)


def render_notebook_svg(diagram: Diagram) -> str | None:
    """Render the SVG, or return None if it is too large for a notebook, which then shows text."""
    is_small = diagram.element_count <= min(_MAX_NOTEBOOK_ELEMENTS, DRAWN.value)
    return to_svg(diagram) if is_small else None


def render_model_for_notebook(model: Model) -> str | None:
    return render_notebook_svg(build_diagram(model, "model"))
