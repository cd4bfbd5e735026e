"""Finds the line of the user's code that reads a tensor, and classifies its statement."""

import ast
import collections
import contextlib
import functools
import importlib
import itertools
import linecache
import logging
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgekit.megengine.lazy.memoization import Span, find_cache_key_spans

_LIBRARY_PATH_PREFIXES = (
    f"{Path(__file__).parents[2]}{os.sep}",
    f"{Path(np.__file__).parent}{os.sep}",
    f"{Path(logging.__file__).parent}{os.sep}",
    "<frozen ",
    importlib.__file__,
    contextlib.__file__,
)
_LOG_METHODS = {"debug", "info", "warn", "warning", "error", "critical"}
#: The calls that may occur in a statement that only reports, since they store nothing.
_PURE_FUNCTIONS = {"abs", "all", "any", "float", "int", "len", "list", "repr", "str", "tuple"}
_PURE_METHODS = {"format", "item", "max", "mean", "min", "numpy", "sum", "tolist"}


class UserModule(NamedTuple):
    filename: str
    namespace: dict[str, Any]


class _SourceSummary(NamedTuple):
    assert_lines: set[int]
    log_lines: set[int]
    tests_exact_type: bool
    cache_key_spans: set[Span]
    called_names: set[str]


def is_library_file(filename: str) -> bool:
    """Whether `filename` belongs to mgekit, NumPy, logging or importlib, not to the user."""
    return filename.startswith(_LIBRARY_PATH_PREFIXES)


def _find_user_frame() -> Any:
    frame: Any = sys._getframe(1)
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def get_user_location() -> str:
    """Return "file:line" for the innermost stack frame in the user's code."""
    frame = _find_user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def get_user_module() -> UserModule:
    """Return the file and the globals of the innermost stack frame in the user's code."""
    frame = _find_user_frame()
    return UserModule(frame.f_code.co_filename, frame.f_globals)


def find_called_names(filename: str) -> set[str]:
    """Return the names that a file uses only as functions, in `isinstance` or in annotations."""
    return _get_summary(f"{filename}:0")[0].called_names


def is_building_cache_key() -> bool:
    """Whether the user's current instruction formats or hashes the key of a memoizing dict."""
    frame = _find_user_frame()
    spans = _get_summary(get_user_location())[0].cache_key_spans
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    return bool(spans) and next(positions) in spans


def is_assertion(location: str) -> bool:
    """Whether `location` ("file:line") is an `assert` outside any `try`, which stores nothing."""
    summary, line_number = _get_summary(location)
    return line_number in summary.assert_lines


def is_log_statement(location: str) -> bool:
    """Whether `location` only prints or logs its arguments, so that they cannot reach the graph."""
    summary, line_number = _get_summary(location)
    return line_number in summary.log_lines


def tests_exact_type(location: str) -> bool:
    """Whether the file of `location` has `type(x) is int`, which no symbolic number can satisfy."""
    return _get_summary(location)[0].tests_exact_type


def _get_summary(location: str) -> tuple[_SourceSummary, int]:
    filename, _, line_number = location.rpartition(":")
    return _summarize_source("".join(linecache.getlines(filename))), int(line_number)


@functools.lru_cache(32)
def _summarize_source(source: str) -> _SourceSummary:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a notebook cell may use syntax extensions
        tree = ast.parse("")
    nodes = list(ast.walk(tree))
    statements = [node for node in nodes if isinstance(node, ast.stmt)]
    statement_counts = collections.Counter(node.lineno for node in statements)
    try_lines = {i for x in statements if isinstance(x, ast.Try) for i in _get_lines(x)}
    assert_lines: set[int] = set()
    log_lines: set[int] = set()
    for node in statements:
        if sum(statement_counts[i] for i in _get_lines(node)) > 1:
            continue  # a line number does not identify this statement
        if isinstance(node, ast.Assert) and node.lineno not in try_lines:
            if not any(isinstance(child, ast.NamedExpr) for child in ast.walk(node)):
                assert_lines.update(_get_lines(node))
        elif isinstance(node, ast.Expr) and _is_log_call(node.value):
            log_lines.update(_get_lines(node))
    has_type_test = any(map(_is_exact_type_test, nodes))
    spans, called_names = find_cache_key_spans(tree), _collect_called_names(nodes)
    return _SourceSummary(assert_lines, log_lines, has_type_test, spans, called_names)


def _collect_called_names(nodes: list[ast.AST]) -> set[str]:
    permitted: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Call):
            permitted.add(node.func)
            if isinstance(node.func, ast.Name) and node.func.id == "isinstance" and node.args:
                permitted.update(getattr(node.args[-1], "elts", node.args[-1:]))
        elif annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            permitted.update(ast.walk(annotation))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    return {x.id for x in names} - {x.id for x in names if x not in permitted}


def _get_lines(node: ast.stmt) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _is_log_call(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="print")):
            is_log = all(keyword.arg in ("sep", "end", "flush") for keyword in node.keywords)
        case ast.Call(func=ast.Attribute(value=receiver, attr=method)):
            is_log = method in _LOG_METHODS and "log" in ast.unparse(receiver).lower()
        case _:
            return False
    return is_log and all(child is node or _is_pure(child) for child in ast.walk(node))


def _is_pure(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in _PURE_FUNCTIONS
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in _PURE_METHODS
    return not isinstance(node, ast.Call | ast.NamedExpr | ast.Yield | ast.Await)


def _is_exact_type_test(node: ast.AST) -> bool:
    match node:
        case ast.Compare(
            left=ast.Call(func=ast.Name(id="type")),
            ops=[ast.Is() | ast.IsNot()],
            comparators=[ast.Name(id="int" | "float")],
        ):
            return True
    return False
