"""`jit.trace`, and the options of its `dump`."""

import io
import json
import os
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

import megengine_reference
import mgekit
from mgekit.megengine import Parameter, Tensor, autodiff, jit, optimizer
from mgekit.megengine import functional as F
from mgekit.megengine import module as M
from mgekit.megengine.utils.comp_graph_tools import GraphInference
from mgekit.megengine.utils.network import Network

IMAGE = np.random.default_rng(0).random((1, 8, 6, 6), np.float32)


def trace_function(function, *arrays, **options):
    traced = jit.trace(function, capture_as_const=True, **options)
    traced(*map(Tensor, arrays))
    return traced


def dump_to_bytes(traced, **options):
    file = io.BytesIO()
    traced.dump(file, **options)
    return file.getvalue()


def create_network():
    network = M.Sequential(M.Conv2d(8, 8, 3), M.BatchNorm2d(8), M.ReLU(), M.Conv2d(8, 8, 1))
    network.eval()
    return network


@pytest.mark.parametrize("options", [{}, {"symbolic": True}, {"capture_as_const": True}])
def test_training_step_uses_the_current_learning_rate(options):
    weight = Parameter([1.0, 2.0])
    manager, sgd = autodiff.GradManager().attach([weight]), optimizer.SGD([weight], lr=0.5)

    @jit.trace(**options)
    def run_step(x):
        with manager:
            loss = (weight * x).sum()
            manager.backward(loss)
        sgd.step().clear_grad()
        return loss

    assert run_step(Tensor([1.0, 2.0])).item() == 5
    sgd.param_groups[0]["lr"] = 0.25
    assert run_step(Tensor([2.0, 4.0])).item() == 5
    assert weight.tolist() == [0, 0]


def test_dump_does_not_call_the_function_again():
    calls = []
    dump_to_bytes(trace_function(lambda x: calls.append(1) or x + 1, [1.0]))
    assert calls == [1]


def test_one_tensor_passed_twice_is_two_inputs():
    traced, x = jit.trace(lambda a, b: a - b, capture_as_const=True), Tensor([1.0])
    traced(x, x)
    session = mgekit.Session(mgekit.load(dump_to_bytes(traced)))
    assert session.run({"arg_0": np.float32([5]), "arg_1": np.float32([2])})[0].tolist() == [3]


def test_dump_of_a_gradient_keeps_the_order_of_inputs():
    a, b = Tensor([1.0]), Tensor([3.0])
    manager = autodiff.GradManager().attach(a)

    @jit.trace(capture_as_const=True)
    def differentiate(a, b):
        with manager:
            manager.backward(product := a * b)
        return product, a.grad

    differentiate(a, b)
    file = io.BytesIO(dump_to_bytes(differentiate, optimize_for_inference=False))
    assert [x.item() for x in GraphInference(file).run([2.0], [5.0]).values()] == [10, 5]


def test_operators_are_named_after_modules():
    network = M.Sequential(M.Linear(2, 2, name="head"), M.ReLU(), name="net")
    traced = trace_function(lambda x: F.relu(F.relu(network(x))), [[1.0, 2.0]])
    content = dump_to_bytes(traced, optimize_for_inference=False, keep_opr_name=True)
    names = Network.load(io.BytesIO(content)).all_vars_dict.keys()
    assert {"net.head.weight", "net.head.ADD", "net.1.RELU", "RELU[0]", "RELU[1]"} <= names


@pytest.mark.parametrize(
    ("options", "is_applied"),
    [
        ({}, lambda op: op.type == "Convolution"),
        ({"optimize_for_inference": False}, lambda op: op.type == "BatchNorm"),
        ({"enable_fuse_conv_bias_nonlinearity": True}, lambda op: op.type == "ConvBias"),
        ({"enable_nchw44": True}, lambda op: "Conv" in op.type and op.param.format == "NCHW44"),
        ({"enable_ioc16": True}, lambda op: "Conv" in op.type and op.output.dtype == "float16"),
        (
            {"enable_io16xc32": True},
            lambda op: "Conv" in op.type and op.param.compute_mode == "FLOAT32",
        ),
    ],
)
def test_optimization_option_is_applied(options, is_applied):
    network = create_network()
    model = mgekit.load(dump_to_bytes(trace_function(network, IMAGE), **options))
    assert any(map(is_applied, model.operators))
    (actual,) = mgekit.Session(model)(IMAGE)
    assert_allclose(actual, network(Tensor(IMAGE)).numpy(), atol=1e-2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output_name": "y"}, ValueError, "output_name"),
        ({"output_name": "y", "optimize_for_inference": False}, ValueError, "output_name"),
        ({"arg_names": ["a", "b"]}, ValueError, "arg_names must have 1"),
        ({"dump_format": "ONNX"}, ValueError, "dump_format"),
        ({"enable_nchw32": True}, mgekit.UnsupportedError, "enable_nchw32"),
        ({"model_version": 1}, mgekit.UnsupportedError, "model_version"),
        ({"input_data": ["#random"]}, mgekit.InputError, "#rand"),
    ],
)
def test_invalid_option_is_rejected_and_keeps_the_file(tmp_path, options, error, message):
    (path := tmp_path / "net.mge").write_bytes(b"previous")
    with pytest.raises(error, match=message):
        trace_function(F.exp, [1.0]).dump(str(path), **options)
    assert path.read_bytes() == b"previous"


def test_dump_rejects_a_branch_on_an_input():
    traced = trace_function(lambda x: x if x.sum() > 0 else -x, [1.0])
    with pytest.raises(mgekit.GraphError, match="depends on an input"):
        dump_to_bytes(traced)


def test_dump_rejects_batch_norm_in_training_mode():
    with pytest.raises(RuntimeError, match=r"call eval\(\)"):
        dump_to_bytes(trace_function(M.BatchNorm2d(8), IMAGE))


def test_append_and_strip_info_accumulate(tmp_path):
    path, info_path = str(tmp_path / "net.mge"), tmp_path / "info.json"
    for function in (F.exp, F.sin):
        options = {"strip_info_file": str(info_path), "append_json": True}
        trace_function(function, [1.0]).dump(path, append=True, **options)
    assert [model.outputs[0].owner.param.mode for model in mgekit.load_all(path)] == ["EXP", "SIN"]
    assert json.loads(info_path.read_text())["elemwise_modes"] == ["EXP", "SIN"]


def test_input_data_embeds_inputs_and_expected_outputs(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2]]))
    (tmp_path / "cases.txt").write_text(f"\ufeffx:{tmp_path / 'x.npy'}\r\n", "utf-8")
    traced = trace_function(lambda x: x * 2, [[0.0, 0.0]])
    options = {"arg_names": "x", "output_names": "y", "repeat": 2, "input_transform": "data + 1"}
    content = dump_to_bytes(traced, input_data=[f"@{tmp_path / 'cases.txt'}"], **options)
    (case,) = mgekit.load_tests(content)
    assert (case["x"].tolist(), case["y:expect"].tolist()) == ([[2, 3]] * 2, [[4, 6]] * 2)
    content = dump_to_bytes(traced, input_data=["#rand(5, 6, 3, ...)"], no_assert=True)
    ((array,),) = [case.values() for case in mgekit.load_tests(content)]
    assert (array.shape, set(array.ravel() // 1)) == ((3, 2), {5})


def test_input_data_resizes_an_image(tmp_path):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(path := str(tmp_path / "blue.png"), np.full((5, 7, 3), (9, 0, 0), np.uint8))
    traced = trace_function(F.relu, np.zeros((1, 3, 2, 2)))
    (case,) = mgekit.load_tests(dump_to_bytes(traced, input_data=[path], resize_input=True))
    assert case["arg_0"].reshape(3, 4).tolist() == [[9] * 4, [0] * 4, [0] * 4]


@pytest.mark.megengine
def test_megengine_runs_the_dumps(tmp_path):
    network = create_network()
    traced = trace_function(lambda x: F.softmax(network(x), 1), IMAGE)
    variants = [{}, {"dump_format": "FBS"}, {"enable_io16xc32": True}, {"no_change_graph": True}]
    for index, options in enumerate(variants):
        traced.dump(str(tmp_path / f"{index}.mge"), user_info={"tag": 7}, **options)
    edited = Network.load(str(tmp_path / "0.mge"))
    edited.output_vars = [edited.output_vars[0] + 0.0]
    edited.dump(str(tmp_path / "4.mge"), user_info={"tag": 7}, keep_opr_priority=True)
    traced.dump(str(tmp_path / "tests.mge"), input_data=["#rand(0, 1)"], silent=True)
    np.save(tmp_path / "x.npy", IMAGE)
    code = """if True:
        import numpy as np
        from megengine.utils.comp_graph_tools import GraphInference
        from megengine.utils.network import Network
        for i in range(5):
            assert Network.load(f"{i}.mge").metadata["user_info"] == {"tag": 7}
            np.save(f"{i}.npy", *GraphInference(f"{i}.mge").run(np.load("x.npy")).values())
        file = open("tests.mge", "rb")
        assert file.read(12) == b"mgbtest0\\1\\0\\0\\0"
        assert len(Network.load(file).input_vars) == 2
    """
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [megengine_reference.PYTHON, "-c", code]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=120)
    for index in range(5):
        tolerance = 1e-2 if index == 2 else 1e-6
        assert_allclose(np.load(tmp_path / f"{index}.npy"), traced(Tensor(IMAGE)), atol=tolerance)
