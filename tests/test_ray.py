import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray[data]")
def test_ray_example_classifies_digits_on_two_workers():
    labels, scores = (np.load(EXAMPLES / "digits" / name) for name in ("labels.npy", "scores.npy"))
    command = [sys.executable, EXAMPLES / "ray_batch.py"]
    stdout = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=600
    ).stdout
    assert f"{(scores.argmax(1) == labels).sum()} of {len(labels)} digits are right" in stdout


DIRECTORY_SCRIPT = """
import pathlib, sys
import numpy as np
from PIL import Image
import mgekit
from ray_batch import DIGITS, ray, start_local_ray

images, labels = np.load(DIGITS / "images.npy"), np.load(DIGITS / "labels.npy")
for index, (image, label) in enumerate(zip(images, labels)):
    pathlib.Path(f"in/{label}").mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(image[0].clip(0, 1) * 255)).save(f"in/{label}/{index}.png")
model = DIGITS / "digits.mge"
options = {"preparation": mgekit.ImagePreparation(size=(8, 8), scale=1 / 255), "batch_size": 2}
metrics = ["top1", lambda scores, label: scores[label]]
start_local_ray(sys.argv[1])
results = [
    (
        mgekit.run(model, "in", output=executor, executor=executor, **options).to_dict(),
        {x.name: np.load(x)["scores"].tolist() for x in pathlib.Path(executor).rglob("*.npz")},
        mgekit.evaluate(model, "in", metrics=metrics, executor=executor, **options).to_dict(),
    )
    for executor in ("local", "ray")
]
ray.shutdown()
assert results[0][1] and results[0] == results[1], results
"""


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray[data]")
def test_run_and_evaluate_give_the_same_results_on_ray(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(EXAMPLES)!r})\n{DIRECTORY_SCRIPT}"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=tmp_path, check=True, timeout=600)
