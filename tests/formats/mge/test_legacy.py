"""Files with the layouts that the tagged sources of old MegEngine releases define."""

import numpy as np
import pytest

import mgekit
from dumps import (
    build_constant_record,
    build_input_record,
    build_param_table,
    build_raw_dump,
    save_to_bytes,
    snapshot_model,
)
from mgekit import params
from mgekit.formats.mge.wire.flat import Budget
from mgekit.formats.mge.wire.reader import read_dump
from mgekit.graph.model import Metadata

V0_6, V1_1, V1_2, V1_4, V1_6_RC1, SHARED = 800600, 800800, 800900, 801100, 801300, 1799900


def read_param_for_version(version, param, metadata=None, container="v0"):
    data = build_raw_dump(container, [((77,), {"params": [param]})], [0], version, metadata)
    return read_dump(memoryview(data), 0, container, Budget(len(data))).records[0].params[0]


def test_legacy_conv_bias_compute_mode_is_read_from_slot_11():
    assert (
        read_param_for_version(V1_2, build_param_table("ConvBias", {11: 1})).compute_mode
        == "FLOAT32"
    )
    assert (
        read_param_for_version(SHARED, build_param_table("ConvBias", {11: 1})).compute_mode
        == "FLOAT32"
    )
    assert (
        read_param_for_version(SHARED, build_param_table("ConvBias", {10: 1})).compute_mode
        == "FLOAT32"
    )
    assert (
        read_param_for_version(V1_4, build_param_table("ConvBias", {10: 1})).compute_mode
        == "FLOAT32"
    )
    for version in (V1_2, SHARED):
        with pytest.raises(mgekit.UnsupportedError, match="Winograd"):
            read_param_for_version(version, build_param_table("ConvBias", {10: 2}))


def test_legacy_images2neibs_has_no_dilation():
    param = build_param_table("Images2Neibs", {4: 2, 5: 5})
    assert read_param_for_version(V1_2, param) == params.Images2Neibs(window_h=2, window_w=5)
    assert read_param_for_version(SHARED, param) == params.Images2Neibs(window_h=2, window_w=5)
    assert read_param_for_version(SHARED, param, Metadata()) == params.Images2Neibs(
        dilate_h=2, dilate_w=5
    )
    assert (
        read_param_for_version(V1_4, build_param_table("Images2Neibs", {4: 2, 6: 5})).window_h == 5
    )
    with pytest.raises(mgekit.UnsupportedError, match=r"1\.4\.0-rc1 and 1\.4\.0"):
        read_param_for_version(V1_4, param)


@pytest.mark.parametrize(
    ("version", "value", "name"),
    [
        (800300, 9, "CHWN4"),
        (V1_1, 12, "CHWN4"),
        (V1_2, 12, "NCHW4_NCHW32"),
        (V1_4, 15, "CHWN4"),
        (V1_6_RC1, 16, "CHWN4"),
        (SHARED, 7, "NCHW44"),
        (101300, 16, "NCHW64"),
    ],
)
def test_convolution_format_codes_depend_on_release(version, value, name):
    assert (
        read_param_for_version(version, build_param_table("Convolution", {8: value})).format == name
    )


def test_unsupported_legacy_param_is_named_in_error():
    with pytest.raises(mgekit.UnsupportedError, match="NCHW_WINOGRAD"):
        read_param_for_version(V1_1, build_param_table("Convolution", {8: 9}))
    with pytest.raises(mgekit.UnsupportedError, match="CHWN4 or NCHW64"):
        read_param_for_version(SHARED, build_param_table("Convolution", {8: 16}), Metadata())
    with pytest.raises(mgekit.UnsupportedError, match=r"1\.12\.3.*MultiHeadAttn"):
        read_param_for_version(101203, build_param_table("MultiHeadAttn", {0: 2}), container="v1")


def test_legacy_strategy_converts_to_bit_flags():
    assert read_param_for_version(V1_2, build_param_table("ExecutionPolicy", {0: 3})).strategy == 6
    assert read_param_for_version(V1_4, build_param_table("ExecutionPolicy", {0: 3})).strategy == 3


@pytest.mark.parametrize(
    ("version", "mode", "stored", "current"),
    [
        (V0_6, "INFERENCE", 5, 4),
        (V0_6, "TRAINING", 5, 6),
        (V1_2, "INFERENCE", 3, 4),
        (V1_2, "TRAINING", 5, 6),
        (SHARED, "INFERENCE", 3, 4),
        (SHARED, "INFERENCE", 5, 4),
        (100700, "INFERENCE", 4, 4),
    ],
)
def test_legacy_batch_norm_gains_reserve_output(version, mode, stored, current):
    weights = [build_constant_record(np.full((1, 2, 1, 1), i + 1, "float32")) for i in range(4)]
    norm = "BatchNorm", {"inputs": range(5), "params": [params.BN("DIM_1C11", mode)]}
    negate = "Elemwise", {"inputs": [4 + stored], "params": [params.Elemwise("NEGATE")]}
    operators = [build_input_record(shape=(3, 2, 1, 1)), *weights, norm, negate]
    model = mgekit.load(build_raw_dump("v0", operators, [5 + stored], version))
    (y,) = model.outputs[0].owner.inputs
    assert (y.owner.type, y.index, len(y.owner.outputs)) == ("BatchNorm", current - 1, current)
    assert snapshot_model(mgekit.load(save_to_bytes(model, "v0"))) == snapshot_model(model)


@pytest.mark.parametrize(
    ("container", "param"), [("v0", params.Empty()), ("v1", params.CheckNonFinite())]
)
def test_legacy_check_non_finite_has_only_flag_output(container, param):
    check = "CheckNonFinite", {"inputs": [0], "params": [param]}
    negate = "Elemwise", {"inputs": [1], "params": [params.Elemwise("NEGATE")]}
    model = mgekit.load(build_raw_dump(container, [build_input_record(), check, negate], [2]))
    (flag,) = model.outputs[0].owner.inputs
    assert (flag.index, flag.owner.params) == (1, (params.CheckNonFinite(),))
