"""Train a small convolutional network on handwritten digits, and dump it with MegEngine.

Run with a Python that has MegEngine 1.13 and scikit-learn. It writes, beside this file,
digits.mge, the checkpoint net.pkl, ten held-out images, their labels, and the scores that
MegEngine computes for them.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0). Pixels are scaled to 0..1.
"""

from pathlib import Path

import megengine as mge
import megengine.functional as F
import numpy as np
from megengine import autodiff, jit, optimizer
from megengine.utils.comp_graph_tools import GraphInference
from net import Net
from sklearn.datasets import load_digits

HERE = Path(__file__).parent
HELD_OUT = 300


def train_network(net, images, labels, rng):
    gradients = autodiff.GradManager().attach(net.parameters())
    adam = optimizer.Adam(net.parameters(), lr=3e-3)
    for _ in range(20):
        for batch in np.array_split(rng.permutation(len(images)), 40):
            with gradients:
                scores = net(mge.tensor(images[batch]))
                gradients.backward(F.loss.cross_entropy(scores, mge.tensor(labels[batch])))
            adam.step().clear_grad()


def main():
    mge.config.async_level = 0
    np.random.seed(0)  # MegEngine draws initial weights from NumPy
    rng = np.random.default_rng(0)
    digits = load_digits()
    order = rng.permutation(len(digits.target))
    images = (digits.images[order, None] / 16).astype("float32")
    labels = digits.target[order].astype("int32")

    net = Net()
    train_network(net, images[HELD_OUT:], labels[HELD_OUT:], rng)
    predictions = net(mge.tensor(images[:HELD_OUT])).numpy().argmax(1)
    print(f"{(predictions == labels[:HELD_OUT]).sum()} of {HELD_OUT} held-out images are right")

    mge.save({"epoch": 20, "state_dict": net.state_dict()}, str(HERE / "net.pkl"))
    traced = jit.trace(lambda x: net(x), symbolic=True, capture_as_const=True)
    traced(mge.tensor(images[:1]))
    path = str(HERE / "digits.mge")
    names = {"keep_var_name": 2, "keep_param_name": True, "keep_opr_name": True}
    traced.dump(path, arg_names=["data"], output_names=["scores"], **names)

    sample_indices = [np.flatnonzero(labels == digit)[0] for digit in range(10)]
    np.save(HERE / "images.npy", images[sample_indices])
    np.save(HERE / "labels.npy", labels[sample_indices])
    np.save(HERE / "scores.npy", GraphInference(path).run(images[sample_indices])["scores"])


if __name__ == "__main__":
    main()
