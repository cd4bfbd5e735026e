"""`Tape`, which differentiates the graph that lazy tensors have built.

The graph itself is the record of the forward pass. A tape adds only what the graph lacks: the
edge from a materialized leaf back to the variable that computed it, and custom gradients.

Each attached tensor gets a new variable when the recording starts. So tensors that shared a
variable get separate gradients, and whatever was computed earlier is a constant.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from mgekit import params
from mgekit.graph.inference import is_small
from mgekit.graph.inference_cache import InferenceCache
from mgekit.graph.nodes import NO_CONFIG, Operator, Var, create_inferred_outputs, serials
from mgekit.graph.rewrite import rewrite, sort_topologically
from mgekit.megengine.lazy import eager
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.lazy.structure import SubgraphTemplate, build_structure_key
from mgekit.operators.autodiff.reverse_mode import (
    CustomGradient,
    backward,
    propagate_gradients,
)
from mgekit.operators.core import tensors

type GradientFunction = Callable[[list[Var | None]], Sequence[Var | None]]


class _BackwardTemplate(NamedTuple):
    #: Its inputs are those of the forward graph, and then the outputs of the forward operators.
    subgraph: SubgraphTemplate
    #: For each attached variable, whether the subgraph has an output for it.
    has_gradient: list[bool]


_template_cache = InferenceCache[_BackwardTemplate](capacity=32)


def create_alias(var: Var) -> Var:
    """Return a new variable with the value of `var`, which is hidden from inference."""
    eager.record_side_effect()
    if var.owner.type in eager.STORAGE_TYPES and state.recording is None:
        return eager.create_hidden_leaf(var.owner.tensors[0], var.owner.type)
    output_type = var.dtype, var.optional_dims, None
    arguments = (params.Empty(),), None, NO_CONFIG, (None,), [output_type]
    return create_inferred_outputs("Identity", (var,), *arguments)[0]


def stop_gradient(var: Var, tapes: Sequence[Tape]) -> Var:
    """Return the value of `var` as a variable through which none of `tapes` propagates."""
    if not tapes or not var.dtype.is_float:
        return var
    alias = create_alias(var)
    for tape in tapes:
        tape.stopped_vars.add(alias)
    return alias


def define_gradient(
    inputs: Sequence[Var],
    outputs: Sequence[Var],
    function: GradientFunction,
    is_required: bool = False,
) -> list[Var]:
    """Return aliases of `outputs`, whose gradients `function` maps to those of `inputs`."""
    aliases = [create_alias(var) for var in outputs]
    node = CustomGradient(inputs, aliases, function, next(serials), is_required)
    for tape in state.tapes:
        tape.add_node(node)
    return aliases


class Tape:
    """It records while it is in `state.tapes`."""

    def __init__(self) -> None:
        self.stopped_vars: set[Var] = set()
        #: The nodes that replace the operators of these variables.
        self._nodes: dict[Var, CustomGradient] = {}
        self._required_nodes: list[CustomGradient] = []

    def add_node(self, node: CustomGradient) -> None:
        self._nodes.update(dict.fromkeys(node.outputs, node))
        if node.is_required:
            self._required_nodes.append(node)

    def link_leaf(self, leaf: Var, source: Var) -> None:
        """Let the gradient of `leaf` flow to `source`, which has the same value."""
        self._nodes[leaf] = CustomGradient([source], [leaf], list, leaf.owner.serial)

    def compute_gradients(
        self, seeds: Sequence[tuple[Var, Var]], xs: Sequence[Var]
    ) -> list[Var | None]:
        """Return the gradient of each of `xs`, or None, given pairs of a variable and its own."""
        nodes = self._sort_nodes([y for y, _ in seeds])
        # An enclosing tape needs gradients that are built from the actual variables.
        if not state.tapes and not any(isinstance(node, CustomGradient) for node in nodes):
            gradients = _instantiate_backward(nodes, seeds, xs)
            if gradients is not None:
                return gradients
        contributions: dict[Var, list[Var]] = {}
        state.partial_gradients.append(contributions)
        try:
            return propagate_gradients(nodes, seeds, xs, contributions)
        finally:
            state.partial_gradients.pop()

    def _sort_nodes(self, ys: Sequence[Var]) -> list[Any]:
        """`sort_topologically` without the leaves, and with this tape's nodes."""
        seen: dict[Any, None] = dict.fromkeys(self._required_nodes)
        stack = [*ys, *(var for node in seen for var in node.inputs)]
        while stack:
            var = stack.pop()
            node = self._nodes.get(var) or var.owner
            is_leaf = not node.inputs and var not in self._nodes
            if not (is_leaf or node in seen or var in self.stopped_vars):
                seen[node] = None
                stack += node.inputs
        return sorted(seen, key=attrgetter("serial"))


def _instantiate_backward(
    operators: list[Operator], seeds: Sequence[tuple[Var, Var]], xs: Sequence[Var]
) -> list[Var | None] | None:
    """Build the gradients from a cached template. Return None if a shape depends on data."""
    endpoints = [*(var for seed in seeds for var in seed), *xs]
    inputs, structure_key = build_structure_key(operators, endpoints)
    variables = [*inputs, *(var for op in operators for var in op.outputs)]
    if not all(var.is_static for var in inputs):
        return None
    input_types = [(var.dtype, var.dims, _get_index_bytes(var)) for var in inputs]
    key: Hashable = structure_key, len(seeds), *input_types
    template = _template_cache.get_entry(key, ())
    if template is None:
        template = _create_template(inputs, variables, seeds, xs)
        if template is None:
            return None
        _template_cache.add_entry(key, (), template, outputs=(), read_inputs=())
    gradients = iter(template.subgraph.instantiate(variables))
    return [next(gradients) if has_gradient else None for has_gradient in template.has_gradient]


def _get_index_bytes(var: Var) -> bytes | None:
    """The value of a small integer constant, such as a shape. A template sees no other value."""
    is_index = var.owner.type == eager.CONSTANT and not var.dtype.is_float and is_small(var)
    return eager.get_known_value(var).tobytes() if is_index else None


def _create_template(
    inputs: list[Var], variables: list[Var], seeds: Sequence[tuple[Var, Var]], xs: Sequence[Var]
) -> _BackwardTemplate | None:
    """Differentiate a copy of the forward graph on placeholders, so that no value is captured."""
    if not all(var.is_static for var in variables):
        return None
    placeholders = {
        var: var if _get_index_bytes(var) is not None else tensors.input("x", var.dtype, var.dims)
        for var in inputs
    }
    copies = rewrite(variables, placeholders)
    forward_vars = [copies[var] for var in variables]
    copied_seeds = {copies[y]: copies[dy] for y, dy in seeds}
    if len(copied_seeds) < len(seeds):
        return None
    gradients = backward(copied_seeds, [copies[x] for x in xs])
    outputs = [dx for dx in gradients if dx is not None]
    operators = sort_topologically(outputs, stop=set(forward_vars))
    if not all(var.is_static for var in (*forward_vars, *(op.output for op in operators))):
        return None
    subgraph = SubgraphTemplate(forward_vars, operators, outputs)
    return _BackwardTemplate(subgraph, [dx is not None for dx in gradients])
