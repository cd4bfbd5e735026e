"""Conversion of connected regions of a graph to another representation: packed, float16 or int8."""

from collections.abc import Sequence

from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite
from mgekit.operators.control.passthrough import PassThrough
from mgekit.transforms.lite.loadable_rules import copy_name


def is_convertible_data_movement(op: Operator) -> bool:
    """Whether `op` only moves elements, and may do so in another dtype within a region.

    Broadcast may not, since MegEngine's x86 kernels misread the strided view that it returns.
    Operators that forward their input keep its dtype, since they mark, copy or store that tensor.
    """
    if not op.rules.is_data_movement or op.type == "Broadcast" or isinstance(op.rules, PassThrough):
        return False
    # A second data input that `get_data_inputs` does not return would keep the old dtype.
    other_inputs = op.inputs[len(get_data_inputs(op, op.inputs)) :]
    return not any(x.dtype.is_float for x in other_inputs)


def get_data_inputs(op: Operator, inputs: Sequence[Var]) -> Sequence[Var]:
    """The inputs that contain the data of `op`, as opposed to shapes, indices or weights."""
    return inputs if op.type in ("Concat", "Elemwise") else inputs[:1]


class RegionConverter:
    """Follows each converted operator by a conversion back to the original representation.

    A consumer that is also converted reads the converted tensor directly, so conversions remain
    only at the boundaries of a region.
    """

    def __init__(self) -> None:
        self._converted: dict[Var, Var] = {}

    def convert_operator(self, op: Operator, inputs: Sequence[Var]) -> Operator | None:
        """The converted `op`, or None to keep it. `inputs` have the original representation."""
        raise NotImplementedError

    def restore_output(self, y: Var) -> Var:
        """Convert an output of a converted operator back to the original representation."""
        raise NotImplementedError

    def get_converted(self, x: Var) -> Var | None:
        """The converted counterpart of `x`, if a converted operator produced it."""
        return self._converted.get(x)

    def convert_graph(self, outputs: Sequence[Var]) -> list[Var]:
        mapping = rewrite(outputs, copy=self._copy_operator)
        return [mapping[var] for var in outputs]

    def _copy_operator(self, op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        has_known_ranks = op.inputs and all(var.shape for var in (*op.inputs, *op.outputs))
        converted = self.convert_operator(op, inputs) if has_known_ranks else None
        if converted is None:
            return rebuild_operator(op, inputs)
        results = {}
        for old, y in zip(op.outputs, converted.outputs):
            # The name stays with the tensor in the original representation.
            results[old] = copy_name(old, self.restore_output(y))
            if results[old].dtype != y.dtype or results[old].ndim != y.ndim:
                self._converted[results[old]] = y
        return results


def copy_unnamed(op: Operator, inputs: Sequence[Var], **changes: object) -> Operator:
    """A copy of `op` without output names, for use inside a region."""
    return op.copy(inputs, names=None, **changes)
