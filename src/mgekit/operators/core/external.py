"""Operators that an external runtime or plug-in implements. mgekit stores but cannot run them."""

from mgekit._frozen import Frozen
from mgekit.dtypes import INT16, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.pickling import picklable
from mgekit.graph.registry import Opaque, register
from mgekit.graph.tensor import Tensor


@picklable
class Payload(Frozen, eq=False):
    """The `data` of an opaque operator: everything that is needed to serialize it again."""

    container: str
    type_id: int
    opr_version: int
    spelling: str | None
    blobs: tuple[bytes, ...]
    tensors: tuple[Tensor, ...]


@picklable
class UnknownParam(Frozen):
    """A param table that no release defines."""

    tag: int
    offsets: tuple[int, ...]  # of each slot's field, from the start of the table
    fields: bytes  # the table without its first word
    alignment: int  # the table's position, modulo 8
    #: False if a field might be an offset to out-of-line data, which cannot be copied.
    whole: bool


def _get_plugin_name(op: Operator) -> str:
    """Decode the first blob, in which plug-ins store their name."""
    blobs = op.data.blobs if isinstance(op.data, Payload) else ()
    return str(blobs[0][:200], "utf-8", "backslashreplace") if blobs else ""


_RUNTIMES = {
    "TensorRTRuntimeOpr": "NVIDIA's TensorRT",
    "AtlasRuntimeOpr": "Huawei's Ascend runtime",
    "CambriconRuntimeOpr": "Cambricon's runtime",
    "MagicMindRuntimeOpr": "Cambricon's MagicMind",
}


@register(*_RUNTIMES)
class _VendorModel(Opaque):
    def describe_requirement(self, op: Operator) -> str:
        return f"contains a compiled model that requires {_RUNTIMES[op.type]}"


@register()
class ExternCOprRunner(Opaque):
    def describe_requirement(self, op: Operator) -> str:
        return f"requires the native MegEngine plug-in {_get_plugin_name(op).partition(':')[0]!r}"


@register()
class CustomOpNode(Opaque):
    def describe_requirement(self, op: Operator) -> str:
        return f"requires the native library of the custom operator {_get_plugin_name(op)!r}"


@register("dynamic")
class _Dynamic(Opaque):
    def describe_requirement(self, op: Operator) -> str:
        return (
            f"requires the loader {_get_plugin_name(op)!r}; pass opr_loader_maker= to mgekit.load"
        )


@register()
class NvOf(Opaque):
    def dtypes(self, op: Operator, *inputs: Var) -> list[DType]:
        return [INT16]

    def describe_requirement(self, op: Operator) -> str:
        return "requires the optical flow hardware of an NVIDIA GPU"
