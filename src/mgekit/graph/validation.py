"""Size limits and error translation around the rules of an operator."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mgekit import limits
from mgekit.errors import GraphError, InputError, UnsupportedError
from mgekit.graph.inference import RULE_FAILURES
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.shapes import to_static_shape


def check_size(op: Operator, limit: limits.Limit = limits.TENSOR_BYTES) -> None:
    """Raise `UnsupportedError` if an output of `op` would exceed `limit`, before allocation."""
    max_bytes = limit.value
    for var in op.outputs:
        if var.is_static:
            # Zero dimensions are ignored: the others still cost index arrays and iterations.
            count = math.prod(filter(None, to_static_shape(var.dims)))
            if count * max(var.dtype.bits // 8, 1) > max_bytes:
                raise UnsupportedError(
                    f"{op!r} would produce {var!r}, {limit.create_limit_error()}"
                )
    # With an equally large window or stride, huge padding still produces a small output.
    if op.params and hasattr(op.param, "pad_h"):
        _check_padding(op, limit)


def _check_padding(op: Operator, limit: limits.Limit) -> None:
    pads, x = [op.param.pad_h, op.param.pad_w], op.inputs[0] if op.inputs else op.output
    dims = to_static_shape(x.dims) if x.is_static else (1,)
    # For any padded axis and any layout, each added slice has at least this many elements.
    smallest_slice = math.prod(dims) // max(*dims, 1)
    added = max(math.prod(2 * pad + 1 for pad in pads), 2 * max(pads) * smallest_slice)
    if any(pads) and added * 4 > limit.value:
        raise UnsupportedError(
            f"{op!r} would pad its input by {pads}, {limit.create_limit_error()}"
        )


def call_rule(rule: Callable[..., Any], op: Operator, *arguments: Any) -> Any:
    """Call a graph-building rule. An unexpected exception becomes an `UnsupportedError`."""
    try:
        return rule(op, *arguments)
    except (MemoryError, *RULE_FAILURES) as error:
        inputs = ", ".join(map(repr, op.inputs[:8]))
        raise UnsupportedError(f"{op!r} on {inputs}: {str(error) or 'out of memory'}") from error


def create_unsupported_error(summary: str, problems: Iterable[tuple[str, str]]) -> UnsupportedError:
    """Create one error that counts `problems`, which are (operator type, reason) pairs."""
    descriptions = (f"{n} x {type} ({reason})" for (type, reason), n in Counter(problems).items())
    return UnsupportedError(f"{summary} {'; '.join(descriptions)}")


@contextlib.contextmanager
def translate_shape_errors(inputs: Iterable[Var]) -> Iterator[None]:
    """Report a `GraphError` from re-inferring a graph on `inputs` as an `InputError`."""
    try:
        yield
    except GraphError as error:
        input_descriptions = ", ".join(map(repr, inputs))
        raise InputError(
            f"the model cannot take {input_descriptions}, because of {error}"
        ) from error
