"""The adapters for MegEngine's graph API: `megbrain_graph`, `comp_graph_tools` and `Network`."""

import io
import json
import os
import pickle

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.megengine import Tensor
from mgekit.megengine import functional as F
from mgekit.megengine.core.ops import builtin
from mgekit.megengine.core.tensor import megbrain_graph as G
from mgekit.megengine.utils import comp_graph_tools as cgtools
from mgekit.megengine.utils import network_node
from mgekit.megengine.utils.network import Network

A, B = np.float32([[5, 7]]), np.float32([[1, 2]])


def create_dump(user_info=None):
    """Return a file that computes y = (a - b) * 2."""
    a, b = (ops.input(name, "float32", (1, 2)) for name in "ab")
    difference = a - b
    model = mgekit.rename(mgekit.Model({"y": difference * 2}), {difference: "difference"})
    mgekit.save(model.with_metadata(user_info=user_info), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def run_dump(content, **inputs):
    results = cgtools.GraphInference(io.BytesIO(content)).run(inp_dict=inputs)
    return {name: array.tolist() for name, array in results.items()}


def run_network(network, **inputs):
    network.dump(file := io.BytesIO())
    return run_dump(file.getvalue(), **inputs)


def test_graph_inference_selects_outputs_and_checks_inputs():
    inference = cgtools.GraphInference(create_dump(), outputs=["difference"])
    assert inference.run(A, B)["difference"].tolist() == [[4, 5]]
    with pytest.raises(AssertionError, match=r"expects the inputs \['a', 'b'\]"):
        inference.run(A)


def test_graph_runs_once_its_inputs_are_set():
    graph = G.Graph()
    source = G.InputNode(dtype="float32", graph=graph)
    (product,) = G.apply_normal_varnode(
        builtin.Elemwise("mul"), source.outputs[0], graph.make_const(3.0)
    )
    sink = G.ValueOutputNode(product)
    function = graph.compile(sink.outputs[0])
    for value in (A, np.float32([1, 2, 3])):
        function.execute()
        with pytest.raises(mgekit.InputError, match="set_value"):
            function.wait()
        source.set_value(Tensor(value))
        assert sink.get_value().tolist() == (value * 3).tolist()


def test_callbacks_supply_and_receive_values():
    graph, received = G.Graph(), []
    var, _ = G.input_callback(lambda: Tensor(A), dtype="float32", graph=graph)
    graph.compile(G.output_callback(received.append, var))()
    assert received[0].tolist() == A.tolist()


def test_loaded_graph_is_traversed_edited_and_dumped():
    outputs = G.load_graph(create_dump()).output_vars_list
    operators = cgtools.get_oprs_seq(outputs)
    assert [op.type for op in operators] == ["Host2DeviceCopy"] * 2 + ["Elemwise"] * 2
    assert json.loads(operators[2].params) == {"mode": "SUB"}
    a, b = cgtools.find_vars_by_name(outputs, ["a", "b"])
    (swapped,) = cgtools.replace_vars(outputs, {a: b, b: a})
    a.name = "first"
    content, info = G.dump_graph({"z": swapped})
    assert (info.inputs, info.outputs, info.tot_bytes) == (["b", "first"], ["z"], len(content))
    assert run_dump(content, first=A, b=B) == {"z": [[-8, -10]]}


def test_inputs_are_converted_or_embedded():
    loaded = G.load_graph(create_dump())
    b = cgtools.find_vars_by_name(loaded.output_vars_list, ["b"])
    outputs, _ = cgtools.embed_inputs(loaded.output_vars_list, [B], b)
    outputs, sources = cgtools.convert_inputs(outputs)
    tokens, sinks = cgtools.convert_outputs(outputs)
    function = loaded.graph.compile(tokens)
    sources["a"].set_value(A)
    function()
    assert sinks["y"].get_value().tolist() == [[8, 10]]


def test_network_variable_is_replaced_by_a_function_of_itself():
    network = Network.load(create_dump())
    difference = network.get_var_by_name("difference")
    network.replace_vars({difference: F.minimum(difference, Tensor([4.5]))})
    assert run_network(network, a=A, b=B) == {"y": [[8, 9]]}


@pytest.mark.parametrize("wraps_original", [False, True])
def test_network_operator_is_replaced(wraps_original):
    network = Network.load(create_dump())
    a, difference = map(network.get_var_by_name, ["a", "difference"])
    replacement = (difference if wraps_original else a) + 1
    network.replace_oprs({difference.owner: replacement.owner})
    assert run_network(network, a=A, **({"b": B} if wraps_original else {})) == {
        "y": [[10, 12] if wraps_original else [12, 16]]
    }


def test_network_parameters_and_constants_are_edited():
    network = Network.load(create_dump())
    network.get_var_by_name("difference").owner.params["mode"] = "ADD"
    network.params_filter.as_unique().set_value(np.float32([10, 100]))
    network.reset_batch_size(3)
    assert network.output_vars[0].shape == (3, 2)
    assert run_network(network, a=A, b=B) == {"y": [[60, 900]]}


def test_in_place_operation_keeps_the_earlier_consumers():
    network = Network.load(create_dump())
    difference = network.get_var_by_name("difference")
    difference += 100
    difference.name = "shifted"
    network.add_output(difference, *F.split(difference, 2, axis=1)[1:])
    assert list(run_network(network, a=A, b=B).values()) == [[[8, 10]], [[104, 105]], [[105]]]


def test_tensor_stays_eager_after_use_with_a_network():
    network, tensor = Network.load(create_dump()), Tensor(B) + 1
    node = network.input_vars[0] * tensor
    for result in (tensor * tensor, Tensor(A) * tensor):
        assert type(result) is Tensor
    assert (tensor * tensor).tolist() == [[4, 9]]
    with pytest.raises(ValueError, match="depends on the inputs"):
        node.numpy()


def test_filters_are_chained():
    network = Network.load(create_dump())
    elemwise = network.opr_filter.type(network_node.Elemwise)
    assert elemwise.as_count() == 2
    assert elemwise.has_input(network.get_var_by_name("A")).as_unique().params == {"mode": "SUB"}
    assert list(network.var_filter.name("diff*").as_dict()) == ["difference"]
    with pytest.raises(AssertionError, match="matches 2"):
        network.get_opr_by_type(network_node.Host2DeviceCopy)


def test_metadata_executes_nothing(tmp_path):
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert Network.load(create_dump(pickle.dumps({"k": 1}))).metadata["user_info"] == {"k": 1}
    assert Network.load(create_dump(b"raw bytes")).metadata["user_info"] == b"raw bytes"
    assert Network.load(create_dump(pickle.dumps(MakeDirectory()))).metadata["user_info"]
    assert not (tmp_path / "made").exists()
