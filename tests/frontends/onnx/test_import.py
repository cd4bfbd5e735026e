"""The ONNX importer's reports, errors and graph structure."""

from collections import Counter

import numpy as np
import onnx
import pytest

import mgekit
from harness import has_loop
from mgekit import FormatError, GraphError, InputError, UnsupportedError, from_onnx
from mgekit.frontends.onnx import import_onnx
from onnx_cases import CASES, IMAGE, INT64_MAX, create_model, to_float32


def run_on_numpy(model, **feeds):
    return mgekit.Session(model, backend="numpy").run(feeds)


def count_op_types(model):
    return Counter(op.type for op in model.operators if op.inputs)


def test_import_reports_interface_changes():
    imported = import_onnx(
        create_model(
            "int64[N] x, double k, float[2] idle", "y = ReduceSum<keepdims=0>(x) z = Neg(k)", "y, z"
        )
    )
    assert list(map(str, imported.changes)) == [
        "input 'x': int64 became int32",
        "input 'k': float64 became float32 and rank 0 became the shape (1,)",
        "output 'y': int64 became int32 and rank 0 became the shape (1,)",
        "output 'z': float64 became float32 and rank 0 became the shape (1,)",
    ]
    assert imported.unused_inputs == ("idle",)
    assert imported.narrowed == ("int64",)
    assert not has_loop(imported.model)


def test_shape_arithmetic_is_not_reported_as_narrowed():
    assert import_onnx(CASES["reshape_computed"]()).narrowed == ()


def test_error_lists_all_unsupported_nodes_with_counts():
    body = (
        "a = local.Mystery(x) b = local.Mystery(a) c = ImageDecoder(b) d = ReduceSum(x, axes)"
        "y = Add(c, d) dead = StringSplit(x)"
    )
    with pytest.raises(UnsupportedError) as caught:
        from_onnx(create_model("float[N,3] x, int64[1] axes", body))
    assert str(caught.value) == (
        "cannot import 2 x local.Mystery (domain must be 'ai.onnx', got 'local'); "
        "1 x ImageDecoder (no converter for operator version 20); "
        "1 x ReduceSum (input 'axes' must be constant, got a run-time value)"
    )


@pytest.mark.parametrize(
    ("inputs", "body", "weights", "message"),
    [
        ("int64[N] x", "y = Add(x, k)", {"k": 2**31}, "2147483648 does not fit int32"),
        ("int64[N] x", "m = Mul(k, k) y = Add(x, m)", {"k": 2**20}, "does not fit int32"),
        ("int64[N] x", "y = Max(x, k)", {"k": INT64_MAX}, "does not fit int32"),
        (
            "int64[1] x",
            "c = Concat<axis=0>(x, k) y = Neg(c)",
            {"k": [INT64_MAX]},
            "does not fit int32",
        ),
        ("int64[1] x", "y = Concat<axis=0>(x, k)", {"k": [INT64_MAX]}, "output 'y'.*does not fit"),
        ("double[N] x", "y = Mul(x, k)", {"k": 1e300}, "does not fit float32"),
        ("double[N] x", "y = Add(x, k)", {"k": 1e-300}, "does not fit float32"),
        ("string[N] x", "y = Identity(x)", {}, "input 'x': MegEngine has no dtype string"),
        ("float[1,1,1,1,1,1,1,1] x", "y = Neg(x)", {}, "rank 8"),
        ("float[N,1] x", "y = Squeeze(x)", {}, "without axes, the input shape must be static"),
        ("float[N] x", "y = Relu<novel=1>(x)", {}, "unknown attribute 'novel'"),
        ("float[] x", "y = Neg(x)", {}, "declares no rank"),
    ],
)
def test_unsupported_model_raises_unsupported_error(inputs, body, weights, message):
    with pytest.raises(UnsupportedError, match=message):
        from_onnx(create_model(inputs, body, **weights))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Add(x, nothing)", FormatError, "'nothing' is used before any node produces it"),
        ("a = Neg(y) y = Neg(a)", FormatError, "is used before any node produces it"),
        ("y = Softmax<axis=5>(x)", GraphError, "Softmax node 'y' is invalid: .*axis.* 5"),
        ("y = Add(x)", GraphError, "expected 2 to 2 inputs, got 1"),
        ("y = Concat(x, x)", GraphError, "Concat node 'y' is invalid"),
    ],
)
def test_invalid_node_error_names_the_cause(body, error, message):
    with pytest.raises(error, match=message):
        from_onnx(create_model("float[N] x", body))


def test_constant_integer_division_by_zero_is_rejected():
    proto = create_model("int64[N] x", "k = Div(a, b) y = Add(x, k)", a=1, b=0)
    with pytest.raises(GraphError, match="divisor B must be nonzero"):
        from_onnx(proto)


def test_recursive_function_is_rejected():
    recursive_function = (
        '<domain: "local", opset_import: ["local" : 1]> F (p) => (q) { q = local.F(p) }'
    )
    with pytest.raises(UnsupportedError, match="MGEKIT_MAX_NESTING"):
        from_onnx(create_model("float[N] x", "y = local.F(x)", functions=recursive_function))


def test_corrupt_or_missing_file_is_rejected(tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"\xff" * 20)
    with pytest.raises(FormatError, match="not an ONNX model"):
        from_onnx(tmp_path / "a.onnx")
    with pytest.raises(InputError, match="cannot read"):
        from_onnx(tmp_path / "b.onnx")


def test_corrupted_model_imports_or_raises_mgekit_error():
    random, outcomes = np.random.default_rng(0), Counter()
    for name in ("conv_norm_relu", "scan_unrolled", "local_function", "einsum_0"):
        original = np.frombuffer(CASES[name]().SerializeToString(), np.uint8)
        for _ in range(40):
            data = original.copy()
            data[random.integers(len(data))] ^= 1 << random.integers(8)
            try:
                outcomes[type(from_onnx(data.tobytes()))] += 1
            except mgekit.MgekitError as error:
                outcomes[type(error)] += 1
    assert outcomes[mgekit.Model] and outcomes[FormatError]


@pytest.fixture
def external_data_writer(tmp_path):
    """A writer of models with external data. The model's directory and its parent have the data."""
    (tmp_path / "model").mkdir()
    for directory in (tmp_path, tmp_path / "model"):
        (directory / "w.bin").write_bytes(to_float32(9, 1, 2).tobytes())

    def write_model(location, length=8):
        proto = create_model("float[2] x", "y = Add(x, w)", w=(2,))
        onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.bin", 4, length)
        proto.graph.initializer[0].external_data[0].value = str(location)
        proto.graph.initializer[0].ClearField("raw_data")
        (tmp_path / "model" / "m.onnx").write_bytes(proto.SerializeToString())
        return tmp_path / "model" / "m.onnx"

    return write_model


def test_external_data_is_read_from_model_directory(external_data_writer):
    assert run_on_numpy(from_onnx(external_data_writer("w.bin")), x=to_float32(10, 20))[
        0
    ].tolist() == [11, 22]
    with pytest.raises(FormatError, match="too short"):
        from_onnx(external_data_writer("w.bin", length=2**40))
    with pytest.raises(InputError, match="pass the model's path"):
        from_onnx(onnx.load(external_data_writer("w.bin"), load_external_data=False))


def test_external_data_outside_model_directory_is_rejected(external_data_writer, tmp_path):
    for location in ("../w.bin", tmp_path / "w.bin"):
        with pytest.raises(FormatError, match="outside the model's directory"):
            from_onnx(external_data_writer(location))
    try:
        (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "w.bin")
    except OSError:
        pytest.skip("symlinks are not available")
    with pytest.raises(FormatError, match="outside the model's directory"):
        from_onnx(external_data_writer("link.bin"))


def test_shape_search_finds_valid_example_shapes():
    body = "c = Conv(x, w) f = Flatten(c) y = MatMul(f, m)"
    proto = create_model(IMAGE, body, w=(1, 4, 3, 3), m=(26 * 26, 2))
    assert from_onnx(proto).inputs[0].shape == (1, 4, 28, 28)
    assert from_onnx(proto, shapes={"x": (2, 4, 15, 54)}).outputs[0].shape == (2, 2)
    with pytest.raises(InputError, match="invalid at the input shapes"):
        from_onnx(proto, shapes={"x": (1, 4, 9, 9)})
    with pytest.raises(InputError, match=r"must match .*, got \(1, 3, 28, 28\)"):
        from_onnx(proto, shapes={"x": (1, 3, 28, 28)})


def test_shape_search_finds_distinct_dimensions():
    body = "c = Concat<axis=1>(past, new) y = Add(c, mask)"
    model = from_onnx(create_model("float[N,P] past, float[N,T] new, float[N,S] mask", body))
    past, new, mask = (var.shape[1] for var in model.inputs)
    assert past + new == mask


def test_hard_coded_dimension_is_checked_at_run_time():
    model = from_onnx(
        create_model("float[1,1,4,4] x", "y = Resize(x, , s)", s=to_float32(1, 1, 0.75, 0.75))
    )
    with pytest.raises(InputError):
        run_on_numpy(model, x=np.zeros((1, 1, 8, 8), np.float32))


def test_batch_norm_is_folded_into_convolution():
    assert count_op_types(from_onnx(CASES["conv_norm_relu"]())) == {"Convolution": 1, "Elemwise": 1}
    assert count_op_types(from_onnx(CASES["shared_conv_norm"]()))["Convolution"] == 1


def test_redundant_shape_arithmetic_is_eliminated():
    body = (
        "s = Shape(x) n = Gather(s, zero) u = Unsqueeze(n, axes) t = Concat<axis=0>(u, rest)"
        "y = Reshape(x, t)"
    )
    proto = create_model(
        "float[N,S] p", f"x = MatMul(p, w) {body}", w=(5, 6), zero=0, axes=[0], rest=[2, 3]
    )
    assert count_op_types(from_onnx(proto)) == {"MatrixMul": 1, "Reshape": 1}


def test_tensor_and_weight_names_are_preserved():
    model = from_onnx(
        create_model("float[N,3] x", "hidden = MatMul(x, w) y = Tanh(hidden)", w=(3, 40))
    )
    assert model.var("hidden").owner.type == "MatrixMul"
    assert model.var("w").shape == (3, 40)
