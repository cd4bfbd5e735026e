"""Rewrites that make any graph acceptable to MegEngine's loader."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mgekit import params
from mgekit.formats.mge.codec.codecs import CODECS
from mgekit.formats.mge.quirks.merging import LoaderAnalysis
from mgekit.formats.mge.wire import schema
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, create_inferred_outputs
from mgekit.graph.rewrite import decompose_operator, rebuild_operator, rewrite
from mgekit.graph.shapes import is_static, multiply_dims, to_static_shape
from mgekit.graph.tensor import Tensor
from mgekit.operators.control.passthrough import identity
from mgekit.operators.core.arithmetic import elemwise, maximum
from mgekit.operators.core.external import Payload
from mgekit.operators.core.shape import ones_like, shape_of
from mgekit.operators.core.tensors import constant
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator, parse_index_items

#: MegEngine has these operators in memory, but cannot dump them.
_NEVER_SAVED = (
    "CallbackInjector",
    "InputCallback",
    "InvalidGrad",
    "NopCallback",
    "OutputCallback",
    "RequireInputDynamicStorage",
    "ShapeHint",
    "VirtualLoss",
)
_TOLERANCE = 2**-23  # MegEngine treats a scalar this close to 0 or 1 as equal to it
_NEUTRAL = {"ADD": 0, "MUL": 1, "POW": 1, "FLOOR_DIV": 1}
type _Rewrite = Callable[[Operator, LoaderAnalysis], Var | None]


def legalize_for_dump(
    model: Model, legacy_check_non_finite: bool = False
) -> tuple[Model, dict[Var, Hashable]]:
    """Return an equivalent model, and its outputs that MegEngine will merge with another variable.

    A model that was loaded from a file keeps its operators. With `legacy_check_non_finite`,
    CheckNonFinite is converted to its form in 8.14.
    """
    view, weights = LoaderAnalysis(), dict[Any, Operator]()
    tensors = [tensor for op in model.operators if not op.inputs for tensor in op.tensors]
    types, devices = {op.type for op in model.operators}, {tensor.device for tensor in tensors}
    # An operator's inputs must share a device, so new tensors use that of the existing ones.
    others = devices - {Tensor.device}
    device = others.pop() if len(others) == 1 and "Copy" not in types else Tensor.device

    def legalize_operator(op: Operator) -> Var | list[Var] | None:
        if op.tensors:
            result = _legalize_tensor_holder(op, device)
            first = weights.setdefault((op.type, op.data, op.names, op.config), op)
            return result if result or first is op else list(first.outputs)
        if op.type in _REWRITES:
            return _REWRITES[op.type](op, view)
        is_stored = op.type in schema.TYPES or op.type in CODECS
        return None if is_stored or op.type in _NEVER_SAVED else decompose_operator(op)

    # Most graphs need no change. Rewriting unconditionally makes saving 12% to 61% slower.
    candidate_types = {t for t in types if t in _REWRITES or not (t in schema.TYPES or t in CODECS)}
    shapes = {tensor.shape or () for tensor in tensors}
    if (
        len(devices) > 1
        or len(set(tensors)) < len(tensors)
        or any(0 in shape or not is_static(shape) for shape in shapes)
        or any(
            legalize_operator(op) is not None
            for op in model.operators
            if op.type in candidate_types
        )
    ):
        model = model.apply_mapping(rewrite(model.outputs, visit=legalize_operator), is_edit=False)
    merged = view.find_merged_outputs(model)
    if legacy_check_non_finite and "CheckNonFinite" in types:
        mapping = rewrite(model.outputs, copy=_downgrade_check_non_finite)
        return model.apply_mapping(mapping, is_edit=False), {mapping[v]: merged[v] for v in merged}
    return model, merged


def _create_no_op_remover(is_no_op: Callable[[Operator], object]) -> _Rewrite:
    return lambda op, view: op.inputs[0] if is_no_op(op) else None


def _remove_no_op_reshape(op: Operator, view: LoaderAnalysis) -> Var | None:
    is_no_op = len(op.inputs) == 2 and view.is_same_shape(op.inputs[1], op.inputs[0])
    return op.inputs[0] if is_no_op else None


def _simplify_power(op: Operator, view: LoaderAnalysis) -> Var | None:
    if abs(op.param.exp) <= _TOLERANCE:
        return ones_like(op.inputs[0])
    return op.inputs[0] if abs(op.param.exp - 1) <= _TOLERANCE else None


def _simplify_cast(op: Operator, view: LoaderAnalysis) -> Var | None:
    """MegEngine's loader moves the cast of a constant before a Broadcast, so do the same here."""
    x, source = op.inputs[0], op.inputs[0].owner
    if op.param == x.dtype:
        return x
    if source.type == "Broadcast" and view.has_constant_value(x):
        cast = op.copy(source.inputs[:1], names=None).output
        return source.copy([cast, source.inputs[1]], names=op.names).output
    return None


def _guard_no_op_elemwise(op: Operator, view: LoaderAnalysis) -> Var | None:
    """Guard a no-op such as `x * 1` with an Identity if `x` is one of several outputs.

    MegEngine fails when it copies such an operator. Its Python tools copy every operator, and feed
    each input through an operator with two outputs.
    """
    mode = op.params[0].mode
    if mode == "LOG" and (producer := op.inputs[0].owner).type == "Elemwise":
        if producer.param.mode == "EXP" and _has_multi_output_producer(producer.inputs[0]):
            return op.copy([producer.copy([identity(producer.inputs[0])]).output]).output
    elif mode in _NEUTRAL:
        for x, other in (op.inputs, op.inputs[::-1]):
            if _has_multi_output_producer(x) and _is_filled_with(other, _NEUTRAL[mode]):
                return op.copy([identity(x) if var is x else var for var in op.inputs]).output
    return None


def _has_multi_output_producer(var: Var) -> bool:
    op = var.owner
    return op.rules.is_input or (len(op.outputs) > 1 and bool(op.inputs))


def _is_filled_with(var: Var, scalar: float) -> bool:
    while var.owner.type == "Broadcast":
        var = var.owner.inputs[0]
    is_single = var.is_known and multiply_dims(var.dims) == 1 and not var.dtype.is_quantized
    return is_single and abs(np.asarray(var.value).item() - scalar) <= _TOLERANCE


def _clamp_slice_bounds(op: Operator, view: LoaderAnalysis) -> Var | None:
    """MegEngine clamps a slice to the end of an axis, but fails on a bound before its start."""
    count = sum(mask.begin + mask.end + mask.step + mask.idx for mask in op.param.items)
    data, indices = op.inputs[: len(op.inputs) - count], op.inputs[len(op.inputs) - count :]
    if data[0].shape is None or not any((_get_scalar_index(var) or 0) < -1 for var in indices):
        return None
    items = parse_index_items(op, indices)
    changed = [_clamp_slice(data[0], item) for item in items]
    if changed == items:
        return None
    new = apply_index_operator(op.type, data, changed).owner
    return new.copy(config=op.config, names=op.names).output


def _get_scalar_index(var: Var | None) -> int | None:
    value = var.value if var is not None and var.shape == (1,) else None
    return None if value is None else int(value[0])


def _clamp_slice(x: Var, item: IndexItem[Var]) -> IndexItem[Any]:
    step, size = 1 if item.step is None else _get_scalar_index(item.step), x.dims[item.axis]
    lower_bound = -size if isinstance(size, int) else -1
    begin, end = (_get_scalar_index(bound) or 0 for bound in (item.begin, item.end))
    if step is None or (begin >= lower_bound and end >= lower_bound - (step < 0)):
        return item
    first = -shape_of(x, item.axis)
    new_begin, new_end = item.begin, item.end
    if end < lower_bound - (step < 0):
        new_end = maximum(end, first - int(step < 0))
    if begin < lower_bound:
        new_begin = maximum(begin, first)
        if step < 0:  # a reverse slice that begins before the start is empty
            new_end = elemwise("LEQ", first, begin) * (first - 1 if new_end is None else new_end)
    return item._replace(begin=new_begin, end=new_end)


#: By operator type, the rewrite that returns a replacement, or None if MegEngine accepts it as is.
_REWRITES: dict[str, _Rewrite] = {
    "Broadcast": _remove_no_op_reshape,
    "Concat": _create_no_op_remover(lambda op: len(op.inputs) == 1),
    "CondExecPredLogical": _create_no_op_remover(
        lambda op: len(op.inputs) == 1 and op.param.mode in ("OR", "XOR", "AND")
    ),
    "Elemwise": _guard_no_op_elemwise,
    "PowC": _simplify_power,
    "Reshape": _remove_no_op_reshape,
    "SetGrad": _create_no_op_remover(lambda op: True),
    "Sleep": _create_no_op_remover(lambda op: op.param.seconds <= 0),
    "TypeCvt": _simplify_cast,
}
_REWRITES |= {
    name: _clamp_slice_bounds
    for name, entry in schema.TYPES.items()
    if "param.IndexDescMaskDump" in entry.params
}


def _downgrade_check_non_finite(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
    """In 8.14, CheckNonFinite had no param, and the flag was its only output."""
    if op.type != "CheckNonFinite":
        return rebuild_operator(op, inputs)
    scaled = decompose_operator(rebuild_operator(op, inputs)[op.output].owner) or []
    data, flag = (
        Payload("v0", schema.TYPES[op.type].written["v0"][0], 0, None, (), ()),
        op.outputs[-1],
    )
    output_types = [(flag.dtype, flag.dims, None)]
    new = create_inferred_outputs(
        op.type, tuple(inputs), (params.Empty(),), data, op.config, (flag.name,), output_types
    )
    return dict(zip(op.outputs, [*scaled[:-1], *new]))


def _legalize_tensor_holder(op: Operator, device: str) -> list[Var] | None:
    tensors = op.tensors
    if device != Tensor.device:
        tensors = tuple(t if t.device == device else replace(t, device=device) for t in tensors)
    if not is_static(tensors[0].shape or ()):  # a file cannot store a partly known shape
        tensors = (replace(tensors[0], shape=None),)
    kept = [var.index for var in op.outputs if op.rules.is_input or 0 not in var.dims]
    if tensors == op.tensors and len(kept) == len(tensors):
        return None
    outputs: dict[int, Var] = {}
    if kept:
        copy = op.copy(
            data=tuple(tensors[i] for i in kept), names=[op.outputs[i].name for i in kept]
        )
        outputs.update(zip(kept, copy.outputs))
    return [
        outputs[i] if i in outputs else _build_empty_tensor(tensors[i], v)
        for i, v in enumerate(op.outputs)
    ]


def _build_empty_tensor(tensor: Tensor, var: Var) -> Var:
    """A file cannot store an empty value, so broadcast one element to the empty shape."""
    shape = to_static_shape(var.dims)
    ones = (1,) * len(shape)
    element = replace(tensor, shape=ones, source=np.ones(ones, tensor.dtype.storage), name=None)
    inputs = [Operator("ImmutableTensor", data=(element,)).output, constant(shape)]
    return Operator("Broadcast", inputs, [params.Empty()], names=[var.name]).output
