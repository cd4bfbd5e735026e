"""Repairs or rejects a graph that MegEngine dumped wrongly, before it is converted."""

from mgekit.api.convert.conversion_state import Conversion
from mgekit.data.input_spec import quote_names
from mgekit.errors import InputError, RunError, UnsupportedError
from mgekit.formats.detection import FileFormat
from mgekit.formats.mge.quirks import dump_bugs
from mgekit.graph.model import Model
from mgekit.verification import embedded_tests

CHOICES = ("auto", "repair", "keep")


def repair_dump(conversion: Conversion, model: Model, label: str = "") -> Model:
    """Apply the argument `dump_bugs` to `model`. `label` starts each message about it."""
    source, policy = conversion.source, conversion.options.dump_bugs
    if policy not in CHOICES:
        raise InputError(f"dump_bugs= must be one of {quote_names(CHOICES)}, got {policy!r}")
    # A TracedModule records Python's calls, which the dumper never rewrote.
    matches = [] if source.is_traced else dump_bugs.match_dump_bugs(model)
    # In ONNX, a Clip with equal bounds is valid, and Faster R-CNN has one.
    if source.kind is FileFormat.ONNX:
        matches = [match for match in matches if match.bug.repair]
    if not matches:
        return model
    if policy == "keep":
        conversion.notes += [f"{label}Kept as stored: {x.describe(model)}." for x in matches]
        return model
    # In an ONNX file or a graph that was built here, the same operators may be the author's.
    is_dump = source.file is not None or (source.kind is None and model.metadata is not None)
    with source.prefix_errors():
        for match in matches:
            if match.bug.repair is None or match.is_in_subgraph:
                reason = "inside a loop" if match.bug.repair else "since the file lacks an operand"
                raise UnsupportedError(
                    f"{label}{match.describe(model)}; that cannot be repaired {reason}, so "
                    f"{dump_bugs.WORKAROUND}, or pass dump_bugs='keep' to convert it as stored"
                )
            if policy == "auto" and not (is_dump and match.bug.is_unambiguous):
                raise UnsupportedError(
                    f"{label}{match.describe(model)}, unless its author wrote that expression; "
                    "pass dump_bugs='repair' or dump_bugs='keep'"
                )
        repaired = dump_bugs.repair_dump_bugs(model)
        # Only the whole first graph has the inputs and the assertions of the embedded tests.
        if conversion.check and source.file and embedded_tests.find_assertions(repaired):
            _check_embedded_tests(conversion, repaired)
    conversion.notes += [f"{label}Repaired: {match.describe(model)}." for match in matches]
    return repaired


def _check_embedded_tests(conversion: Conversion, repaired: Model) -> None:
    from mgekit.api.check import run_embedded_tests

    assert conversion.source.file is not None
    for failure in run_embedded_tests(repaired, conversion.source.file.load_tests(), "auto", "cpu"):
        raise RunError(
            f"after the repair of a MegEngine dump bug, {failure}; pass tests='drop' to repair "
            "it anyway, or dump_bugs='keep'"
        )
