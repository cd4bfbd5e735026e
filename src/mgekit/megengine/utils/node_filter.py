"""Chainable queries on the nodes of a `Network`."""

import collections
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mgekit.megengine.utils.comp_graph_tools import get_oprs_seq
from mgekit.megengine.utils.network_node import (
    Host2DeviceCopy,
    ImmutableTensor,
    NetworkNode,
    OpNode,
    VarNode,
)


def _get_only_item(items: Any, description: str) -> Any:
    items = list(items)
    if len(items) != 1:
        raise AssertionError(f"expected one {description}, got {len(items)}")
    return items[0]


def as_varnode(obj: Any) -> VarNode:
    """Convert a variable, an operator with one output, or an iterable of one such node."""
    if isinstance(obj, VarNode):
        return obj
    return as_varnode(_get_only_item(obj.outputs if isinstance(obj, OpNode) else obj, "variable"))


def as_oprnode(obj: Any) -> OpNode:
    """Convert an operator, its variable, or an iterable of one such node."""
    if isinstance(obj, NetworkNode):
        return obj if isinstance(obj, OpNode) else as_varnode(obj).owner
    return as_oprnode(_get_only_item(obj, "operator"))


class NodeFilter:
    """Some nodes. For one node, the operators upstream of it."""

    def __init__(self, node_iter: Iterable[Any] | OpNode) -> None:
        if isinstance(node_iter, VarNode | OpNode):
            node_iter = get_oprs_seq(as_oprnode(node_iter).inputs, False, False)
        self._nodes = list(node_iter)
        self.check_type(NetworkNode)

    @classmethod
    def make_all_deps(cls, *dest_vars: VarNode) -> NodeFilter:
        return cls(get_oprs_seq(dest_vars, False, False))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._nodes)

    def _select(self, predicate: Callable[[Any], Any]) -> NodeFilter:
        return NodeFilter(filter(predicate, self))

    def type(self, node_type: Any) -> NodeFilter:
        return self._select(lambda node: isinstance(node, node_type))

    def not_type(self, node_type: Any) -> NodeFilter:
        return self._select(lambda node: not isinstance(node, node_type))

    def check_type(self, node_type: Any) -> NodeFilter:
        for node in self:
            if not isinstance(node, node_type):
                raise TypeError(f"every node must be a {node_type.__name__}, got {node!r}")
        return self

    def param_provider(self) -> NodeFilter:
        return self.type(ImmutableTensor)

    def data_provider(self) -> NodeFilter:
        return self.type(Host2DeviceCopy)

    def name(self, pattern: str, ignorecase: bool = True) -> NodeFilter:
        """Select the nodes whose name is `pattern`, or matches it as a glob."""
        regex = re.compile(fnmatch.translate(pattern), re.IGNORECASE if ignorecase else 0)
        return self._select(lambda node: node.name == pattern or regex.match(node.name))

    def has_input(self, var: Any) -> NodeFilter:
        var = as_varnode(var)
        return self.check_type(OpNode)._select(lambda op: any(x is var for x in op.inputs))

    def as_list(self) -> list[Any]:
        return list(self)

    def as_unique(self) -> Any:
        if len(self._nodes) != 1:
            raise ValueError(f"the filter must select one node, got {self._nodes[:8]}")
        return self._nodes[0]

    def as_dict(self) -> dict[str, Any]:
        return collections.OrderedDict((node.name, node) for node in self)

    def as_count(self) -> int:
        return len(self._nodes)
