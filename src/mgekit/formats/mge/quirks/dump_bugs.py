"""Detection and repair of MegEngine's dump bugs. Such a graph runs, with incorrect outputs."""

from collections.abc import Callable
from typing import NamedTuple

from mgekit.graph.formatting import assign_var_ids, truncate_text
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map, rewrite, walk_operators
from mgekit.operators.core.arithmetic import elemwise

WORKAROUND = "dump the model again with no_change_graph=True"
_MAX_LISTED_TENSORS = 5  # tensors in one message
_MAX_NORM_DEPTH = 3  # operators between a norm's result and the mean that it subtracts


class DumpBug(NamedTuple):
    description: str
    #: The modes of the Elemwise that identifies the affected subgraph.
    modes: tuple[str, ...]
    matches: Callable[[Operator], object]
    #: Returns the correct inputs of that Elemwise. None if the dump has lost one of them.
    repair: Callable[[Operator], list[Var]] | None
    #: Whether, in a MegEngine dump, no correct model has the same operators.
    is_unambiguous: bool = True


class DumpBugMatch(NamedTuple):
    """The occurrences of one bug in a model."""

    bug: DumpBug
    variables: list[Var]
    is_in_subgraph: bool

    def describe(self, model: Model) -> str:
        return (
            f"at {_format_tensor_list(model, self.variables)}, the model has the wrong graph that "
            f"MegEngine 1.13.0 dumps for {self.bug.description}"
        )


def match_dump_bugs(model: Model) -> list[DumpBugMatch]:
    affected: dict[DumpBug, list[Var]] = {}
    for op in walk_operators(model.operators):
        if op.type == "Elemwise" and (bug := _match_operator(op)):
            affected.setdefault(bug, []).append(op.output)
    return [
        DumpBugMatch(bug, variables, not {var.owner for var in variables} <= set(model.operators))
        for bug, variables in affected.items()
    ]


def find_dump_bugs(model: Model) -> list[str]:
    """Return a message for each dump bug in `model`, with the tensors and the workaround."""
    return [f"{match.describe(model)}; {WORKAROUND}" for match in match_dump_bugs(model)]


def repair_dump_bugs(model: Model) -> Model:
    """Repair every occurrence that has a `repair`, except in the body of a loop."""
    scaled_images: set[Var] = set()

    def repair_operator(op: Operator) -> Var | None:
        if op.type != "Elemwise":
            return None
        if (bug := _match_operator(op)) and bug.repair:
            repaired = op.copy(bug.repair(op)).output
            if op.param.mode == "MUL":
                scaled_images.add(repaired)
            return repaired
        # The bias of a norm is added by the operator after the multiplication.
        is_bias_addition = op.param.mode == "ADD" and not scaled_images.isdisjoint(op.inputs)
        if is_bias_addition and (inputs := _reshape_vectors_to_channels(op)) != list(op.inputs):
            return op.copy(inputs).output
        return None

    return model.apply_mapping(rewrite(model.outputs, visit=repair_operator))


def _match_operator(op: Operator) -> DumpBug | None:
    for bug in _BUGS_BY_MODE.get(op.params[0].mode, ()):
        if bug.matches(op):
            return bug
    return None


def _format_tensor_list(model: Model, variables: list[Var]) -> str:
    var_ids, outputs = assign_var_ids(model), dict(zip(model.outputs, model.raw_output_names))
    labels, consumers = [], build_consumer_map(walk_operators(model.operators))
    for var in variables[:_MAX_LISTED_TENSORS]:
        # The tensor of the source model is the one after a norm's bias, or after the cast of isinf.
        is_last = var.owner.param.mode not in ("MUL", "EQ") or var in outputs
        var = var if is_last or len(consumers.get(var, ())) != 1 else consumers[var][0].output
        name, location = outputs.get(var) or var.name, var_ids.get(var, "a tensor in a loop")
        labels.append(f"'{truncate_text(name, 200)}' ({location})" if name else location)
    more = (
        f" and {len(variables) - _MAX_LISTED_TENSORS} more"
        if len(variables) > _MAX_LISTED_TENSORS
        else ""
    )
    return ", ".join(labels) + more


def _get_elemwise_operands(var: Var, mode: str) -> tuple[Var, ...]:
    op = var.owner
    return op.inputs if op.type == "Elemwise" and op.param.mode == mode else ()


def _is_scalar_equal(var: Var, scalar: float) -> bool:
    return var.shape == (1,) and var.value is not None and var.value.item() == scalar


def _is_constant_clip(op: Operator) -> bool:
    return any(
        low in _get_elemwise_operands(operand, "MAX")
        for operand, low in zip(op.inputs, op.inputs[::-1])
    )


def _is_flipped_sign(op: Operator) -> bool:
    first, second = (_get_elemwise_operands(operand, "LT") for operand in op.inputs)
    return len(first) == 2 and first == second[::-1] and _is_scalar_equal(first[1], 0)


def _is_named_infinity(var: Var) -> bool:
    """MegEngine generates this name, so a graph from another tool never matches."""
    return (var.name or "").startswith("const<inf>")


def _is_one_sided_isinf(op: Operator) -> bool:
    return any(
        _is_named_infinity(constant) and not _get_elemwise_operands(operand, "ABS")
        for operand, constant in (op.inputs, op.inputs[::-1])
    )


def _compare_absolute_value(op: Operator) -> list[Var]:
    return [x if _is_named_infinity(x) else elemwise("ABS", x) for x in op.inputs]


def _find_scaled_images(op: Operator) -> Var | None:
    """Return the operand that has rank 4, was reshaped from rank 3, and is scaled by a vector."""
    for images, weight in (op.inputs[:2], op.inputs[1::-1]):
        if images.owner.type == "Reshape" and len(shape := images.shape or ()) == 4:
            is_vector = weight.shape == shape[1:2] and shape[1] != 1
            if is_vector and len(images.owner.inputs[0].shape or ()) == 3:
                return images
    return None


def _is_dumped_norm(op: Operator) -> bool:
    """Match the dumper's own operators: `(x - mean) / (mean(x * x) - mean * mean + eps) ** 0.5`."""
    if (images := _find_scaled_images(op)) is None:
        return False
    match _get_elemwise_operands(images.owner.inputs[0], "TRUE_DIV"):
        case (centered, deviation) if operands := _get_elemwise_operands(centered, "SUB"):
            grouped, mean = operands
        case _:
            return False
    squares = [
        _get_elemwise_operands(square, "MUL")
        for total in _get_elemwise_operands(deviation, "POW")[:1]
        for variance in _get_elemwise_operands(total, "ADD")
        for square in _get_elemwise_operands(variance, "SUB")[1:]
    ]
    return (
        squares == [(mean, mean)]
        and _has_mean_subtraction(mean, 0)
        and grouped.owner.type == "Reshape"
        and [x.owner.inputs[:1] for x in images.owner.inputs[1:]] == [grouped.owner.inputs[:1]]
    )


def _resembles_dumped_norm(op: Operator) -> bool:
    """Whether images that were normalized as (batch, groups, the rest) are scaled by a vector."""
    if (images := _find_scaled_images(op)) is None:
        return False
    grouped = images.owner.inputs[0]
    return grouped.dims[2] != images.dims[3] and _has_mean_subtraction(grouped, _MAX_NORM_DEPTH)


def _reshape_vectors_to_channels(op: Operator) -> list[Var]:
    vector_shape = (op.output.shape or ())[1:2]
    return [x.reshape(1, -1, 1, 1) if x.shape == vector_shape else x for x in op.inputs]


def _has_mean_subtraction(var: Var, max_depth: int) -> bool:
    op = var.owner
    if op.type == "Reduce":
        return op.param.mode == "MEAN" and op.param.axis in (2, -1)
    is_near = op.type == "Elemwise" and max_depth > 0
    return is_near and any(_has_mean_subtraction(x, max_depth - 1) for x in op.inputs)


_NORM_BUG = DumpBug(
    "GroupNorm and InstanceNorm, with the weight and bias along the width and not the channels",
    ("MUL", "FUSE_MUL_ADD3"),
    _is_dumped_norm,
    _reshape_vectors_to_channels,
)
_BUGS = [
    DumpBug(
        "clip, as min(max(x, low), low), which is a constant", ("MIN",), _is_constant_clip, None
    ),
    DumpBug(
        "sign, as (x < 0) - (0 < x), which is flipped",
        ("SUB",),
        _is_flipped_sign,
        lambda op: list(op.inputs[::-1]),
    ),
    DumpBug(
        "isinf, as x == inf, which misses -inf",
        ("EQ",),
        _is_one_sided_isinf,
        _compare_absolute_value,
        is_unambiguous=False,  # a correct `x == inf` has the same dump
    ),
    _NORM_BUG,
    # A dump that was optimized afterwards, or else a norm that was written for NHWC.
    _NORM_BUG._replace(matches=_resembles_dumped_norm, is_unambiguous=False),
]
_BUGS_BY_MODE = {mode: [x for x in _BUGS if mode in x.modes] for bug in _BUGS for mode in bug.modes}
