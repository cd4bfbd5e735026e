"""Write the table of docs/reference/operators.md from the registry and the operator test cases.

python scripts/coverage_table.py
"""

import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests" / "support"))

from harness import load_all_cases  # noqa: E402
from mgekit import ops  # noqa: E402
from mgekit.formats.mge.wire.schema import TYPES  # noqa: E402
from mgekit.graph.registry import Opaque, get_rules, load_all_rules  # noqa: E402
from mgekit.graph.rewrite import sort_topologically  # noqa: E402
from mgekit.operators.autodiff.reverse_mode import backward  # noqa: E402

PAGE = ROOT / "docs" / "reference" / "operators.md"
HEADING = "| Operator | Loads and saves | Runs | Exports | Gradient | Compared with MegEngine |"
#: Enough seeds for every case to generate each of its operators.
SEEDS = range(12)
#: Internal to mgekit, or only a part of a Loop, or a type id that no file can contain.
UNLISTED = {
    "Linear",
    "StackedMatrixMul",
    "Deconvolution",
    "Dequantize",
    "Branch",
    "ReadState",
    "UpdateState",
    "InputMaker",
    "CounterProvider",
    "CondExecMarkIfNeed",
}


def group_cases_by_type():
    """For each operator type, the cases that use it, each with its operators of that type."""
    uses = defaultdict(dict)
    for case in load_all_cases():
        for seed in SEEDS:
            for op in case.draw(seed)[0].operators:
                uses[op.type].setdefault(case, []).append(op)
    return uses


def has_gradient(op):
    xs = list({x: None for x in op.inputs if x.dtype.is_float})
    seeds = {y: ops.ones_like(y) for y in op.outputs if y.dtype.is_float}
    return any(
        dx is not None
        and all(o.type != "InvalidGrad" for o in sort_topologically([dx], stop=set(xs)))
        for dx in backward(seeds, xs, closed=True)
    )


def format_row(name, uses):
    rules = get_rules(name)
    compared_cases = [case for case in uses if not case.not_refereed]
    cells = [
        name in TYPES,
        not isinstance(rules, Opaque),
        any(not case.not_exported for case in uses),
        any(has_gradient(op) for operators in uses.values() for op in operators)
        if uses
        else rules.has_rule("gradient"),
        bool(compared_cases),
    ]
    labels = ["yes" if cell else "no" for cell in cells]
    if compared_cases and all(case.random for case in compared_cases):
        labels[-1] = "shapes only"
    return f"| {name} | {' | '.join(labels)} |"


def format_table():
    uses = group_cases_by_type()
    rows = [
        format_row(name, uses[name])
        for name in sorted({*TYPES, *load_all_rules()} - UNLISTED, key=str.lower)
    ]
    return "\n".join([HEADING, "|---" * 6 + "|", *rows]) + "\n"


if __name__ == "__main__":
    page = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(page.partition(HEADING)[0] + format_table(), encoding="utf-8", newline="\n")
