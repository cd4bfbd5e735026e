"""Recognizes a dict that memoizes tensors by shape, as in `if key not in grids: grids[key] = ...`.

A key that is only used to index such a dict cannot alter the result: a hit returns what a miss
computes. A dimension in it therefore needs no guard, provided that the lookup misses.
"""

import ast
import collections
from collections.abc import Iterator, Sequence

#: The first line, last line, first column and last column of an expression.
type Span = tuple[int | None, ...]


def find_cache_key_spans(tree: ast.AST) -> set[Span]:
    """Return the expressions that format or hash the key of a memoizing dict.

    The dict must start empty, and be used in one function, with one key that has no other use.
    """
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    references = collections.defaultdict(list)
    for node in parents:
        if isinstance(node, ast.Name | ast.Attribute):
            references[node.id if isinstance(node, ast.Name) else node.attr].append(node)
    spans: set[Span] = set()
    for nodes in references.values():
        uses = [node for node in nodes if not _is_empty_dict_assignment(parents[node])]
        if 0 < len(uses) < len(nodes):
            for x in _find_key_operations(uses, parents):
                spans.add((x.lineno, x.end_lineno, x.col_offset, x.end_col_offset))
    return spans


def _is_empty_dict_assignment(node: ast.AST) -> bool:
    is_assignment = isinstance(node, ast.Assign) and len(node.targets) == 1
    return is_assignment and ast.unparse(node.value) in ("{}", "dict()")  # type: ignore[attr-defined]


def _find_key_operations(
    uses: Sequence[ast.expr], parents: dict[ast.AST, ast.AST]
) -> list[ast.expr]:
    lookups = [lookup for use in uses if (lookup := _parse_lookup(use, parents))]
    functions = {_find_function(use, parents) for use in uses}
    keys = [key for _, key in lookups]
    if len(lookups) < len(uses) or len(functions) > 1 or len(set(map(ast.dump, keys))) > 1:
        return []
    if isinstance(name := keys[0], ast.Name):
        others = [
            x
            for x in ast.walk(functions.pop())
            if isinstance(x, ast.Name) and x.id == name.id and x not in keys
        ]
        match [parents[x] for x in others]:
            case [ast.Assign(targets=[target], value=value)] if target is others[0]:
                keys = [value]
            case _:
                return []
    return [*(lookup for lookup, _ in lookups), *(x for key in keys for x in _find_formats(key))]


def _parse_lookup(
    cache: ast.expr, parents: dict[ast.AST, ast.AST]
) -> tuple[ast.expr, ast.expr] | None:
    """Return the expression that looks a key up in `cache`, and the key."""
    match parent := parents[cache]:
        case ast.Subscript(value=value, slice=key) if value is cache:
            return parent, key
        case ast.Compare(left=key, ops=[ast.In() | ast.NotIn()]) if key is not cache:
            return parent, key
        case ast.Attribute(attr="get" | "setdefault"):
            call = parents[parent]
            if isinstance(call, ast.Call) and call.func is parent and call.args:
                return call, call.args[0]
    return None


def _find_function(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    while node in parents and not isinstance(node, ast.FunctionDef | ast.Lambda):
        node = parents[node]
    return node


def _find_formats(key: ast.expr) -> Iterator[ast.expr]:
    """Yield the conversions to text whose results become part of `key` unchanged."""
    match key:
        case ast.Tuple(elts=parts) | ast.JoinedStr(values=parts):
            for part in parts:
                yield from _find_formats(part)
        case ast.FormattedValue(format_spec=None) | ast.Call(func=ast.Name(id="str" | "repr")):
            yield key
