"""`compute_mode`, the precision in which a float16 convolution or matrix product accumulates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mgekit.dtypes import FLOAT16
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite_outputs
from mgekit.megengine import config
from mgekit.megengine.argument_errors import ArgumentValueError


def resolve_compute_mode(compute_mode: Any) -> str:
    """Return "DEFAULT" or "FLOAT32". As in MegEngine, `config` takes precedence."""
    mode = compute_mode if config._compute_mode == "default" else config._compute_mode
    name = str(getattr(mode, "name", mode)).upper()
    if name not in ("DEFAULT", "FLOAT32"):
        raise ArgumentValueError(f"compute_mode must be 'default' or 'float32', got {mode!r}")
    return name


def accumulate_in_float32(op: Operator) -> Var | None:
    """A visitor for `rewrite` that sets the compute mode of each float16 operator that has one."""
    has_default_mode = op.params and getattr(op.param, "compute_mode", None) == "DEFAULT"
    if not has_default_mode or op.output.dtype != FLOAT16:
        return None
    param = dataclasses.replace(op.param, compute_mode="FLOAT32")
    return op.copy(params=[param, *op.params[1:]]).output


def apply_compute_mode(result: Var, operands: Sequence[Var], mode: str) -> Var:
    """Give the resolved `mode` to the operators between `operands` and `result`."""
    if mode == "DEFAULT":
        return result
    return rewrite_outputs([result], {x: x for x in operands}, accumulate_in_float32)[0]
