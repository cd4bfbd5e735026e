"""Compares the compatibility layer's functions, layers and tensor methods with MegEngine's."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import megengine_api_comparison
import mgekit.megengine as mge

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "megengine_api_table.py"))
#: Signatures that differ deliberately, and still accept every call that MegEngine accepts.
EXPECTED_SIGNATURE_MISMATCHES = {
    "module.LSTM": "it names the parameters that MegEngine passes on as *args",
    "module.quantized.QuantizedModule": "the abstract base also takes a dtype",
}
EXPECTED_INCOMPATIBLE_CALLABLES = {
    "ConstOpBase.__init__": "a constant requires its data",
    "MegEngineLogFormatter.__init__": "the default of fmt is MegEngine's line format",
    "OpNode.compile": "only Network calls it, and a node has its graph",
}


@pytest.mark.megengine
def test_values_shapes_and_dtypes_match_megengine():
    assert not megengine_api_comparison.find_mismatches(seeds=3)


@pytest.mark.megengine
def test_signatures_match_megengine():
    expected, actual = (
        megengine_api_comparison.collect_reference_signatures(),
        megengine_api_comparison.collect_signatures(mge),
    )
    assert len(expected) > 400

    mismatches = {name for name, parameters in expected.items() if actual.get(name) != parameters}
    assert mismatches == set(EXPECTED_SIGNATURE_MISMATCHES)


@pytest.mark.megengine
def test_parameter_names_and_defaults_match_in_all_modules(tmp_path):
    arguments = Path(__file__).parents[1] / "support/megengine_api_signatures.py", tmp_path / "json"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([os.environ["MEGENGINE_PYTHON"], "-B", *arguments], env=environment, check=True)
    assert len(json.loads(arguments[1].read_text())) > 3000
    output = subprocess.check_output([sys.executable, "-m", "mgekit.megengine", *arguments])
    assert set(json.loads(output)) == set(EXPECTED_INCOMPATIBLE_CALLABLES)


def test_every_name_has_a_case():
    rows = TABLE["iterate_rows"]()
    assert not [name for _, names in rows for name, has_case in names if not has_case]


def test_api_table_in_manual_is_current():
    assert TABLE["format_table"]() in TABLE["PAGE"].read_text("utf-8")


def test_manual_lists_every_legacy_function():
    names = ", ".join(f"`{name}`" for name in mge.functional.legacy.__all__)
    assert f"| {names} |" in TABLE["PAGE"].read_text("utf-8")
