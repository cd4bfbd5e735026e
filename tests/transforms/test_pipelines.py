"""Each transform logs its named passes once, and every peephole rule is in the ordered list."""

import importlib
import logging
import pkgutil

import pytest

import mgekit
from layers import Layers
from mgekit import ops
from mgekit.transforms import passes
from mgekit.transforms.lite.region_conversion import is_convertible_data_movement
from mgekit.transforms.simplify import fold_constant_subgraphs
from onnx_cases import create_model


@pytest.fixture
def model():
    builder = Layers()
    return mgekit.Model(ops.relu(builder.conv(builder.image(), 8)))


def get_logged_passes(caplog, pipeline):
    """The pass names of each record that `pipeline` logged."""
    records = [record for record in caplog.records if record.name == "mgekit.passes"]
    pairs = [record.getMessage().split(" passes: ") for record in records]
    return [names.split(", ") for name, names in pairs if name == pipeline]


@pytest.fixture(autouse=True)
def info_logging(caplog):
    caplog.set_level(logging.INFO, "mgekit.passes")


def test_every_declared_rule_is_listed_once():
    modules = pkgutil.iter_modules(passes.__path__, f"{passes.__name__}.")
    members = [x for module in modules for x in vars(importlib.import_module(module.name)).values()]
    declared = {member for member in members if "root_types" in getattr(member, "__dict__", ())}
    assert declared == set(passes.PEEPHOLE_RULES)
    assert len({rule.__name__ for rule in declared}) == len(passes.PEEPHOLE_RULES)


def test_export_logs_simplifier_once_despite_loop_body(caplog):
    body = (
        "y = Loop(n, , x) <body = g (int64 i, bool c, float[2,6] h) => (bool d, float[2,6] k) "
        "{ d = Identity(c) k = Gemm(h, w, b) }>"
    )
    model = mgekit.from_onnx(create_model("float[2,6] x, int64 n", body, w=(6, 6), b=(6,)))
    caplog.clear()
    mgekit.to_onnx(model)
    (names,) = get_logged_passes(caplog, "simplify")
    assert names == [
        "fold_constants",
        "decompose_unsupported_operators",
        "eliminate_common_subexpressions",
        *(rule.__name__ for rule in passes.PEEPHOLE_RULES),
    ]
    (names,) = get_logged_passes(caplog, "legalize")
    assert "prune_loops" in names


def test_constant_folding_logs_no_pipeline(caplog, model):
    fold_constant_subgraphs(model.outputs)
    assert not caplog.records


@pytest.mark.parametrize("fuse", [False, True])
def test_optimize_logs_only_enabled_passes(caplog, model, fuse):
    mgekit.optimize(model, fuse=fuse, layout="nchw44")
    (names,) = get_logged_passes(caplog, "optimize")
    assert names[0] == "normalize_operators" and "convert_to_packed_layout" in names
    assert ("fuse_activations" in names) == fuse
    assert not get_logged_passes(caplog, "simplify")


def test_quantize_logs_each_stage_once(caplog, model):
    mgekit.quantize(model, [Layers().sample()])
    (preparation,) = get_logged_passes(caplog, "quantization preparation")
    (conversion,) = get_logged_passes(caplog, "quantization")
    assert (preparation[0], conversion[0]) == ("normalize_layers", "convert_to_int8")


def test_regions_exclude_broadcast_and_forwarding_operators():
    x = ops.input("x", "float32", (1, 4))
    included = [x.reshape(2, 2), x.transpose(1, 0), x[:, 1:], ops.concat([x, x], 0)]
    excluded = [ops.broadcast_to(x, (3, 4)), ops.identity(x), ops.relu(x)]
    assert all(is_convertible_data_movement(y.owner) for y in included)
    assert not any(is_convertible_data_movement(y.owner) for y in excluded)
