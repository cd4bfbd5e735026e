"""One catalogue of random graphs feeds every kind of operator test.

A case is a function in tests/support/cases/ that draws a small graph from a `CaseContext`:

    @case(gradient=True)
    def build_pooling_case(t):
        return ops.max_pool2d(t.input(t.shape(4, low=3)), t.int(1, 3))

test_cases.py then compares NumPy with ONNX Runtime, a dynamic-shape export, finite differences and,
where it is installed, MegEngine. differential.py compares many more seeds with MegEngine.
"""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import mgekit
from mgekit import ops
from mgekit.dtypes import as_dtype

CASES = {}


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable
    tolerance: float = 1e-4
    gradient: bool = False  # check it against finite differences, for every float32 input
    not_exported: str = ""  # why ONNX cannot express it
    not_refereed: str = ""  # why MegEngine 1.13.0 cannot serve as its reference
    random: bool = False  # only shapes and dtypes can be compared

    def draw(self, seed):
        trial = CaseContext(np.random.default_rng([zlib.crc32(self.name.encode()), seed]))
        return mgekit.Model(self.build(trial)), trial.feeds

    def assert_close(self, actual, expected):
        assert len(actual) == len(expected)
        for i, (a, b) in enumerate(zip(actual, expected)):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), f"output {i}"
            if not self.random:
                # float16 has three significant digits, regardless of the case.
                tolerance = max(self.tolerance, 4e-3) if a.dtype == "float16" else self.tolerance
                relative = tolerance if a.dtype.kind == "f" else 0
                a, b = a.astype("float64"), b.astype("float64")
                np.testing.assert_allclose(a, b, relative, tolerance, err_msg=f"output {i}")


def case(name=None, **options):
    def register_builder(build):
        # The name seeds the case's random choices.
        label = name or build.__name__.removeprefix("build_").removesuffix("_case")
        assert label not in CASES, f"two cases are named {label}"
        CASES[label] = Case(label, build, **options)
        return build

    return register_builder


def load_all_cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.py")):
        importlib.import_module(f"cases.{path.stem}")
    return list(CASES.values())


class CaseContext:
    """A seeded random generator, and the feeds of the inputs that a case has created."""

    def __init__(self, rng):
        self.rng = rng
        self.feeds = {}

    def int(self, low, high):
        """From `low` to `high`, both included."""
        return int(self.rng.integers(low, high + 1))

    def bool(self):
        return self.int(0, 1) == 1

    def choice(self, *options):
        return options[self.int(0, len(options) - 1)]

    def shape(self, rank=None, low=1, high=5):
        return tuple(self.int(low, high) for _ in range(rank or self.int(1, 4)))

    def array(self, shape, dtype="float32", low=None, high=None):
        """By default, floats are in (-2, 2) and integers in [-20, 20]."""
        dtype = as_dtype(dtype)
        if dtype == "bool":
            return self.rng.random(shape) < 0.5
        if dtype.is_float:
            low, high = -2 if low is None else low, 2 if high is None else high
            return self.rng.uniform(low, high, shape).astype(dtype.storage)
        low = max(dtype.bounds[0], -20) if low is None else low
        high = min(dtype.bounds[1], 20) if high is None else high
        return self.rng.integers(low, high + 1, shape).astype(dtype.storage)

    def feed(self, array, dtype=None):
        """Create an input whose feed is `array`."""
        name = f"x{len(self.feeds)}"
        self.feeds[name] = array
        return ops.input(name, array.dtype if dtype is None else dtype, array.shape)

    def input(self, shape, dtype="float32", low=None, high=None):
        return self.feed(self.array(shape, dtype, low, high), dtype)

    def constant(self, shape, dtype="float32", low=None, high=None):
        return ops.constant(self.array(shape, dtype, low, high), dtype)


def run(model, feeds=None, backend="numpy"):
    """Run a model or a list of variables, passing only the feeds that it takes."""
    model = model if isinstance(model, mgekit.Model) else mgekit.Model(model)
    session = mgekit.Session(model, backend=backend, threads=1)
    results = session.run(select_used_feeds(model, feeds or {}))
    return list(results)


def run_export(model, feeds, **options):
    """Export a model, check the result, and run it on ONNX Runtime alone."""
    return run_onnx(mgekit.to_onnx(model, **options), feeds)


def run_onnx(proto, feeds):
    onnx.checker.check_model(proto, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), settings).run(None, feeds)


def select_used_feeds(model, feeds):
    return {var.name: feeds[var.name] for var in model.inputs if var.name in feeds}


def assert_gradient(model, feeds, backend="numpy"):
    """Compare the gradient of a random weighted sum of the outputs with central differences."""
    rng = np.random.default_rng(0)
    ys = [y for y in model.outputs if y.dtype == "float32"]
    xs = [x for x in model.inputs if x.dtype == "float32"]
    if not xs or not ys:
        return
    forward = mgekit.Session(mgekit.Model(ys), backend="numpy")
    weights = [
        rng.uniform(0.5, 1.5, y.shape) for y in forward.run(select_used_feeds(forward.model, feeds))
    ]
    loss = sum(ops.sum(y * w) for y, w in zip(ys, weights) if w.size) + ops.constant(0.0)

    def compute_loss(x, step):
        perturbed_feeds = {**feeds, x.name: (feeds[x.name] + step).astype("float32")}
        values = forward.run(select_used_feeds(forward.model, perturbed_feeds))
        return sum((y * w).sum() for y, w in zip(values, weights))

    for x, dx in zip(xs, run(mgekit.grad(loss, xs), feeds, backend)):
        assert dx.shape == feeds[x.name].shape
        direction = rng.uniform(-1, 1, dx.shape)
        derivative, scale = (dx * direction).sum(), np.linalg.norm(dx * direction)
        # A large step may cross a kink and a small one is dominated by rounding, so try several.
        estimates = []
        for size in (3e-3, 3e-2, 3e-4, 1e-2, 1e-3, 1e-4):
            estimates.append(
                (compute_loss(x, size * direction) - compute_loss(x, -size * direction))
                / (2 * size)
            )
            if abs(estimates[-1] - derivative) <= 1e-2 * scale + 1e-3:
                break
        else:
            raise AssertionError(
                f"the derivative for {x.name} is {derivative}, expected one of {estimates}"
            )


def has_loop(model):
    return any(op.type == "Loop" for op in model.operators)
