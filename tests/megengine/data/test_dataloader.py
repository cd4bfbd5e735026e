"""`DataLoader`, its samplers and the lifetime of its workers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from mgekit.megengine import Tensor, data
from mgekit.megengine.data.dataloader import get_worker_info
from mgekit.megengine.data.workers import CAN_FORK

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
requires_fork = pytest.mark.skipif(not CAN_FORK, reason="workers require fork")
parametrize_workers = pytest.mark.parametrize("worker_count", [0, 2])


class FunctionDataset(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return 6


class FunctionStream(data.StreamDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        yield from self.function()


@parametrize_workers
def test_batches_keep_the_order_of_the_sampler(worker_count):
    dataset = FunctionDataset(lambda index: (index * 10, str(index)))
    sampler = data.SequentialSampler(dataset, 2, indices=[5, 0, 3])
    loader = data.DataLoader(dataset, sampler, num_workers=worker_count, preload=True)
    batches = list(loader)
    assert len(loader) == 2 and isinstance(batches[0][0], Tensor)
    assert [(x.tolist(), names) for x, names in batches] == [([50, 0], ["5", "0"]), ([30], ["3"])]
    assert not multiprocessing.active_children()


def test_ranks_receive_equal_shares_of_one_permutation():
    samplers = [data.RandomSampler(range(5), 3, world_size=2, rank=rank) for rank in (0, 1)]
    assert [list(sampler) for sampler in samplers] == [[[2, 1, 4]], [[0, 3, 2]]]
    assert data.Infinite(samplers[1]).rank == 1


@parametrize_workers
@pytest.mark.parametrize("timeout", [0, 60])
def test_finite_stream_of_large_samples_ends(worker_count, timeout):
    def generate_samples():
        yield from (np.full(2**18, index) for index in range(11))
        raise StopIteration

    stream = FunctionStream(generate_samples)
    loader = data.DataLoader(stream, data.StreamSampler(2), None, None, worker_count, timeout)
    assert [index for batch in loader for index in batch[:, 0]] == list(range(10))


@requires_fork
def test_parallel_stream_yields_every_shard_to_its_end():
    stream = FunctionStream(lambda: [[0], [1, 2, 3, 4, 5]][get_worker_info().idx])
    loader = data.DataLoader(stream, data.StreamSampler(2), num_workers=2, parallel_stream=True)
    assert [batch.tolist() for batch in loader] == [[0], [1, 2], [3, 4], [5]]


@requires_fork
def test_worker_error_is_raised_at_its_batch():
    batches = iter(data.DataLoader(FunctionDataset(lambda i: 6 // (i - 1)), num_workers=2))
    assert next(batches) == -6
    with pytest.raises(RuntimeError, match="Caught ZeroDivisionError in DataLoader worker"):
        next(batches)
    assert next(batches) == 6
    del batches
    assert not multiprocessing.active_children()


@requires_fork
@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [(lambda _: os._exit(3), 0, "exit code 3"), (lambda _: signal.pause(), 0.1, "timeout=0.1")],
)
def test_dead_or_blocked_worker_stops_the_pool(function, timeout, message):
    batches = iter(data.DataLoader(FunctionDataset(function), num_workers=2, timeout=timeout))
    for _ in range(2):  # a retry must not look like the end of the epoch
        with pytest.raises(RuntimeError, match=message):
            next(batches)
    assert not multiprocessing.active_children()


def test_blocked_stream_times_out():
    release = threading.Event()
    with pytest.raises(RuntimeError, match=r"timeout=0\.1"):
        next(iter(data.DataLoader(FunctionStream(lambda: [release.wait()]), timeout=0.1)))
    release.set()


UNGUARDED_SCRIPT = """
import os, signal, sys
import numpy as np
import megengine
from megengine import data, functional as F

def compute(index):
    image = megengine.tensor(np.full((400, 400), index, "float32"))
    return F.matmul(image, image).numpy()[0, 0]

class Products(data.dataset.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return compute(index) if index < 2 else signal.pause()

compute(1)  # starts the back end's threads
batches = iter(data.DataLoader(Products(), num_workers=2))
print(next(batches), next(batches), flush=True)
if sys.argv[1] == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@requires_fork
@pytest.mark.parametrize(
    ("backend", "ending"), [("auto", "exit"), ("auto", "kill"), ("torch", "exit")]
)
def test_workers_of_unguarded_script_compute_and_end_with_it(backend, ending, tmp_path):
    if backend == "torch":
        pytest.importorskip("torch")
    (script := tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    command = [sys.executable, "-m", "mgekit.megengine", "--backend", backend, script, ending]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    # The workers inherit the pipes, so this returns only after all of them have exited.
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert (process.stdout, process.stderr) == ("[0.] [400.]\n", "")
    assert process.returncode == (-signal.SIGKILL if ending == "kill" else 0)


@pytest.mark.parametrize(
    ("create_object", "message"),
    [
        (lambda: data.DataLoader([1], num_workers=-1), "num_workers must be at least 0, got -1"),
        (lambda: data.DataLoader([1], data.StreamSampler()), "got StreamSampler for list"),
        (lambda: data.RandomSampler([1], 0), "batch_size must be a positive integer, got 0"),
        (lambda: data.RandomSampler([1], 2, True), "at most the 1 samples"),
        (lambda: data.ArrayDataset([1], [1, 2]), r"equal lengths, got \[1, 2\]"),
    ],
)
def test_invalid_argument_is_named(create_object, message):
    with pytest.raises(ValueError, match=message):
        create_object()
