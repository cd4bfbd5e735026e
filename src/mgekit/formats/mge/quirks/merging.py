"""A model of the common subexpression elimination and constant folding in MegEngine's loader.

The loader elides an operator that it finds to be a no-op, and then rejects the file because the
result does not have the stored type. The writer must therefore predict the loader's analysis.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mgekit.formats.mge.codec.loader import OPTIONAL_PARAMS
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite_into, sort_topologically
from mgekit.graph.shapes import create_symbolic_shape, multiply_dims
from mgekit.operators.core.shape import NO_AXIS
from mgekit.operators.core.tensors import resize_input

_MERGED_ELEMENTS = 28  # a larger constant is never merged with another
_COMMUTATIVE = ("ADD", "MUL", "MAX", "MIN", "EQ", "AND", "OR", "XOR", "LOG_SUM_EXP", "RMULH")
#: The type prefixes of the operators whose output has the shape of their first input.
_SHAPED_AS_FIRST = (
    "AddUpdate",
    "AssertEqual",
    "BatchedIncr",
    "BatchedSet",
    "Incr",
    "IndexingIncr",
    "IndexingSet",
    "Set",
    "VirtualDep",
)


class LoaderAnalysis:
    """Each result is computed on demand, since most graphs need none."""

    def __init__(self) -> None:
        #: Whether the loader may treat a variable's shape, and its value, as constant.
        self._constant: dict[Var, tuple[bool, bool]] = {}
        #: The value number of each variable. The loader merges variables with equal ones.
        self._value_numbers: dict[Var, tuple[int, int]] = {}
        self._numbers_by_key: dict[Any, int] = {}
        self._shape_sources: dict[Operator, frozenset[Any]] = {}  # of each GetVarShape
        self._symbolic_copies: dict[Var, Var] = {}

    def has_constant_value(self, var: Var) -> bool:
        return self._get_constancy(var)[1]

    def _get_constancy(self, var: Var) -> tuple[bool, bool]:
        if var not in self._constant:
            for op in sort_topologically([var], stop=self._constant):
                self._constant.update(dict.fromkeys(op.outputs, self._infer_constancy(op)))
        return self._constant[var]

    def _infer_constancy(self, op: Operator) -> tuple[bool, bool]:
        if not op.inputs:
            return (not op.rules.is_input,) * 2
        shapes, values = zip(*[self._constant[var] for var in op.inputs])
        if op.type == "GetVarShape":
            return True, all(shapes)
        if _has_target_shape_input(op) or (op.type == "Reduce" and len(values) == 2):
            return values[1], all(values)
        if op.type.startswith(_SHAPED_AS_FIRST):
            return shapes[0], all(values)
        return any(shapes) if "Backward" in op.type else all(shapes), all(values)

    def _get_value_number(self, var: Var) -> tuple[int, int]:
        if var not in self._value_numbers:
            for op in sort_topologically([var], stop=self._value_numbers):
                if op.type == "Identity" and op.inputs[0].owner.type == "Identity":
                    value_number = self._value_numbers[op.inputs[0]][0]
                else:
                    value_number = self._numbers_by_key.setdefault(
                        self._get_merge_key(op), len(self._numbers_by_key)
                    )
                self._value_numbers.update((y, (value_number, y.index)) for y in op.outputs)
        return self._value_numbers[var]

    def _get_merge_key(self, op: Operator) -> Any:
        """Identical operators on identical inputs are merged, and so are equal small constants."""
        y = op.outputs[0]
        if op.type == "GetVarShape":
            self._shape_sources[op] = frozenset().union(*map(self._get_shape_sources, op.inputs))
        is_small = y.is_known and int(multiply_dims(y.dims)) <= _MERGED_ELEMENTS
        if is_small and (op.type == "ImmutableTensor" or self._is_folded(op)):
            return y.dtype, y.dims, np.asarray(y.value).tobytes()
        if not op.inputs or op.data is not None or not op.rules.pure:
            return op
        inputs: Any = tuple([self._value_numbers[var] for var in op.inputs])
        if op.type == "Elemwise" and (op.param.mode in _COMMUTATIVE or "FUSE" in op.param.mode):
            inputs = tuple(sorted(inputs[:2])) + inputs[2:]
        op_params = tuple(param for param in op.params if param not in OPTIONAL_PARAMS.values())
        return op.type, self._shape_sources.get(op, inputs), op_params, op.config.output_dtype

    def _is_folded(self, op: Operator) -> bool:
        y = op.outputs[0]
        is_computed = bool(op.inputs) and len(op.outputs) == 1
        return is_computed and self.has_constant_value(y) and self._get_symbolic_copy(y).is_known

    def _get_shape_sources(self, var: Var) -> frozenset[Any]:
        """The variables whose shapes MegEngine reads to compute the shape of `var`."""
        if var.shape == (1,) and self._get_constancy(var)[0] and self._is_fixed(var):
            return frozenset()
        sources = frozenset([self._value_numbers[var]])
        if _has_target_shape_input(var.owner):
            return self._shape_sources.get(var.owner.inputs[1].owner, sources)
        return sources

    def is_same_shape(self, shape: Var, x: Var) -> bool:
        """Whether MegEngine proves `shape` equal to that of `x`, and so elides a reshape to it."""
        op = shape.owner
        if x.is_static and shape.is_known and shape.get_elements() != x.dims:
            return False
        if op.type == "GetVarShape" and op.param.axis == NO_AXIS:
            self._get_value_number(shape)
            if self._shape_sources[op] == {self._get_value_number(x)}:
                return True
        if not (x.is_static and shape.is_known):
            return False
        is_constant = self.has_constant_value(shape) and self._get_constancy(x)[0]
        return is_constant and self._is_fixed(x) and self._get_symbolic_copy(shape).is_known

    def _is_fixed(self, var: Var) -> bool:
        """Whether the shape of `var` is the same for all input shapes."""
        return self._get_symbolic_copy(var).is_static

    def _get_symbolic_copy(self, var: Var) -> Var:
        def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
            if op.rules.is_input and op.output.shape is not None:
                return {op.output: resize_input(op.output, create_symbolic_shape(op.output.ndim))}
            return rebuild_operator(op, inputs)

        rewrite_into(
            self._symbolic_copies,
            sort_topologically([var], stop=self._symbolic_copies),
            copy=copy_operator,
        )
        return self._symbolic_copies[var]

    def find_merged_outputs(self, model: Model) -> dict[Var, Hashable]:
        """The outputs that are merged with another variable, and so could lose their name."""
        if len(model.outputs) == 1:
            return {}  # the output is last in the file, and the last name takes precedence
        identities = [self._get_value_number(var) for var in model.outputs]
        class_sizes = Counter(self._value_numbers[op.outputs[0]][0] for op in model.operators)
        return {
            var: identity
            for var, identity in zip(model.outputs, identities)
            if class_sizes[identity[0]] > 1
        }


def _has_target_shape_input(op: Operator) -> bool:
    return op.type == "Broadcast" or (op.type == "Reshape" and op.param.axis == NO_AXIS)
