"""Traversal of the lowered IR, and the driver of every pass over it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Node, Value

#: None keeps a node. Nodes take its place, and must produce its outputs if those are still used.
#: Values stand for its outputs, one each.
type Replacement = Node | list[Node] | Value | list[Value] | None


def get_subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.attributes.values() if isinstance(value, Graph)]


def find_live_nodes(graph: Graph) -> list[Node]:
    """The nodes that the outputs of `graph` depend on, in topological order."""
    return _analyze_liveness(graph)[0]


def _analyze_liveness(graph: Graph) -> tuple[list[Node], set[Value | None]]:
    values: set[Value | None] = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if not values.isdisjoint(node.outputs):
            nodes.append(node)
            values.update(node.inputs)
            for subgraph in get_subgraphs(node):
                values |= _analyze_liveness(subgraph)[1]
    return nodes[::-1], values


def walk_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the live nodes of `graph` and of its subgraphs."""
    for node in find_live_nodes(graph):
        yield node
        for subgraph in get_subgraphs(node):
            yield from walk_nodes(subgraph)


class GraphRewriter:
    """A pass over the lowered IR. A subclass defines `rewrite_node`, and `apply` runs it.

    Each subgraph gets its own instance, so a cached value never leaves the scope that defines it.
    `get_producer` and `get_consumers` describe the graph as it was before the pass.
    """

    #: Whether the nodes of a replacement are passed to `rewrite_node` too.
    revisits_replacements = False

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        #: The live nodes before the pass.
        self.nodes = find_live_nodes(graph)
        #: What `rewrite_node` emits here is inserted before the node or its replacement.
        self.emitter = Emitter(graph.opset)

    def rewrite_node(self, node: Node) -> Replacement:
        raise NotImplementedError

    @classmethod
    def apply(cls, graph: Graph, *arguments: Any) -> Graph:
        """Return a rewritten `graph` without its dead nodes. `arguments` go to the constructor."""
        rewriter = cls(graph, *arguments)
        emitter, pending = rewriter.emitter, rewriter.nodes[::-1]
        nodes: list[Node] = []
        while pending:
            node, emitter.nodes = pending.pop(), []
            for x in filter(None, node.inputs):
                x.emitter = emitter  # so that `x + 1` emits here too
            replacement = rewriter.rewrite_node(node)
            if replacement is None:
                nodes += _splice_replacement(node, emitter, []) if emitter.nodes else ()
                nodes.append(_map_subgraphs(node, lambda body: cls.apply(body, *arguments)))
            elif cls.revisits_replacements:
                pending += reversed(_splice_replacement(node, emitter, replacement))
            else:
                nodes += _splice_replacement(node, emitter, replacement)
        return replace(graph, nodes=nodes)

    def get_producer(self, value: Value | None, op_type: str | None = None) -> Node | None:
        """The node of this graph that produces `value`, if its type is `op_type`."""
        node = self._producers.get(value)
        return node if node and op_type in (None, node.op_type) else None

    def get_consumers(self, value: Value) -> list[Node | None]:
        """One entry for each use of `value`, in subgraphs too. None stands for a graph output."""
        return self._consumers.get(value, [])

    def get_sole_consumer(self, value: Value) -> Node | None:
        """The node that uses `value`, if nothing else does."""
        consumers = self.get_consumers(value)
        return consumers[0] if len(consumers) == 1 else None

    @cached_property
    def _producers(self) -> dict[Value | None, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def _consumers(self) -> dict[Value | None, list[Node | None]]:
        consumers: dict[Value | None, list[Node | None]] = defaultdict(list)
        outputs = list(self.graph.outputs)
        for node in walk_nodes(self.graph):
            for value in node.inputs:
                consumers[value].append(node)
            outputs += (value for body in get_subgraphs(node) for value in body.outputs)
        for value in outputs:
            consumers[value].append(None)
        return consumers


def _map_subgraphs(node: Node, transform: Callable[[Graph], Graph]) -> Node:
    bodies = {key: transform(x) for key, x in node.attributes.items() if isinstance(x, Graph)}
    return replace(node, attributes=node.attributes | bodies) if bodies else node


def _splice_replacement(node: Node, emitter: Emitter, replacement: Replacement) -> list[Node]:
    """The emitted nodes followed by `replacement`, connected to the outputs of `node`."""
    items: list[Any] = replacement if isinstance(replacement, list) else [replacement]
    if not items or isinstance(items[0], Node):
        for emitted in emitter.nodes:
            emitted.name = node.name
        return [*emitter.nodes, *items]
    produced = {value for emitted in emitter.nodes for value in emitted.outputs}
    outputs = {
        (new if new in produced else emitter.op("Identity", new)): old
        for new, old in zip(items, node.outputs, strict=True)
    }
    return [
        replace(
            emitted,
            inputs=[x and outputs.get(x, x) for x in emitted.inputs],
            outputs=[outputs.get(y, y) for y in emitted.outputs],
            name=node.name,
        )
        for emitted in emitter.nodes
    ]
