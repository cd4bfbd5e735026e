"""Each test runs this file as a program, whose workers connect over the loopback interface."""

import subprocess
import sys

import numpy as np
import pytest

import mgekit.megengine as mge
from mgekit.megengine import distributed as dist
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine import optimizer
from mgekit.megengine.autodiff import GradManager


def train_network():
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mge.random.seed(rank)  # only the broadcast makes the initial weights equal
    network = M.Sequential(
        M.Conv2d(1, 4, 3, bias=False), M.SyncBatchNorm(4), M.ReLU(), M.Conv2d(4, 2, 2)
    )
    dist.bcast_list_(network.tensors())
    callbacks = [dist.make_allreduce_cb("mean"), lambda _, grad: F.clip(grad, -0.2, 0.2)]
    manager = GradManager().attach(network.parameters(), callbacks)
    sgd, rng = optimizer.SGD(network.parameters(), 0.1, 0.9), np.random.default_rng(0)
    for _ in range(3):
        images, targets = (rng.normal(size=shape) for shape in [(8, 1, 4, 4), (8, 2, 1, 1)])
        images, targets = (mge.tensor(x[rank::world_size]) for x in (images, targets))
        with manager:
            manager.backward(F.nn.square_loss(network(images), targets))
        sgd.step().clear_grad()
    return network.state_dict()


def run_collectives():
    rank = dist.get_rank()
    functions = [
        dist.all_reduce_sum,
        dist.reduce_sum,
        dist.broadcast,
        dist.scatter,
        dist.gather,
        dist.reduce_scatter_sum,
        dist.all_to_all,
        lambda x: dist.all_gather(x[None], axis=1)[0],
        lambda x: dist.all_reduce_max(x) - dist.all_reduce_min(x),
        lambda x: dist.remote_recv(0) if rank else dist.remote_send(x, 1),
    ]
    results = []
    for function in functions:
        x = mge.tensor([1.0, 2.0]) + 10 * rank
        with GradManager().attach(x) as manager:
            y = function(x)
            manager.backward(None if y is None else y * (rank + 1))
        results.append(tuple(None if value is None else value.tolist() for value in (y, x.grad)))
    dist.group_barrier()
    return results


def fail_in_second_worker():
    if dist.get_rank():
        raise SystemExit(3)
    dist.get_client().user_get("never set")


def check_workers(transport):
    def launch_workers(function):
        return dist.launcher(function, n_gpus=2, master_ip="127.0.0.1", backend=transport)()

    states = launch_workers(train_network)
    first, second = launch_workers(run_collectives)
    assert list(zip(first, second)) == [
        (([12, 14], [3, 3]), ([12, 14], [3, 3])),
        (([12, 14], [1, 1]), (None, [1, 1])),
        (([1, 2], [3, 3]), ([1, 2], None)),
        (([1], [1, 2]), ([2], None)),
        (([1, 2, 11, 12], [1, 1]), (None, [1, 1])),
        (([12], [1, 2]), ([14], [1, 2])),
        (([1, 11], [1, 2]), ([2, 12], [1, 2])),
        (([1, 2, 11, 12], [3, 3]), ([1, 2, 11, 12], [3, 3])),
        (([10, 10], None), ([10, 10], None)),
        ((None, [2, 2]), ([1, 2], None)),
    ]
    with pytest.raises(RuntimeError, match="rank 1 exited with the code 3"):
        launch_workers(fail_in_second_worker)
    for key, expected in train_network().items():
        np.testing.assert_array_equal(states[0][key], states[1][key])
        np.testing.assert_allclose(states[0][key], expected, rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize(
    "arguments", ["auto cpu gloo", "torch cpu gloo", "torch cuda gloo", "torch cuda nccl"]
)
def test_two_processes_match_one_with_the_joint_batch(arguments):
    torch = pytest.importorskip("torch")
    if "cuda" in arguments and torch.cuda.device_count() < 1 + ("nccl" in arguments):
        pytest.skip("too few CUDA devices")
    subprocess.run([sys.executable, __file__, *arguments.split()], check=True, timeout=300)


def test_single_process_needs_no_connection():
    assert dist.launcher(lambda x: dist.all_reduce_sum(x).item())(mge.tensor(2)) == [2]
    with pytest.raises(ValueError, match="port must be set"):
        dist.launcher(print, n_gpus=1, world_size=2)


if __name__ == "__main__":
    mge.install(backend=sys.argv[1], device=sys.argv[2])
    check_workers(sys.argv[3])
