"""Rendering of a model's graph to a file."""

import os
from collections.abc import Iterator, Sequence

from mgekit.api import input_resolution
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Report
from mgekit.errors import InputError
from mgekit.formats import files, input_protection
from mgekit.transforms import intermediates
from mgekit.visualization import render
from mgekit.visualization.diagram import Diagram, build_diagram

_WRITERS = {".html": render.to_html, ".svg": render.to_svg, ".dot": render.to_dot}


@input_protection.protect_inputs()
def draw(
    source: SourceArgument,
    target: files.Path,
    *,
    everything: bool = False,
    flat: bool = False,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> Drawing:
    """Draw a model's graph, as `mgekit draw` does.

    Args:
        source: A path, bytes or a `Model`.
        target: A path that ends in .html (a page with zoom and search), .svg, or .dot.
        everything: Whether weights and shape arithmetic are drawn as nodes.
        flat: Draw one node for each operator. Otherwise a large model with dotted names is
            collapsed by module, unless the target is .dot or `everything` is set.
        from_tensors: Draw only the operators downstream of these tensors, named or as "#7".
        to_tensors: Draw only the operators upstream of these tensors.
        graph: The index of the graph, in a file that contains several.
        key: As for `load`.
        cipher: As for `load`.
        progress: As for `load`.

    Returns:
        A result with `target`, `boxes` and `arrows`. A notebook displays it with the diagram.
    """
    path = os.fsdecode(target)
    writer = _WRITERS.get(os.path.splitext(path)[1].lower())
    if writer is None:
        raise InputError(f"target must end in .html, .svg or .dot, got {path!r}")
    opened = ModelSource(source, key=key, cipher=cipher, graph=graph, progress=progress)
    input_protection.check_outputs(path)
    with opened.prefix_errors():
        model = intermediates.extract_by_labels(
            input_resolution.select_model(opened), from_tensors, to_tensors
        )
        title = os.path.basename(opened.path or "model")
        diagram = build_diagram(model, title, everything, flat or writer is render.to_dot)
        content = writer(diagram)
    with files.atomic_write(path) as file:
        file.write(content.encode())
    return Drawing(path, len(diagram.nodes), len(diagram.edges), diagram)


def choose_default_target(source_path: str) -> str:
    """Return a name in the current directory, which may replace only an earlier diagram."""
    path = f"{os.path.basename(source_path)}.html"
    if os.path.lexists(path):
        with input_protection.suspend_registration():
            content = bytes(files.read_bytes(path)) if os.path.isfile(path) else b""
        if b'id="mgekit-arrow' not in content:
            raise InputError(f"the default target {path!r} exists and is no diagram; name a target")
    return path


class Drawing(Report):
    """The path of a rendered diagram, and its counts of nodes (`boxes`) and edges (`arrows`)."""

    target: str
    boxes: int
    arrows: int
    _diagram: Diagram

    def _format_lines(self) -> Iterator[str]:
        yield f"Wrote {self.target}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + (render.render_notebook_svg(self._diagram) or "")
