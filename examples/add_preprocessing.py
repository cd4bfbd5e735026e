"""Put preprocessing in front of a network, so that its file takes raw RGB images of any size."""

from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops

DIGITS = Path(__file__).parent / "digits"

photo = ops.input("photo", "uint8", (1, 32, 32, 3))
grey = ops.mean(photo.transpose(0, 3, 1, 2), axis=1, keepdims=True)
data = ops.interpolate(grey, (8, 8)) / 255
model = mgekit.replace(mgekit.load(DIGITS / "digits.mge"), {"data": data})
mgekit.save(model, "digits_rgb.mge")

# The test images, enlarged and in colour.
images, labels = np.load(DIGITS / "images.npy"), np.load(DIGITS / "labels.npy")
photos = (255 * images).astype("uint8").transpose(0, 2, 3, 1).repeat(4, 1).repeat(4, 2).repeat(3, 3)
(scores,) = mgekit.Session(mgekit.load("digits_rgb.mge")).run({"photo": photos})
accuracy = (scores.argmax(1) == labels).mean()
print(f"{accuracy:.0%} right on photos of shape {photos.shape[1:]}")
