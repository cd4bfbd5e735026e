"""Watch tensors with a callback: how many of each ReLU's results are zero?"""

from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops

DIGITS = Path(__file__).parent / "digits"
model = mgekit.load(DIGITS / "digits.mge")


def add_watcher(name):
    def print_sparsity(array):
        print(f"{name}: shape {array.shape}, {(array == 0).mean():.0%} zeros")

    return ops.callback_injector(print_sparsity, model.var(name))


model = mgekit.replace(model, {name: add_watcher(name) for name in ["net.RELU[0]", "net.RELU[1]"]})
mgekit.Session(model).run({"data": np.load(DIGITS / "images.npy")})
