"""Split a detector into backbone and head, to use the backbone alone or to run them separately."""

import numpy as np

import mgekit
from mgekit import ops

rng = np.random.default_rng(0)


def build_conv(x, name, channels, **options):
    weight = rng.normal(0, 0.2, (channels, x.shape[1], 3, 3))
    return ops.conv2d(x, ops.parameter(weight, name), padding=1, **options)


# Replace this small untrained detector with your own. `mgekit info` lists its tensors' names.
features = ops.input("image", "float32", (1, 3, 64, 64))
for stage, channels in enumerate([8, 16, 32]):
    features = ops.relu(build_conv(features, f"stage{stage}", channels, stride=2))
heads = {
    "boxes": ops.exp(build_conv(features, "box", 4)),
    "scores": ops.sigmoid(build_conv(features, "cls", 5)),
}
mgekit.save(mgekit.rename(mgekit.Model(heads), {features: "features"}), "detector.mge")

detector = mgekit.load("detector.mge")
backbone = mgekit.extract(detector, outputs=["features"])
head = mgekit.extract(detector, inputs=["features"])
mgekit.save(backbone, "backbone.mge")

image = rng.random((1, 3, 64, 64), "float32")
(values,) = mgekit.Session(backbone).run({"image": image})
split_outputs = mgekit.Session(head).run({"features": values})
whole_outputs = mgekit.Session(detector).run({"image": image})
difference = np.abs(split_outputs["scores"] - whole_outputs["scores"]).max()
print(f"features of shape {values.shape}; the two halves differ from the whole by {difference:.0e}")
