"""Write the table in docs/reference/megengine-api.md from the function table and its test cases.

python scripts/megengine_api_table.py
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests" / "support"))

import mgekit.megengine as mge  # noqa: E402
from megengine_api_comparison import collect_case_keys  # noqa: E402
from mgekit.megengine.functional import legacy  # noqa: E402
from mgekit.megengine.traced_module.function_table import (  # noqa: E402
    METHODS,
    find_function,
    find_layer,
)

PAGE = ROOT / "docs" / "reference" / "megengine-api.md"
HEADING = "| Where | Covered, and compared with MegEngine |"
#: For each namespace: its module, its look-up function, and the prefix of its cases' keys.
#: The case of a QAT layer also covers the quantized layer.
NAMESPACES = {
    "functional": (mge.functional, find_function, ""),
    "functional.quantized": (mge.functional.quantized, find_function, "quantized."),
    "module": (mge.module, find_layer, "M."),
    "module.qat": (mge.module.qat, find_layer, "qat."),
    "module.quantized": (mge.module.quantized, find_layer, "qat."),
    "quantization": (mge.quantization, find_layer, "Q."),
}
#: These are unsupported, in MegEngine or in mgekit, or belong to another namespace.
UNLISTED = {
    "functional": {"nvof", "conv_bias_activation", "einsum", "repeat_interleave", *legacy.__all__},
    "module.quantized": {"ConvTransposeRelu2d", "ConvTransposeBn2d", "ConvTransposeBnRelu2d"},
}


def iterate_rows():
    """Yield each namespace with its names, and for each name whether a case covers it."""
    keys = {key.partition(" ")[0] for key in collect_case_keys(mge)}
    for namespace, (module, find, prefix) in NAMESPACES.items():
        module_name = f"megengine.{namespace}" + (".nn" if namespace == "functional" else "")
        names = {name for name in vars(module) if find(module_name, name)} - UNLISTED.get(
            namespace, set()
        )
        yield namespace, [(name, prefix + name in keys) for name in sorted(names)]
    yield "Tensor", [(name, f"Tensor.{name}" in keys) for name in sorted(METHODS)]


def format_table():
    lines = [HEADING, "|---|---|"]
    for namespace, names in iterate_rows():
        lines.append(
            f"| `{namespace}` | {', '.join(f'`{n}`' for n, has_case in names if has_case)} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(HEADING)[0] + format_table(), "utf-8")
