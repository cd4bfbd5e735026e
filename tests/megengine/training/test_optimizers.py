import numpy as np
import pytest

import mgekit.megengine as mge
from mgekit.errors import RunError
from mgekit.megengine import amp, optimizer
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.autodiff import GradManager

INITIAL = np.array([1, -2, 3], "float32")
GRADIENTS = [np.array([0.5, step, -1], "float32") for step in range(3)]


def run_steps(instance, parameter, gradients=GRADIENTS):
    for gradient in gradients:
        parameter.grad = mge.tensor(gradient)
        instance.step().clear_grad()
    return parameter.numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adam", {"eps": 0.1}),
        ("AdamW", {"eps": 0.1}),
        ("Adadelta", {"eps": 0.1}),
        ("Adagrad", {"eps": 0, "lr_decay": 0.3}),
    ],
)
def test_resumed_optimizer_matches_pytorch(name, options):
    torch = pytest.importorskip("torch")
    options = {"lr": 0.1, "weight_decay": 0.2, **options}
    expected = torch.tensor(INITIAL, requires_grad=True)
    reference = getattr(torch.optim, name)([expected], **options)
    for gradient in GRADIENTS:
        expected.grad = torch.tensor(gradient)
        reference.step()
    parameter = mge.Parameter(INITIAL)
    first, second = (getattr(optimizer, name)([parameter], **options) for _ in range(2))
    run_steps(first, parameter, GRADIENTS[:1])
    second.load_state_dict(first.state_dict())
    actual = run_steps(second, parameter, GRADIENTS[1:])
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-5)


@pytest.mark.parametrize("lamb_class", [optimizer.LAMB, optimizer.LAMBFp16])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.7058824, -2.1555967, 3.29703]),
        ({"weight_decay": 0.1}, [0.0933627, -2.2744106, 3.5791133]),
    ],
)
def test_lamb_matches_the_formula(lamb_class, options, expected):
    """The expected values are those of the published update rule in float64."""
    parameter = mge.Parameter(INITIAL)
    actual = run_steps(lamb_class([parameter], 0.1, eps=0.01, **options), parameter)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_parameter_without_gradient_keeps_its_step_count():
    used, unused = mge.Parameter(INITIAL), mge.Parameter(INITIAL)
    adam = optimizer.AdamW([used], 0.1)
    adam.add_param_group({"params": unused})
    run_steps(adam, used)
    steps = [state["step"] for state in adam.state_dict()["state"].values()]
    assert [(x.shape, x.dtype, x) for x in steps] == [((), "float32", 3), ((), "float32", 0)]
    assert unused.tolist() == INITIAL.tolist()


def test_mismatched_state_changes_nothing():
    sgd, other = (optimizer.SGD([mge.Parameter(np.ones(n))], n, 0.9) for n in (2, 3))
    with pytest.raises(ValueError, match=r"momentum_buffer of parameter 0 must be \(2,\), got \(3"):
        sgd.load_state_dict(other.state_dict())
    assert sgd.param_groups[0]["lr"] == 2


def test_failed_step_changes_no_weight_or_state():
    layer = M.Linear(2, 3)
    manager, adam = GradManager().attach(layer.weight), optimizer.Adam([layer.weight], 0.1)
    expected = layer.weight.tolist()
    with manager:
        manager.backward(F.nn.cross_entropy(layer(F.ones((1, 2))), mge.tensor([7])))
    with pytest.raises(RunError):
        adam.step().clear_grad()
    assert layer.weight.tolist() == expected
    assert not any(np.any(value) for value in adam.state_dict()["state"][0].values())


def test_scheduler_overwrites_the_learning_rate():
    sgd = optimizer.SGD([mge.Parameter(1.0)], 8.0)
    scheduler = optimizer.MultiStepLR(sgd, [1, 3], 0.5)
    rates = []
    for _ in range(3):
        sgd.param_groups[0]["lr"] = 100
        scheduler.step()
        rates.append(sgd.param_groups[0]["lr"])
    assert rates == [4, 4, 2]
    assert scheduler.state_dict() == {"milestones": [1, 3], "gamma": 0.5, "current_epoch": 3}


def test_clipping_skips_missing_gradients():
    a, b, unused = (mge.Parameter([0.0]) for _ in range(3))
    a.grad, b.grad = mge.tensor([3.0]), mge.tensor([-4.0])
    norm = optimizer.clip_grad_norm([a, b, unused], 1)
    optimizer.clip_grad_value([a, b, unused], -0.7, 0.7)
    assert (norm.shape, norm.item()) == ((), 5)
    assert (a.grad.item(), b.grad.item()) == pytest.approx((0.6, -0.7))


def test_scaler_skips_an_overflow_and_unscales_the_next_step(runtime):
    layer = M.Linear(2, 1, bias=False)
    manager = GradManager().attach(layer.parameters())
    scaler = amp.GradScaler(2.0**16, backoff_factor=2**-8, growth_interval=1)
    gradients = []
    for _ in range(2):
        with manager, amp.autocast():
            y = layer(mge.tensor([[3.0, 4.0]]))
            assert (y.dtype, F.exp(y).dtype) == (np.float16, np.float32)
            scaler.backward(manager, y.mean())
        gradients.append(layer.weight.grad)
    assert gradients[0] is None
    assert (gradients[1].dtype, gradients[1].tolist()) == (np.float32, [[3, 4]])
    assert scaler.scale_factor == 2**9
