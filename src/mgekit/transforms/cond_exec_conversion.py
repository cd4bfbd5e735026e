"""Conversion of MegEngine's CondExec operators to Branch, which executes only the active side."""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from mgekit.dtypes import BOOL
from mgekit.errors import GraphError, UnsupportedError
from mgekit.graph.nodes import Operator, Var, serials
from mgekit.graph.rewrite import rebuild_operator, rewrite, rewrite_outputs, sort_topologically
from mgekit.operators.control.bodies import (
    Body,
    create_body_input,
    find_captured_vars,
    transform_recursively,
)
from mgekit.operators.control.conditional import split_merge_inputs
from mgekit.operators.control.passthrough import add_runtime_check, identity
from mgekit.operators.core.arithmetic import equal
from mgekit.operators.core.shape import zeros
from mgekit.operators.core.tensors import constant

#: A predicate, and the values that are defined while it is true.
type _GuardedValues = tuple[Var, Sequence[Var]]


def convert_cond_exec_to_branches(outputs: Sequence[Var]) -> list[Var]:
    return transform_recursively(
        outputs, lambda subgraph: _CondExecConverter().convert_graph(subgraph)
    )


class _CondExecConverter:
    def __init__(self) -> None:
        #: The predicate under which each conditional variable is computed.
        self._predicates: dict[Var, Var] = {}
        self._enclosed_effects: list[Operator] = []

    def convert_graph(self, outputs: Sequence[Var]) -> list[Var]:
        mapping = rewrite(outputs, copy=self._copy_operator)
        results = [self._assert_active(mapping[var], var) for var in outputs]
        effects = self._enclosed_effects + [
            o for o in sort_topologically(results) if o.rules.is_host_operator(o)
        ]
        effects = [op for op in effects if not getattr(op.data, "allow_auto_dup", False)]
        if len(set(effects)) < len(effects):
            duplicate = next(op for op in effects if effects.count(op) > 1)
            raise UnsupportedError(
                f"{duplicate!r} has a side effect, and is in a branch that several CondExecMerge "
                "operators share, so it would run more than once"
            )
        return results

    def _copy_operator(self, op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        since = next(serials)
        results, predicate = self._convert_operator(op, inputs)
        if predicate is not None:
            for new in sort_topologically(results, since=since):
                self._predicates.update(dict.fromkeys(new.outputs, predicate))
        return dict(zip(op.outputs, results))

    def _convert_operator(
        self, op: Operator, inputs: Sequence[Var]
    ) -> tuple[Sequence[Var], Var | None]:
        """The new outputs, and the predicate that guards them."""
        if op.type == "CondExecMark":
            return [identity(x) for x in inputs[:-1]], inputs[-1]
        op = rebuild_operator(op, inputs)[op.output].owner
        if op.type == "CondExecMerge":
            return self._convert_merge(op)
        return op.outputs, self._find_innermost_predicate(op, inputs)

    def _get_predicate_chain(self, var: Var) -> list[Var]:
        """The predicates that guard `var`, from the innermost to the outermost."""
        chain = []
        while var in self._predicates:
            var = self._predicates[var]
            chain.append(var)
        return chain

    def _find_innermost_predicate(self, op: Operator, variables: Iterable[Var]) -> Var | None:
        chains = [self._get_predicate_chain(var) for var in variables if var in self._predicates]
        if not chains:
            return None
        longest = max(chains, key=len)
        if any(chain[0] not in longest for chain in chains):
            raise GraphError(f"{op!r} has inputs from two branches, which only CondExecMerge may")
        return longest[0]

    def _convert_merge(self, op: Operator) -> tuple[list[Var], Var | None]:
        branches, extra = split_merge_inputs(op)
        cases: list[_GuardedValues] = []
        for branch in branches:
            predicates = {self._predicates.get(var) for var in branch}
            if len(predicates) > 1 or (predicate := predicates.pop()) is None:
                raise GraphError(f"each branch of {op!r} must be under one predicate")
            cases.append((predicate, branch))
        outer = self._find_innermost_predicate(op, [predicate for predicate, _ in cases])
        active_predicates = set() if outer is None else {outer, *self._get_predicate_chain(outer)}
        if op.param.mode.startswith("EXACT_ONE"):
            count = functools.reduce(operator.add, [predicate for predicate, _ in cases])
            message = f"{op!r} requires exactly one of its branches to be active"
            return self._select_active_case(
                cases, add_runtime_check(count, equal(count, 1), message), active_predicates
            ), outer
        terms = []
        for predicate, values in cases:
            zero_values = [constant(np.zeros((1,) * x.ndim), x.dtype) for x in values]
            terms.append(self._build_branch(predicate, values, zero_values, active_predicates))
        if op.param.mode == "SUM":
            terms.append([zeros(shape, y.dtype) for shape, y in zip(extra, op.outputs)])
        else:
            outer = extra[0]
        return [functools.reduce(operator.add, column) for column in zip(*terms)], outer

    def _select_active_case(
        self, cases: list[_GuardedValues], active_count: Var, active_predicates: set[Var]
    ) -> list[Var]:
        """The values of the single active case. Bisecting the cases keeps the nesting shallow."""
        if len(cases) == 1:
            (predicate, values), message = cases[0], "a value of an inactive branch is required"
            return [
                add_runtime_check(x, (active_count * predicate).astype(BOOL), message)
                for x in values
            ]
        partitions = cases[: len(cases) // 2], cases[len(cases) // 2 :]
        results = []
        for partition in partitions:
            results.append(
                partition[0][1]
                if len(partition) == 1
                else self._select_active_case(partition, active_count, active_predicates)
            )
            self._predicates.update(dict.fromkeys(results[-1], partition[0][0]))
        is_first = (
            functools.reduce(operator.add, [predicate for predicate, _ in partitions[0]])
            * active_count
        )
        return self._build_branch(is_first, results[0], results[1], active_predicates)

    def _build_branch(
        self,
        condition: Var,
        then: Sequence[Var],
        otherwise: Sequence[Var],
        active_predicates: set[Var],
    ) -> list[Var]:
        """A Branch around all operators guarded by a predicate outside `active_predicates`."""
        roots = [*then, *otherwise]
        outer = find_captured_vars(
            roots,
            lambda var: var in self._predicates and self._predicates[var] not in active_predicates,
        )
        entries = {var: create_body_input(var) for var in outer}
        body_operators = sort_topologically(roots, stop=entries)
        self._enclosed_effects += [op for op in body_operators if op.rules.is_host_operator(op)]
        results, test = rewrite_outputs(roots, entries), condition.astype(BOOL)
        body = Body((create_body_input(test), *entries.values()), tuple(results))
        return list(Operator("Branch", [test, *outer], data=body).outputs)

    def _assert_active(self, var: Var, original: Var) -> Var:
        message = f"the output {original!r} is in a branch that is not active"
        result = var
        for predicate in self._get_predicate_chain(var):
            result = add_runtime_check(result, predicate.astype(BOOL), message)
        return result
