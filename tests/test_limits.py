"""Exceeding a default limit raises an error that names it, within 2 GB and 5 s of CPU time."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mgekit
import traced_files
from dumps import save_to_bytes
from mgekit import Model, limits, ops
from mgekit.extend import Rules
from mgekit.formats.mge.wire.builder import FlatBufferBuilder
from mgekit.graph import registry
from mgekit.graph.nodes import apply

LIMITS = [value for value in vars(limits).values() if isinstance(value, limits.Limit)]
RESOURCE_LIMITED_MAIN = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
from mgekit.cli import main
sys.exit(main())
"""


def build_oversized_vector_file(field, count):
    """A v2 file whose vector `field` declares `count` entries, with space for their offsets."""
    builder = FlatBufferBuilder()
    entries = [builder.add_table("v2.Blob", {})] * 251
    data = builder.finish_buffer(builder.add_table("v2.Model", {field: entries}), b"mgv2")
    data = bytes(data).replace(struct.pack("<I", 251), struct.pack("<I", count)) + bytes(4 * count)
    return struct.pack("<I", len(data) - 4) + data[4:]


def build_aliased_blob_file():
    builder = FlatBufferBuilder()
    blob = builder.add_table("v2.Blob", {"data": bytes(2**14)})
    operator = builder.add_table("v2.Operator", {"blobs": [blob] * 1000})
    root = builder.add_table("v2.Model", {"oprs": [operator] * 1000})
    return builder.finish_buffer(root, b"mgv2")


def build_chain_file():
    y = ops.input("x", "float32", (1,))
    for _ in range(1600):
        y = -y
    return save_to_bytes(Model(y))


def build_outer_product(size):
    x = ops.input("x", "float32", (size, 1))
    return Model({"y": ops.sum(x * x.reshape(1, -1))})


OVER_LIMIT_CASES = {
    "OPERATORS": (lambda: build_oversized_vector_file("oprs", 10**6 + 1), "info"),
    "TABLES": (lambda: build_oversized_vector_file("middle_tensors", 10**7 + 1), "info"),
    "NESTING": (lambda: b"mgbtest0\0\0\0\0" * 1000, "info"),
    "EXPANSION": (build_aliased_blob_file, "info"),
    "PICKLE_STEPS": (lambda: b"\x80\x04" + b"N0" * 500_000 + b"N.", "info"),
    "PICKLE_DEPTH": (lambda: b"\x80\x04)" + b"\x85" * 9000 + b".", "info"),
    "TRACED_STEPS": (
        lambda: traced_files.build_chain_file(2)[:-1] + b"N" * 4_000_000 + b".",
        "run",
    ),
    "TRACED_CALLS": (lambda: traced_files.build_exponential_file(40), "run"),
    "TENSOR_BYTES": (lambda: save_to_bytes(build_outer_product(2**16)), "run --input x.npy"),
    "TRIAL_BYTES": (lambda: save_to_bytes(build_outer_product(2**14)), "run"),
    "DRAWN": (build_chain_file, "draw out.svg"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
@pytest.mark.parametrize("name", OVER_LIMIT_CASES)
def test_limit_error_is_raised_within_resource_limits(name, tmp_path):
    build_file, line = OVER_LIMIT_CASES[name]
    command, *options = line.split()
    (tmp_path / "file").write_bytes(build_file())
    np.save(tmp_path / "x.npy", np.ones((2**16, 1), "float32"))
    result = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_MAIN, command, "file", *options],
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves memory
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert f"set MGEKIT_MAX_{name} to raise it" in result.stderr
    assert command != "run" or "file: " in result.stderr


def test_large_constant_is_not_folded():
    column = ops.constant(np.ones((2**14, 1), "float32"))
    proto = mgekit.to_onnx(Model({"y": column + column.reshape(1, -1)}))
    assert proto.ByteSize() < 2**18


def test_manual_lists_every_limit():
    manual = (Path(__file__).parent.parent / "docs/reference/safety.md").read_text(encoding="utf-8")
    for limit in LIMITS:
        assert f"| `{limit.variable}` | {limit.default:,} |" in manual


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_oversized_tensor_error_names_operator(backend):
    session = mgekit.Session(build_outer_product(2), backend=backend)
    with pytest.raises(mgekit.UnsupportedError, match=r"Elemwise MUL.*MGEKIT_MAX_TENSOR_BYTES"):
        session.run({"x": np.ones((2**16, 1), "float32")})


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_oversized_padding_with_small_output_is_rejected(backend):
    y = ops.avg_pool2d(ops.input("x", "float32", (1, 1, 4, 4)), 2**30, 1, 2**29)
    with pytest.raises(mgekit.UnsupportedError, match=r"Pooling would pad.*MAX_TENSOR_BYTES"):
        mgekit.Session(Model(y), backend=backend).run({"x": np.ones((1, 1, 4, 4), "float32")})


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_oversized_padding_on_one_axis_is_rejected(backend):
    x = np.ones((1, 64, 64, 64), "float32")
    y = ops.avg_pool2d(ops.input("x", "float32", x.shape), (2**24, 1), 1, (2**23, 0))
    with pytest.raises(mgekit.UnsupportedError, match=r"Pooling would pad.*MAX_TENSOR_BYTES"):
        mgekit.Session(Model(y), backend=backend).run({"x": x})


@pytest.mark.parametrize(
    ("type", "param", "pattern"),
    [
        ("GaussianBlur", mgekit.params.GaussianBlur(kernel_height=4097, kernel_width=4097), "4096"),
        ("Correlation", mgekit.params.Correlation(max_displacement=65, stride2=1), "at most 64"),
        ("DctChannelSelect", mgekit.params.DctChannelSelect(dct_block_size=1025), "1025"),
    ],
)
def test_fixed_limit_raises_graph_error(type, param, pattern):
    x = ops.input("x", "uint8" if "Dct" in type else "float32", (1, 1, 1025, 1025))
    with pytest.raises(mgekit.GraphError, match=pattern):
        apply(type, [x, x] if type == "Correlation" else [x], param)


@pytest.mark.parametrize("failure", [MemoryError, RecursionError, AssertionError, IndexError])
@pytest.mark.parametrize("rule", ["lower", "decompose", "gradient"])
def test_rule_exception_names_operator(rule, failure, monkeypatch):
    def raise_failure(*_):
        raise failure("unforeseen")

    rules = type("Odd", (Rules,), {"shapes": lambda self, op, x: x.dims, rule: raise_failure})
    monkeypatch.setitem(registry.REGISTRY, "Odd", rules())
    x = ops.input("x", "float32", (2,))
    y = apply("Odd", [x])
    model = Model({"y": mgekit.grad(y, [x])[0] if rule == "gradient" else y})
    with pytest.raises(mgekit.MgekitError, match="Odd"):
        mgekit.to_onnx(model)
    with pytest.raises(mgekit.MgekitError, match="Odd"):
        mgekit.Session(model).run({"x": np.ones(2, "float32")})


def test_custom_gradient_exception_propagates():
    x = ops.input("x", "float32", (2,))
    with pytest.raises(KeyError, match="mine"):
        mgekit.grad(ops.set_grad(x, lambda _: {}["mine"]), [x])
