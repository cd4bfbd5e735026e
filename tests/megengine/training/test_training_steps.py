import gc
import weakref

import numpy as np
import pytest

import mgekit.megengine as mge
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine import optimizer
from mgekit.megengine.autodiff import GradManager
from mgekit.megengine.lazy import eager


class Network(M.Module):
    """It has every layer whose gradient the PyTorch back end lowers to a kernel."""

    def __init__(self):
        super().__init__()
        self.features = M.Sequential(
            M.Conv2d(3, 8, 3, 2, 1, bias=False),
            M.BatchNorm2d(8),
            M.ReLU(),
            M.MaxPool2d(3, 1, 1),
            M.Conv2d(8, 8, 3, 1, 2, 2, groups=8),
            M.SiLU(),
            M.Conv2d(8, 8, 1, bias=False),
            M.BatchNorm2d(8),
            M.Elemwise("relu6"),
            M.ConvTranspose2d(8, 8, 2, 2, groups=2),
            M.LeakyReLU(),
            M.AvgPool2d(3, 2, 1),
        )
        self.norm, self.classifier = M.LayerNorm(4), M.Linear(4, 3)

    def forward(self, x):
        x = self.features(x)
        x = (F.relu6(x[:, :4]) * F.softmax(x[:, 4:], 1) + F.tanh(x[:, ::2])).mean((2, 3))
        return self.classifier(F.gelu(self.norm(x)) * F.sigmoid(x))


def train_network(image_shapes):
    mge.random.seed(0)
    network, rng, losses = Network(), np.random.default_rng(0), []
    manager = GradManager().attach(network.parameters())
    sgd = optimizer.SGD(network.parameters(), 0.1, 0.9, weight_decay=0.01)
    for step, (batch_size, size) in enumerate(image_shapes):
        images = mge.tensor(rng.normal(size=(batch_size, 3, size, size + 1)))
        sgd.param_groups[0]["lr"] = 0.1 / (step + 1)
        with manager:
            loss = F.nn.cross_entropy(network(images), mge.tensor(rng.integers(3, size=batch_size)))
            manager.backward(loss)
        sgd.step().clear_grad()
        losses.append(loss.item())
    return network, losses


@pytest.mark.parametrize(
    "image_shapes", [[(4, 8)] * 4, [(2 + i % 3, 6 + i) for i in range(7)]], ids=["fixed", "varying"]
)
def test_backends_agree_and_compile_one_graph(image_shapes, runtime, monkeypatch):
    compilations, compile_model = [], eager._compile_model
    with monkeypatch.context() as patch:
        patch.setattr(
            eager, "_compile_model", lambda *a: compilations.append(1) or compile_model(*a)
        )
        network, losses = train_network(image_shapes)
    assert len(compilations) == 1
    actual = network.state_dict()
    eager.select_backend("numpy", "cpu")
    expected_network, expected_losses = train_network(image_shapes)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    for key, expected in expected_network.state_dict().items():
        np.testing.assert_allclose(actual[key], expected, rtol=1e-4, atol=2e-5, err_msg=key)


def test_weights_stay_on_the_device_and_old_ones_are_freed(torch_runtime, monkeypatch):
    values, create_leaf = [], eager.create_leaf

    def track_value(value, *arguments):
        values.append(weakref.ref(value))
        return create_leaf(value, *arguments)

    monkeypatch.setattr(eager, "create_leaf", track_value)
    network, _ = train_network([(4, 8)] * 5)
    mge._sync()
    gc.collect()
    sources = [tensor._var.owner.tensors[0].source for tensor in network.tensors()]
    assert {source.value.device.type for source in sources} == {eager.get_runtime().device}
    assert sum(reference() is not None for reference in values) == len(sources)


@pytest.mark.parametrize("rank", [2, 3])
def test_filter_gradient_as_a_matrix_product_matches_the_kernel(rank):
    torch = pytest.importorskip("torch")
    from mgekit.runtime.backends.torch import training_kernels

    geometry = [2, 1, 2][:rank], [1, 0, 2][:rank], [1, 2, 1][:rank], 2
    x, weight = torch.randn(2, 4, *[7] * rank), torch.randn(6, 2, *[3, 2, 2][:rank])
    dy = torch.convolution(x, weight, None, *geometry[:3], False, [0] * rank, 2)
    torch.testing.assert_close(
        training_kernels.multiply_windows(x, dy, weight.shape, *geometry),
        training_kernels.compute_filter_gradient(x, dy, weight, *geometry),
        rtol=1e-4,
        atol=1e-3,
    )
