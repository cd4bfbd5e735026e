"""Shape guards: conditions on dimensions, which a graph checks before it returns its outputs.

A guard is a Reshape whose target has the wrong element count if the condition is false. Every back
end and file format, and MegEngine itself, therefore enforces it, and static shapes fold it away.
"""

from collections.abc import Sequence

from mgekit._frozen import Frozen
from mgekit.dtypes import INT32
from mgekit.graph.nodes import Config, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.operators.core import reduce
from mgekit.operators.core.shape import concat, get_dim_vars, reshape, shape_of

_NAME_PREFIX = "sizes fixed by "


class ShapeGuard(Frozen):
    #: A bool variable of shape (1,), computed from shapes, that must be true.
    condition: Var
    #: The condition as text, such as "x.shape[0] == 2".
    expression: str
    #: The source line or the call that requires it.
    location: str


def build_violation_flag(guards: Sequence[ShapeGuard]) -> Var:
    """Return an int32 that is 0 if all `guards` hold. Each has an operator that names it."""
    flags = []
    for guard in guards:
        flag = 1 - guard.condition.astype(INT32)
        config = Config(name=f"{_NAME_PREFIX}{guard.location}: {guard.expression}")
        flags.append(reshape(flag, flag + 1).owner.copy(config=config).output)
    return reduce.max(concat(flags))


def is_guard_violation(error: Exception) -> bool:
    """Return whether `error` names an operator of `build_violation_flag`."""
    return _NAME_PREFIX in str(error)


def skip_guard(y: Var) -> Var:
    """Return the argument of the `guard_output` that returned `y`, or else `y`."""
    if y.owner.type != "Reshape" or y.owner.inputs[0].shape != y.shape:
        return y
    x, shape = y.owner.inputs
    operators = sort_topologically([shape], stop={x})
    return x if any((op.name or "").startswith(_NAME_PREFIX) for op in operators) else y


def guard_output(x: Var, violation_flag: Var, static_dims: Sequence[int | None] | None) -> Var:
    """Return `x`, which fails unless `violation_flag` is 0.

    `static_dims` has the dimensions of `x` that no input shape can change. Those stay inferable.
    """
    if static_dims is None:
        return reshape(x, shape_of(x) + violation_flag)
    # Each axis that may be empty grows, so that the element count changes for an empty `x` too.
    axes = [axis for axis, dim in enumerate(static_dims) if not dim] or [0]
    dims = get_dim_vars(x)
    return reshape(x, [dim + violation_flag if i in axes else dim for i, dim in enumerate(dims)])
