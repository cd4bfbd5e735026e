"""Restores NCHW for outputs that MegEngine's conversion to NHWCD4 left in that layout.

The conversion should keep a model's outputs in NCHW, and converts back each one that is marked as
an OpenCL image. ElemwiseMultiType drops the mark, so an output downstream of one stays in NHWCD4.
MegEngine's CPU build cannot run such a file; mgekit completes the conversion on loading.
"""

from mgekit import params
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply

_NHWCD4 = 2  # in the upper half of the metadata's optimize_options
_KEEP_LAYOUT = ("Elemwise", "ElemwiseMultiType", "TypeCvt", "Concat")


def restore_nchw_outputs(model: Model) -> Model:
    if model.metadata is None or model.metadata.optimize_options >> 32 != _NHWCD4:
        return model
    images: set[Var] = set()
    unmarked: set[Var] = set()
    for op in model.operators:
        if _has_image_output(op) or (op.type in _KEEP_LAYOUT and images.intersection(op.inputs)):
            images.add(op.output)
            if op.type == "ElemwiseMultiType" or unmarked.intersection(op.inputs):
                unmarked.add(op.output)
    param = params.RelayoutFormat("NHWCD4_NCHW")
    blocked_outputs = [
        var for var in model.outputs if var in unmarked and (var.shape or ())[4:] == (4,)
    ]
    replacements = {var: apply("RelayoutFormat", [var], param) for var in blocked_outputs}
    return model.apply_mapping(replacements, is_edit=False)


def _has_image_output(op: Operator) -> bool:
    if op.type == "RelayoutFormat":
        return op.param.mode.endswith("_NHWCD4I")
    return any(getattr(param, "format", None) == "NHWCD4" for param in op.params)
