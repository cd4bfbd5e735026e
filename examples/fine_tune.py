"""Fine-tune the digits model on ten mirrored images, and save the result for MegEngine."""

from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops

DIGITS = Path(__file__).parent / "digits"
images, labels = np.load(DIGITS / "images.npy")[..., ::-1], np.load(DIGITS / "labels.npy")
rng = np.random.default_rng(0)


def generate_noisy_batch(copies):
    data = np.tile(images, (copies, 1, 1, 1))
    return data + rng.normal(0, 0.2, data.shape), np.tile(labels, copies)


def measure_accuracy(model):
    data, truth = generate_noisy_batch(20)
    (scores,) = mgekit.Session(model).run({"data": data})
    return (scores.argmax(1) == truth).mean()


# The dump stores its weights as constants. As parameters, a session can update them.
original = mgekit.load(DIGITS / "digits.mge")
names = [
    f"net.{layer}.{parameter_name}"
    for layer in ("conv2", "classify")
    for parameter_name in ("weight", "bias")
]
weights = {name: ops.parameter(original.var(name).value, name) for name in names}
scores = mgekit.replace(original, weights).var("scores")

loss = ops.cross_entropy(scores, ops.input("labels", "int32", (1,)))
gradients = mgekit.grad(loss, list(weights.values()))
updates = {
    name: ops.add_update(weights[name], dw, beta=-0.05) for name, dw in zip(names, gradients)
}
trainer = mgekit.Session(mgekit.Model(updates))
for _ in range(100):
    data, batch_labels = generate_noisy_batch(3)
    trained = trainer.run({"data": data, "labels": batch_labels})

mgekit.save(mgekit.replace(original, dict(zip(names, trained))), "digits_mirrored.mge")
before, after = measure_accuracy(original), measure_accuracy(mgekit.load("digits_mirrored.mge"))
print(f"on those digits with fresh noise: {before:.0%} right before, {after:.0%} after")
