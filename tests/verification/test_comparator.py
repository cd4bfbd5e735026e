"""The checks of convert and diff accept correct results, and reject incorrect ones."""

import json
import os
import warnings
from unittest import mock

import numpy as np
import pytest

import fault_injection
import mgekit
from mgekit import ops
from mgekit.api.convert import onnx_target
from networks import DIGITS

X = ops.input("x", "float32", (4, 8))
W = np.random.default_rng(0).standard_normal((8, 8)).astype("f4")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_model(**outputs):
    return mgekit.Model(outputs)


def build_loop_model(step):
    def build_body(loop):
        state = loop.add_input(X, has_assign=True)
        first, *others = step(state)
        loop.assign(state, first)
        for value in (first, *others):
            loop.add_output(value, "last")
        loop.set_condition(loop.counter < 2)

    return mgekit.Model({f"y{i}": y for i, y in enumerate(ops.loop(build_body))})


def test_injected_errors_are_detected_without_false_positives():
    totals = fault_injection.count_outcomes(range(55))["all"]
    assert totals["injected"] >= 45
    assert totals["false positives"] == 0
    assert min(totals["convert detected"], totals["diff detected"]) >= 0.95 * totals["injected"]


DECISIONS = {
    "argmax": lambda s: ops.argmax(s, 1),
    "argsort": lambda s: ops.sort(s, axis=1)[1],
    "comparison": lambda s: s[:, 0] > s[:, 1],
    "difference": lambda s: s[:, 0] - s[:, 1] > 0,
    "lookup": lambda s: ops.where(s[:, 0] > s[:, 1], s[:, 0] + 5, s[:, 1]),
}


@pytest.mark.parametrize("decide", DECISIONS.values(), ids=DECISIONS)
def test_near_ties_do_not_fail_a_correct_conversion(decide):
    random = np.random.default_rng(0)
    w = random.standard_normal((1, 16, 3, 3))
    w = np.concatenate([w, w * (1 + 5e-7 * random.standard_normal(w.shape))]).astype("f4")
    tied = build_model(y=decide(ops.conv2d(ops.input("x", "float32", (1, 16, 32, 32)), w)))
    assert "near-ties" in str(mgekit.convert(tied, "m.onnx"))
    assert "near-ties" in str(mgekit.convert("m.onnx", "m.mge"))


def test_diff_accepts_near_ties_and_rejects_another_decision():
    x = ops.input("x", "float32", (500,))
    a, b = (ops.stack([x, other], 1) for other in (x * 3 / 3, x * 7 / 7))
    report = mgekit.diff(build_model(y=ops.argmax(a, 1)), build_model(y=ops.argmax(b + 0, 1)))
    assert report.ok and "near-ties" in report.uncompared[0]
    assert not mgekit.diff(build_model(y=ops.argmax(X, 1)), build_model(y=ops.argmin(X, 1))).ok


def test_wrong_scores_fail_although_the_decision_matches():
    lead = np.float32([100, 0, 0, 0, 0, 0, 0, 0])
    correct, wrong = (build_model(y=ops.argmax(s + lead, 1)) for s in (X @ W, ops.abs(X @ W)))
    assert "the upstream scores differ" in str(mgekit.diff(correct, wrong))
    assert mgekit.diff(
        build_model(y=ops.argmax(ops.softmax(X @ W, 1), 1)), build_model(y=ops.argmax(X @ W, 1))
    ).ok


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (build_model(y=X + X, n=ops.round(X * 10)), build_model(y=X * 2.08, n=ops.round(X * 10))),
        (
            build_model(y=X + X, h=X.astype("float16")),
            build_model(y=X * 2.01, h=X.astype("float16")),
        ),
        (build_model(y=ops.round(X * 100) + 0), build_model(y=ops.round(X * 100) * 1.02)),
        (build_model(y=(X > 0.5).astype("uint8")), build_model(y=(X < 0.5).astype("uint8"))),
        (build_model(y=X * 1e-9), build_model(y=(X + X) * 1e-9)),
        (build_model(y=ops.relu(X)), build_model(y=ops.abs(X))),
        (build_model(y=X + ops.random_normal((4, 8))), build_model(y=X + 0)),
        (
            build_model(v=ops.sort(-X)[0], i=ops.sort(X)[1]),
            mgekit.Model(dict(zip("vi", ops.sort(-X)))),
        ),
        (
            build_loop_model(lambda s: [s + 1, ops.random_normal((8,))]),
            build_loop_model(lambda s: [s - 1, ops.random_normal((8,))]),
        ),
    ],
    ids=["round", "float16", "after round", "mask", "tiny", "signs", "random", "sort", "loop"],
)
def test_diff_detects_subtle_differences(a, b):
    assert not mgekit.diff(a, b).ok
    assert not mgekit.diff(b, a).ok


def test_first_divergence_ignores_a_reused_name():
    def build_variant(is_fused, gain):
        product = X @ W
        active = ops.maximum(product + 1, 0) if is_fused else ops.relu(product + 1)
        last = active @ (W * gain)
        names = {active if is_fused else product: "first", last: "last"}
        return mgekit.rename(build_model(y=last * 2 if is_fused else last + last), names)

    assert mgekit.diff(build_variant(False, 1), build_variant(True, 1.1)).first == "last"


def test_diff_reports_unmatched_weights():
    report = mgekit.diff(build_model(y=X @ (2 * W)), build_model(y=X @ W + X @ W))
    assert report.ok and "weight" in report.uncompared[0] and report.uncompared[0] in str(report)


def test_diff_compares_appended_graphs_and_loop_bodies():
    mgekit.save([build_model(y=X + 1), build_loop_model(lambda s: [s @ ops.constant(W)])], "a.mge")
    mgekit.save(
        [build_model(y=X + 1), build_loop_model(lambda s: [s @ ops.constant(W.T)])], "b.mge"
    )
    mgekit.save(build_model(y=X + 1), "c.mge")
    report = mgekit.diff("a.mge", "b.mge")
    assert not report.ok and "inside 'y0'" in str(report.weights[0])
    assert mgekit.diff("a.mge", "b.mge", graph=0).ok
    assert "Graphs: 2 vs 1" in str(mgekit.diff("a.mge", "c.mge"))


def test_diff_matches_an_encrypted_graph_with_a_prefixed_checkpoint():
    encryption = {"cipher": "RC4_default", "key": bytes(range(16))}
    mgekit.save(build_model(y=X * ops.parameter(W[:1], "scale") + 3), "m.mge", **encryption)
    np.savez("w.npz", **{"state_dict.scale": W[0], "epoch": 3})
    report = mgekit.diff("m.mge", "w.npz", **encryption)
    assert report.ok and report.uncompared == ("not compared: 1 constant of the graph",)


def test_loop_with_sleep_and_random_operators_converts():
    slow = build_loop_model(lambda s: [ops.sleep(s + ops.random_normal((4, 8)), 600)])
    assert "random values not compared (1 of 1 output)" in str(mgekit.convert(slow, "m.onnx"))


def test_loop_gradient_is_verified():
    (y,) = build_loop_model(lambda s: [ops.sin(s * X)]).outputs
    assert mgekit.convert(build_model(dx=mgekit.grad(ops.sum(y), [X])[0]), "m.onnx").runs


def test_check_rejects_a_known_dump_bug_and_a_truncated_file_without_warning():
    low = ops.constant(np.float32([1]))
    miscompiled = build_model(y=ops.minimum(ops.maximum(X, low), low))
    mgekit.save(miscompiled, "m.mge")
    with warnings.catch_warnings(action="error"):
        for source in (miscompiled, "m.mge"):
            assert "clip" in mgekit.check(source).problems[0]
        assert not mgekit.check((DIGITS / "digits.mge").read_bytes()[:999]).ok


def test_reports_are_frozen_serializable_and_escaped():
    named = build_model(**{"<b>\x1b": X + 1})
    results = (
        mgekit.convert(named, "m.onnx"),
        mgekit.check("m.onnx"),
        mgekit.diff(named, build_model(y=-X)),
    )
    for result, ok in zip(results, (True, True, False)):
        assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["ok"] is result.ok is ok
        assert "\x1b" not in str(result) and "<b>" not in result._repr_html_()
        with pytest.raises(AttributeError):
            result.ok = None


def test_source_is_overwritten_only_by_a_graph_at_the_same_path():
    mgekit.save(build_model(y=X @ W), "m.mge")
    os.link("m.mge", "alias.onnx")
    with pytest.raises(mgekit.InputError, match="a file that is being read"):
        mgekit.convert("m.mge", "alias.onnx")
    with pytest.raises(mgekit.InputError, match="in place would lose its graph"):
        mgekit.convert("m.mge", "m.mge", format="safetensors")
    assert mgekit.convert("m.mge", "./m.mge", format="v1").checked


def test_folded_constants_count_towards_external_data():
    table = ops.parameter(np.arange(3000, dtype="f4"), "table")
    y = ops.input("x", "float32", (2000,))
    for start in range(10):
        y = ops.maximum(-y, table[start : start + 2000])
    with mock.patch.object(onnx_target, "EXTERNAL_DATA_THRESHOLD", 50_000):
        assert len(mgekit.convert(build_model(y=y), "m.onnx").files) == 2


def test_map_device_changes_operator_devices():
    mgekit.save(build_model(y=ops.copy(X, "gpu0")), "m.mge")
    mgekit.convert("m.mge", "cpu.mge", map_device={"gpu0": "cpu0"})
    assert mgekit.load("cpu.mge").outputs[0].owner.config.devices[0].startswith("cpu0")


def test_diff_warns_when_one_model_rejects_signed_inputs(caplog):
    guarded = X + ops.take([0.0], (X < 0).astype("int32"))
    assert mgekit.diff(build_model(y=X + 0), build_model(y=guarded)).ok
    assert "signed inputs were not compared" in caplog.text
