import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
#: For each example, a predicate on its global variables and its standard output.
CHECKS = {
    "add_preprocessing": lambda v, out: v["accuracy"] > 0.9,
    "cut_head": lambda v, out: v["difference"] < 1e-5 and v["values"].shape == (1, 32, 8, 8),
    "fine_tune": lambda v, out: v["before"] < 0.6 and v["after"] > 0.8,
    "rnn_loop": lambda v, out: v["difference"] < 1e-5 and v["result"].shape == (20, 3, 16),
    "saliency": lambda v, out: v["saliency"].shape == (1, 1, 8, 8) and v["saliency"].max() > 0,
    "watch_tensor": lambda v, out: out.count("% zeros") == 2,
}


@pytest.mark.parametrize("name", CHECKS)
def test_example_produces_expected_results(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert CHECKS[name](variables, capsys.readouterr().out)
