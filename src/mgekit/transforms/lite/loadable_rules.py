"""The simplifier, restricted to rules whose results MegEngine can load."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mgekit import params
from mgekit.dtypes import BOOL, FLOAT32, INT32
from mgekit.graph.inference import is_small
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.rewrite import decompose_operator, rewrite, rewrite_outputs, sort_topologically
from mgekit.graph.shapes import Symbol
from mgekit.operators.control.bodies import transform_recursively
from mgekit.operators.core.shape import reshape
from mgekit.transforms.passes import RewriteScope, affine_rules, view_rules
from mgekit.transforms.passes.pattern_matching import (
    PeepholeRule,
    RuleSet,
    create_rule_set,
    declare_rule,
    get_type_or_mode,
    index_rules,
)
from mgekit.transforms.simplify import compose_mappings, run_simplifier


@declare_rule("TypeCvt")
def merge_consecutive_casts(op: Operator, scope: RewriteScope) -> Var | None:
    """Replace two casts by one, if the first is lossless."""
    (x,) = op.inputs
    if x.owner.type != "TypeCvt" or any(v.dtype.is_quantized for v in (x, *x.owner.inputs)):
        return None
    (source,) = x.owner.inputs
    if x.dtype == BOOL:
        is_lossless = get_type_or_mode(source.owner) in ("LT", "LEQ", "EQ")
    else:
        is_lossless = (
            x.dtype == (FLOAT32 if source.dtype.is_float else INT32) or source.dtype == BOOL
        )
    # MegEngine casts some narrow dtypes only to and from float32 and int32.
    is_supported = {source.dtype, op.output.dtype} & {
        FLOAT32,
        INT32,
    } or source.dtype == op.output.dtype
    return source.astype(op.output.dtype) if is_lossless and is_supported else None


@declare_rule("Reshape")
def make_reshape_target_constant(op: Operator, scope: RewriteScope) -> Var | None:
    """Replace the shape arithmetic of a Reshape with one dynamic dimension by a constant -1."""
    dims = op.output.dims
    if op.inputs[1].is_known or 0 in dims or sum(isinstance(d, Symbol) for d in dims) != 1:
        return None
    simpler = reshape(op.inputs[0], [-1 if isinstance(dim, Symbol) else dim for dim in dims])
    return simpler if simpler.dims == dims else None


def fuse_add_activation(op: Operator, scope: RewriteScope) -> Var | None:
    """Fuse an activation with the preceding ADD into a FUSE_ADD mode."""
    (x,) = op.inputs
    if x.dtype != FLOAT32 or not scope.is_single_use(x, "ADD"):
        return None
    return apply("Elemwise", x.owner.inputs, params.Elemwise(f"FUSE_ADD_{op.param.mode}"))


CLEANUP_RULES = create_rule_set(
    merge_consecutive_casts,
    make_reshape_target_constant,
    view_rules.eliminate_noop_operator,
    view_rules.merge_consecutive_reshapes,
    view_rules.eliminate_noop_reshape,
    view_rules.canonicalize_reshape_target,
    view_rules.merge_consecutive_transposes,
    affine_rules.eliminate_identity_arithmetic,
)
FOLDING_RULES = create_rule_set(
    affine_rules.fold_shift_into_bias, affine_rules.fold_scale_into_weights
)


def simplify_outputs(
    outputs: Sequence[Var], rules: RuleSet, keep: Callable[[Operator], bool] = lambda op: True
) -> list[Var]:
    """The new outputs after `simplify_with_rules`."""
    mapping = simplify_with_rules(outputs, rules, keep)
    return [mapping[var] for var in outputs]


def simplify_with_rules(
    outputs: Sequence[Var], rules: RuleSet, keep: Callable[[Operator], bool] = lambda op: True
) -> dict[Var, Var]:
    """Run the simplifier with `rules`, preserving tensor names. The inputs' `dims` are assumed."""
    table = index_rules({_preserve_names(function): types for function, types in rules.items()})
    merged = _merge_equal_constants(outputs)
    outputs = [merged[var] for var in outputs]
    inputs = {op.output: op.output for op in sort_topologically(outputs) if op.rules.is_input}
    return compose_mappings(merged, run_simplifier(outputs, inputs, keep, table))


def _preserve_names(function: PeepholeRule) -> PeepholeRule:
    @functools.wraps(function)
    def apply_and_rename(op: Operator, scope: RewriteScope) -> Var | None:
        result = function(op, scope)
        return None if result is None else copy_name(op.output, result)

    return apply_and_rename


def copy_name(old: Var, result: Var) -> Var:
    """`result` with the name of `old`, if it was newly built to replace `old`."""
    is_new = result.owner.serial > old.owner.serial and len(result.owner.outputs) == 1
    needs_name = is_new and result.name != old.name
    return result.owner.copy(names=[old.name]).output if needs_name else result


def _merge_equal_constants(outputs: Sequence[Var]) -> dict[Var, Var]:
    """Deduplicate small constants, since CSE compares the inputs of operators by identity."""
    first: dict[Any, Var] = {}

    def visit_operator(op: Operator) -> Var | None:
        y = op.output
        if op.type != "ImmutableTensor" or not is_small(y) or y.value is None:
            return None
        return first.setdefault((y.dtype, y.dims, y.value.tobytes()), y)

    return rewrite(outputs, visit=visit_operator)


def unfuse_biases(outputs: Sequence[Var], types: Sequence[str]) -> list[Var]:
    """Decompose the float layers of these `types` into a product and an ADD of the bias."""

    def visit_operator(op: Operator) -> Var | None:
        parts = decompose_operator(op) if op.type in types and op.inputs[0].dtype.is_float else None
        return copy_name(op.output, parts[0]) if parts else None

    return transform_recursively(
        outputs, lambda subgraph_outputs: rewrite_outputs(subgraph_outputs, visit=visit_operator)
    )
