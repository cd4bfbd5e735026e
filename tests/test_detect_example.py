import runpy
from pathlib import Path

import numpy as np


def test_detected_boxes_match_the_drawn_rectangles(tmp_path, monkeypatch):
    program = Path(__file__).parents[1] / "examples" / "detect_boxes.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [program.name])
    variables = runpy.run_path(str(program), run_name="__main__")
    assert sorted(variables["classes"]) == [0, 2]
    boxes = variables["boxes"][np.argsort(variables["classes"])]
    np.testing.assert_allclose(boxes, [[470, 220, 590, 360], [60, 80, 160, 150]], atol=2)
    assert (tmp_path / "boxes.png").exists()
