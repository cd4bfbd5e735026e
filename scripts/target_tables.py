"""Write the tables of docs/reference/target-operators.md, by exporting each tested operator.

python scripts/target_tables.py [TFLite] [PyTorch]
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests" / "support"))

import mgekit  # noqa: E402
from harness import load_all_cases  # noqa: E402
from mgekit import ops  # noqa: E402
from mgekit.export import pytorch, tflite  # noqa: E402
from mgekit.graph.rewrite import rewrite_outputs  # noqa: E402

PAGE = ROOT / "docs" / "reference" / "target-operators.md"
EXPORTERS = {"TFLite": tflite.export_tflite, "PyTorch": pytorch.to_source}
SEEDS = range(3)


def can_export_operator(op, exporter):
    """Whether `op` exports alone, with an input for each operand that is not a constant."""
    operands = [var for var in op.inputs if var.is_static and not var.is_known]
    inputs = {var: ops.input(f"x{i}", var.dtype, var.shape) for i, var in enumerate(operands)}
    try:
        exporter(mgekit.Model(rewrite_outputs(op.outputs, inputs)), None)
    except mgekit.MgekitError:
        return False
    return True


def format_table(heading, exporter):
    outcomes = defaultdict(set)
    for case in load_all_cases():
        for seed in SEEDS:
            model = case.draw(seed)[0]
            try:
                exporter(model, None)
                is_exported = True
            except mgekit.MgekitError:
                is_exported = False
            for op in model.operators:
                if op.inputs:
                    outcomes[op.type].add(is_exported or can_export_operator(op, exporter))
    rows = [heading, "|---|---|"]
    for label, expected in (("Yes", {True}), ("In some forms", {True, False}), ("No", {False})):
        if names := sorted(
            (name for name in outcomes if outcomes[name] == expected), key=str.lower
        ):
            rows.append(f"| {label} | {', '.join(names)} |")
    return "\n".join(rows) + "\n"


def update_table(target):
    heading, text = f"| In {target} | Operators |", PAGE.read_text(encoding="utf-8")
    match = re.search(rf"{re.escape(heading)}\n(\|.*\n)*", text)
    if match is None:
        sys.exit(f"{PAGE} has no table with the heading {heading!r}")
    table = format_table(heading, EXPORTERS[target])
    PAGE.write_text(text.replace(match[0], table), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    for target in sys.argv[1:] or EXPORTERS:
        update_table(target)
