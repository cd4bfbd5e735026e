"""Finds the variables whose rounding no pass may change.

Most optimizations change the rounding of a result by a few ULPs. That is harmless until the result
reaches a discontinuity: a count computed as 2.9999998 has a different floor, and a zero computed as
1e-7 is positive. The analysis reads two traits of `Rules`: `get_discontinuous_inputs` and
`propagates_error`.
"""

from collections.abc import Iterable, Sequence

from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import sort_topologically, walk_operators


def exact_variables(
    outputs: Sequence[Var], exact_outputs: Iterable[Var] = (), everything: bool = False
) -> set[Var]:
    """Return the variables whose rounding no pass may change, including those inside bodies.

    Args:
        outputs: The outputs of the graph.
        exact_outputs: Variables that must be exact because of consumers outside the graph.
        everything: Treat every variable as exact.
    """
    operators = list(walk_operators(sort_topologically(outputs)))
    if everything:
        return {var for op in operators for var in op.outputs}
    pending = list(exact_outputs)
    for op in operators:
        pending += op.rules.get_discontinuous_inputs(op)
    exact: set[Var] = set()
    while pending:
        var = pending.pop()
        if var.dtype.is_float and var not in exact:
            exact.add(var)
            if var.owner.rules.propagates_error:
                pending += var.owner.inputs
    return exact
