import copy

import numpy as np
import pytest

import mgekit.megengine as mge
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.autodiff import Function, GradManager


def compute_gradient(function, values=(1.0, 2.0)):
    x = mge.tensor(values, "float32")
    with GradManager().attach(x) as manager:
        manager.backward(function(x))
    return None if x.grad is None else x.grad.tolist()


def cast_to_integer(x):
    return x.astype("int32")


def read_value(x):
    x.numpy()
    return x


@pytest.mark.parametrize(
    "function",
    [
        mge.Tensor.detach,
        copy.copy,
        copy.deepcopy,
        F.round,
        F.floor,
        F.sign,
        cast_to_integer,
    ],
)
def test_gradient_is_none_behind_a_barrier(function):
    assert compute_gradient(lambda x: function(x) * 2.0) is None
    assert compute_gradient(lambda x: function(x * 2) * 2.0) is None


@pytest.mark.parametrize(
    "function", [mge.tensor, mge.Parameter, lambda x: x.to("cpu0"), read_value]
)
def test_gradient_flows_through_a_copy_or_read(function):
    assert compute_gradient(lambda x: function(function(x) * x) * x.detach()) == [2, 8]


def test_backward_of_the_attached_tensor_leaves_none():
    assert compute_gradient(lambda x: x) is None


def test_backward_ends_the_recording_and_validates_dy():
    x = mge.tensor([1.0, 2.0])
    with GradManager().attach(x) as manager:
        manager.backward(x * 2, mge.tensor([1.0, 3.0]))
        with pytest.raises(RuntimeError, match="requires a recording"):
            manager.backward(x * 2)
    assert x.grad.tolist() == [2, 6]
    with manager, pytest.raises(ValueError, match=r"dy must have the shape \(2,\), got \(3,\)"):
        manager.backward(x * 2, F.ones(3))


def test_earlier_results_and_copies_are_separate():
    x = mge.Parameter([2.0])
    copied, earlier = mge.Parameter(x), x * x
    with GradManager().attach([x, copied]) as manager:
        manager.backward(earlier * x + copied)
    assert (x.grad.item(), copied.grad.item()) == (4, 1)


def test_intermediate_tensor_can_be_attached():
    x = mge.tensor(3.0)
    with GradManager().attach(x) as manager:
        y = x * x
        manager.attach(y)
        manager.backward(read_value(y * 2) * y)
    assert (x.grad.shape, x.grad.item(), y.grad.item()) == ((), 216, 36)


def test_callbacks_run_in_order_before_accumulation():
    x = mge.tensor([1.0])
    manager = GradManager().attach(x, lambda _, grad: grad + 1)
    manager.attach(x, [lambda _, grad: grad * 10])
    gradients = []
    for _ in range(2):
        with manager:
            manager.backward(x + x)
        gradients.append(x.grad)
    assert gradients[0] is gradients[1]
    assert x.grad.item() == 60


def test_cached_backward_captures_no_value(runtime):
    def check_gradient(index):
        weights, labels = np.arange(3.0) + index, mge.tensor([index % 3])
        gradient = compute_gradient(lambda x: (x * mge.tensor(weights))[labels] * index, np.ones(3))
        assert gradient == (weights * (np.arange(3) == index % 3) * index).tolist()

    for index in range(5):
        check_gradient(index)


def test_reads_of_data_dependent_shapes_keep_the_gradient(runtime):
    def select_twice(x):
        selected = x[x > 1] ** 2
        return selected[selected > len(selected) * 2].sum() * x.shape[0]

    assert compute_gradient(select_twice, [1, 2, 3, 4]) == [0, 0, 24, 32]


def test_gradient_uses_the_dropout_mask_of_the_output(runtime):
    x = F.ones(200)
    with GradManager().attach(x) as manager:
        y = read_value(M.Dropout(0.5)(x))
        manager.backward(y)
    assert set(y.tolist()) == {0, 2}
    assert x.grad.tolist() == y.tolist()


@pytest.mark.parametrize("observe", [lambda x: x, read_value])
def test_outer_manager_differentiates_the_inner_gradient(observe):
    def compute_inner_gradient(x):
        with GradManager().attach(x) as inner:
            inner.backward(observe(x**3))
        gradient, x.grad = x.grad, None
        return observe(gradient)

    assert compute_gradient(compute_inner_gradient) == [6, 12]


def test_grouped_managers_do_not_record_each_other():
    x, y = mge.tensor(2.0), mge.tensor(3.0)
    first, second = GradManager().attach(x), GradManager().attach(y)
    with first | second:
        product = x * y
        first.backward(product)
        second.backward(product * x.grad)
    assert (x.grad.item(), y.grad.item()) == (3, 6)


def test_function_replaces_the_gradient_of_its_forward():
    class Pair(Function):
        def forward(self, x):
            return mge.tensor(x.numpy() * 2), x * 3

        def backward(self, first, second):
            assert second is None
            return read_value(first) * 7

    assert compute_gradient(lambda x: Pair()(x * x)[0] ** 2) == [56, 448]
    with pytest.raises(TypeError, match="argument 0 of Pair must be a Tensor, got float"):
        Pair()(1.0)


def test_frozen_batch_norm_has_no_weight_gradient():
    frozen, evaluated = M.BatchNorm2d(2, freeze=True), M.BatchNorm2d(2)
    evaluated.eval()
    with GradManager().attach([frozen.weight, evaluated.weight]) as manager:
        manager.backward(frozen(evaluated(F.ones((1, 2, 3, 3)))))
    assert frozen.weight.grad is None
    np.testing.assert_allclose(evaluated.weight.grad.numpy(), np.full((1, 2, 1, 1), 9), rtol=1e-4)


@pytest.mark.parametrize("layer_class", [M.LSTM, M.LSTMCell, M.RNN])
def test_recurrent_gradient_matches_finite_differences(layer_class):
    layer, rng = layer_class(2, 3), np.random.default_rng(0)
    values, direction = rng.normal(size=(2, 2, 2) if layer_class is M.LSTMCell else (2, 3, 2, 2))

    def compute_loss(x):
        return layer(mge.tensor(x))[0].sum()

    ahead, behind = (compute_loss(values + step * direction).item() for step in (0.01, -0.01))
    slope = np.vdot(compute_gradient(compute_loss, values), direction)
    assert slope == pytest.approx((ahead - behind) / 0.02, abs=2e-3)


def test_copy_keeps_qparams():
    x = mge.tensor([1.0])
    x.qparams.scale = 0.5
    assert copy.copy(x).qparams.scale == 0.5


def test_replace_param_counts_sorted_attributes():
    layer, weight = M.Linear(1, 2), mge.Parameter([[1.0], [2.0]])
    assert layer.replace_param({4: weight}, 3) == 2
    assert layer.weight is weight
    with pytest.raises(ValueError, match=r"params\[0\] must have the shape \(2,\)"):
        layer.replace_param({0: weight}, 0)


def test_legacy_tensor_methods():
    x = F.zeros((2, 3)).dimshuffle(1, "x", 0).broadcast(3, 4, 2)
    assert (x.shapeof().tolist(), x.shapeof(1).item()) == ([3, 4, 2], 4)
