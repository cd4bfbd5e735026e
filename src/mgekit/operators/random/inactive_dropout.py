"""The record of a dropout that was traced in eval mode, for an export that can be trained.

It is an Identity whose name has the probability, so that it survives in a `.mge` file.
"""

import re

from mgekit import params
from mgekit.graph.nodes import Config, Operator, Var


def mark_inactive_dropout(x: Var, drop_prob: float) -> Var:
    config = Config(name=f"inactive dropout {drop_prob:.6f}")
    return Operator("Identity", [x], [params.Empty()], config=config).output


def get_inactive_drop_prob(op: Operator) -> float | None:
    """Return the probability that `mark_inactive_dropout` recorded in the name of `op`, or None."""
    match = re.fullmatch(r"inactive dropout (0\.[0-9]{6})", op.config.name or "")
    return float(match[1]) if match else None
