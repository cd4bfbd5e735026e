"""Partitioning of a graph around the operators that a back end does not run."""

from collections.abc import Callable, Sequence

from mgekit.graph.interpreter import Context, Runner, Schedule, Step
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map, sort_topologically
from mgekit.operators.core.tensors import WEIGHT_TYPES


def partition_graph(
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    is_interpreted: Callable[[Operator], bool],
    compile_partition: Callable[[Sequence[Var], Sequence[Var]], Runner],
    context: Context,
) -> Runner:
    """Interpret the operators that `is_interpreted` selects, and compile the partitions between."""
    operators = sort_topologically(outputs, stop=set(inputs))
    interpreted = {op for op in operators if is_interpreted(op)}
    if not interpreted:
        return compile_partition(inputs, outputs)

    # Each operator runs in the earliest possible stage. An even stage is a compiled partition,
    # and an odd stage contains interpreted operators.
    stage_indices: dict[Operator, int] = {}
    stages: dict[int, list[Operator]] = {}
    weights = {op for op in operators if op.type in WEIGHT_TYPES}  # each partition gets a copy
    for op in operators:
        if op not in weights:
            index = max((stage_indices.get(var.owner, 0) for var in op.inputs), default=0)
            stage_indices[op] = index + (index % 2 != (op in interpreted))
            stages.setdefault(stage_indices[op], []).append(op)

    consumers, graph_outputs = build_consumer_map(operators), set(outputs)
    host_values = graph_outputs.union(*(op.inputs for op in interpreted))
    steps = [context.create_step(op) for op in weights if not host_values.isdisjoint(op.outputs)]
    for index, members in sorted(stages.items()):
        if index % 2:
            steps += [context.create_step(op) for op in members]
            continue
        local = {*members, *weights}
        stage_inputs = list(
            dict.fromkeys(var for op in members for var in op.inputs if var.owner not in local)
        )
        stage_outputs = [
            var
            for op in members
            for var in op.outputs
            if var in graph_outputs or not local.issuperset(consumers.get(var, ()))
        ]
        runner = compile_partition(stage_inputs, stage_outputs)
        steps.append(Step(stage_inputs, stage_outputs, runner))
    return Schedule(inputs, outputs, steps)
