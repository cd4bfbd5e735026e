import dataclasses

import numpy as np

import mgekit
from mgekit import ops


def test_graph_is_identical_across_containers_without_names(cli):
    cli("convert digits.mge v0.mge --format v0 --keep-var-name 0")
    assert "the graphs are identical" in cli("diff digits.mge v0.mge").out


def test_changed_weight_and_first_divergence_are_reported(cli):
    model = mgekit.load("digits.mge")
    weight = model.var("net.conv2.weight").value.copy()
    weight[0, :, 1, 1] += 1
    mgekit.save(mgekit.replace(model, {"net.conv2.weight": weight}), "new.mge")
    out = cli("diff digits.mge new.mge", status=1).out
    assert "Structure: the same" in out
    assert "16 of 4,608 values, by up to 1" in out
    assert "first in 'net.conv2.Convolution'" in out


def test_changed_param_is_reported(cli):
    model = mgekit.load("digits.mge")
    pool = model.var("net.Pooling[0]").owner
    changed = pool.copy(params=[dataclasses.replace(pool.param, mode="AVERAGE"), *pool.params[1:]])
    mgekit.save(mgekit.replace(model, {pool: changed}), "new.mge")
    out = cli("diff digits.mge new.mge -i images.npy", status=1).out
    assert "Pooling MAX vs Pooling AVERAGE" in out
    assert "first in 'net.Pooling[0]'" in out


def test_different_structure_with_matching_outputs_passes(cli):
    x, z = ops.input("x", "float32", (3,)), ops.input("z", "float32", (3,))
    mgekit.save(mgekit.Model({"y": x * 2, "n": -x}), "a.mge")
    mgekit.save(mgekit.Model({"n": -z, "y": z + z}), "b.mge")
    out = cli("diff a.mge b.mge").out
    assert "Structure: differs" in out
    assert "the outputs agree" in out


def test_swapped_output_names_differ(cli):
    x = ops.input("x", "float32", (3,))
    mgekit.save(mgekit.Model({"p": x * 2, "q": -x}), "a.mge")
    mgekit.save(mgekit.Model({"q": x * 2, "p": -x}), "b.mge")
    assert "output 'p'" in cli("diff a.mge b.mge", status=1).out


def test_model_matches_its_onnx_export(cli):
    cli("convert digits.mge d.onnx --shape N,1,8,8")
    assert "the outputs agree" in cli("diff digits.mge d.onnx -i images.npy").out


def test_loops_with_different_bodies_differ(cli):
    x = ops.input("x", "float32", (2,))
    for trip_count in (1, 2):

        def build_body(loop, trip_count=trip_count):
            loop.add_output(loop.add_input(x), "sum")
            loop.set_condition(loop.counter < trip_count)

        mgekit.save(mgekit.Model({"y": ops.loop(build_body)[0]}), f"{trip_count}.mge")
    assert "first in 'y'" in cli("diff 1.mge 2.mge", status=1).out


def test_weight_files_are_compared_by_key(cli):
    cli("convert digits.mge w.safetensors")
    cli("diff digits.mge w.safetensors")
    weights = mgekit.load_weights("w.safetensors")
    weights["net.conv1.bias"] *= np.float32(1.0001)
    np.savez("close.npz", **weights)
    assert "net.conv1.bias" in cli("diff w.safetensors close.npz", status=1).out
    cli("diff w.safetensors close.npz --tolerance 0.001")
    np.savez("more.npz", **weights, extra=np.ones(2))
    assert "extra [2]: only in more.npz" in cli("diff close.npz more.npz", status=1).out
