"""Reuse of inference results between operators with equal attributes and input signatures.

Inference sees the dtype and shape of each input, the type of its producer, whether its value is
known, and that value. The first four are always part of a signature. The value is only if it is
small, so that layers which differ only in their weights have equal signatures.
"""

import math
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np

from mgekit.errors import UnsupportedError
from mgekit.graph.inference import is_small
from mgekit.graph.nodes import InferredType, Operator, Var
from mgekit.graph.shapes import is_static
from mgekit.graph.tensor import Tensor

type Signature = tuple[Any, ...]


def get_signature(var: Var, includes_floats: bool = False) -> Signature:
    """Without `includes_floats`, only an int32 value is included, and so no small bias is."""
    dtype, value = var.dtype, None
    if var._known is not None and (includes_floats or dtype.type == "Int32") and is_small(var):
        value = _serialize_value(var)
    # The fields of the dtype are hashed without a call of `DType.__hash__`.
    is_unknown, producer_type = var._known is None, var.owner.type
    return dtype.type, dtype.scale, dtype.zero_point, var._dims, is_unknown, producer_type, value


def is_reusable(
    inputs: Sequence[Var],
    signatures: Sequence[Signature],
    outputs: Sequence[Var],
    read_inputs: Container[Var],
) -> bool:
    """Whether any inputs with these signatures would result in the same inferred types.

    Args:
        inputs: The variables that a computation was applied to.
        signatures: The signature of each.
        outputs: Every variable whose inferred type is to be reused.
        read_inputs: The inputs whose values were read, as `record_value_reads` reports them.
    """
    # An output may have the value of an input that was not read, as that of an Identity does.
    output_values = [id(var._known) for var in outputs]
    for var, signature in zip(inputs, signatures):
        has_hidden_value = var._known is not None and type(signature[-1]) is not bytes
        if has_hidden_value and (var in read_inputs or id(var._known) in output_values):
            return False
    return not _has_symbols((*inputs, *outputs))


class InferenceCache[Entry]:
    """Maps the caller's key and a list of input variables to what was built from such inputs.

    The caller's key must identify everything else that the result depends on, such as the
    operator type and its params. The cache is cleared when it exceeds `capacity` entries.
    """

    def __init__(self, capacity: float = math.inf) -> None:
        self._capacity = capacity
        self._entries: dict[Hashable, Entry] = {}

    def get_entry(self, key: Hashable, inputs: Sequence[Var]) -> Entry | None:
        """Return the entry that was added for `key` and equivalent inputs, or None."""
        return self._entries.get((key, *[get_signature(var, True) for var in inputs]))

    def add_entry(
        self,
        key: Hashable,
        inputs: Sequence[Var],
        entry: Entry,
        *,
        outputs: Sequence[Var],
        read_inputs: Container[Var],
    ) -> None:
        """Store `entry` if `is_reusable` allows it."""
        signatures = [get_signature(var, True) for var in inputs]
        if is_reusable(inputs, signatures, outputs, read_inputs):
            if len(self._entries) >= self._capacity:
                self._entries = {}
            self._entries[key, *signatures] = entry


def get_output_types(op: Operator) -> list[InferredType]:
    """The results of inference for `op`, in the form that `create_inferred_outputs` expects."""
    return [(var.dtype, var._dims, var._known) for var in op.outputs]


def _serialize_value(var: Var) -> Hashable:
    """The bytes of a known value. If it has none, the variable itself, which equals no other."""
    known = var._known
    try:
        value = known.array if isinstance(known, Tensor) else known
    except UnsupportedError:  # a `tensor_value_loader` skipped this weight
        return var
    return var if value is None or value.dtype.hasobject else value.tobytes()


def _has_symbols(variables: Sequence[Var]) -> bool:
    """A symbol denotes one particular unknown dimension, so no other operator may share it."""
    for var in variables:
        dims, known = var._dims, var._known
        if (
            dims is None
            or not is_static(dims)
            or (type(known) is np.ndarray and known.dtype.hasobject)
        ):
            return True
    return False
