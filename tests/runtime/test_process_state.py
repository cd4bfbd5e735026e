"""A session does not change the state of its process."""

import importlib.util
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.formats import files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")

FORKING = """
import os, signal, sys, time
import numpy as np
import mgekit
from mgekit import ops

x = ops.input("x", "float32", (256, 256))
model = mgekit.Model([ops.relu(x @ np.ones((256, 256), "float32"))])
session = mgekit.Session(model, threads=3, backend=sys.argv[1])

def run(*sizes):
    for size in sizes:
        assert (session(np.ones((size, 256), "float32"))[0] == 256).all()

run(256, 257, 258, 259)
time.sleep(0.2)  # the threads go idle
for sizes in [(), (256, 300)]:
    if os.fork() == 0:
        signal.alarm(30)
        run(*sizes)
        assert not sizes or len(os.listdir("/proc/self/task")) >= 3
        assert not session.fallbacks
        sys.exit()
    assert os.wait()[1] == 0
run(256)
"""


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_forked_child_runs_on_threads_of_its_own_and_exits(backend):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"no {backend}")
    subprocess.run([sys.executable, "-c", FORKING, backend], check=True)


@pytest.mark.parametrize(("width", "thread_count"), [(8, 0), (256, 8)], ids=["small", "large"])
def test_partitions_and_shapes_do_not_multiply_threads(width, thread_count):
    y = ops.input("x", "float32", (1, width))
    for _ in range(12):
        y = ops.callback_injector(lambda array: None, y @ np.eye(width, dtype="float32"))
    before = set(os.listdir("/proc/self/task"))
    session = mgekit.Session(mgekit.Model([y]), threads=2)
    for rows in range(1, 4):
        assert (session(np.ones((rows, width), "float32"))[0] == 1).all()
    assert len(set(os.listdir("/proc/self/task")) - before) == thread_count


def test_weights_under_a_path_that_is_not_utf8_reach_the_back_end(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAP_FROM_BYTES", 1)
    path = tmp_path / os.fsdecode(b"caf\xe9.mge")
    mgekit.save(mgekit.Model([ops.input("x", "float32", (600,)) + np.full(600, 2.0)]), path)
    session = mgekit.Session(mgekit.load(path))
    assert (session(np.zeros(600))[0] == 2).all() and session.engines == {"onnxruntime"}


RELEASE_MEMORY = """
import gc
import numpy as np
import mgekit
from mgekit import ops

def get_resident_megabytes():
    gc.collect()
    return int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0]) // 1024

def create_session(layers):
    y, weight = ops.input("x", "float32", (1, 512, 2, 2)), np.zeros((512, 512, 1, 1), "float32")
    for layer in range(layers):
        y = ops.relu(ops.conv2d(y, weight + layer))
    return mgekit.Session(mgekit.Model([y]))

create_session(8)(np.ones((1, 512, 2, 2)))
large = create_session(100)
before = get_resident_megabytes()
large(np.ones((1, 512, 2, 2)))
model, allocated = large.model, get_resident_megabytes() - before
del large
print(allocated, get_resident_megabytes() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_deleted_session_releases_its_memory():
    allocated, retained = map(
        int, subprocess.check_output([sys.executable, "-c", RELEASE_MEMORY]).split()
    )
    assert retained < allocated / 4
