"""A saliency map: the gradient of the digits model's top score with respect to each pixel."""

from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops

DIGITS = Path(__file__).parent / "digits"
model = mgekit.load(DIGITS / "digits.mge")

scores = model.var("scores")
(gradient,) = mgekit.grad(ops.max(scores, axis=1), [model.var("data")])
explainer = mgekit.Model({"scores": scores, "saliency": abs(gradient)})

image = np.load(DIGITS / "images.npy")[:1]
results = mgekit.Session(explainer).run({"data": image})
saliency = results["saliency"]


def format_row(row, max_value):
    return "".join(2 * " .:+#"[round(4 * float(value / max_value))] for value in row)


print(f"a {results['scores'].argmax()}, and the pixels that make it one")
for pixels, gradients in zip(image[0, 0], saliency[0, 0]):
    print(format_row(pixels, image.max()), "|", format_row(gradients, saliency.max()))
