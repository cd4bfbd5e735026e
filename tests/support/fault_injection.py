"""Injects one error into each of many random graphs, and counts how many the checks detect.

    python tests/support/fault_injection.py FIRST COUNT

An error counts if it changes an output by 1% of its largest value, on inputs other than those that
the checks choose. `convert` sees it as a bug of the exporter, and `diff` as another model.
Each graph is also converted and compared unmodified, where any failure is a false positive.
"""

import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import mgekit
from compositions.graphs import RandomGraph
from mgekit import ops
from mgekit.api.convert import onnx_target

_OTHER_MODES = {
    "ADD": "SUB",
    "SUB": "ADD",
    "MAX": "MIN",
    "MIN": "MAX",
    "SUM": "MEAN",
    "MEAN": "MAX",
    "RELU": "ABS",
    "TANH": "SIGMOID",
    "SIGMOID": "TANH",
    "FLOOR": "ROUND",
    "ROUND": "FLOOR",
    "AVERAGE": "MAX",
    "SILU": "GELU",
    "H_SWISH": "SILU",
    "GELU": "RELU",
}


def change_mode(y):
    op = y.owner
    if mode := _OTHER_MODES.get(getattr(op.params[0], "mode", "") if op.params else ""):
        return op.copy(params=[replace(op.param, mode=mode), *op.params[1:]]).output
    return None


def swap_operands(y):
    op = y.owner
    return op.copy(op.inputs[::-1]).output if op.type == "Elemwise" and op.inputs[1:] else None


def skip_operator(y):
    return y.owner.inputs[0] + 0


def corrupt_weight(y):
    for index, x in enumerate(y.owner.inputs):
        if x.is_known and x.dtype == "float32" and x.value.size > 1:
            changed = x.value.copy()
            changed.flat[changed.size // 2] += 1
            inputs = list(y.owner.inputs)
            inputs[index] = ops.constant(changed)
            return y.owner.copy(inputs).outputs[y.index]
    return None


def corrupt_element(y):
    change = np.zeros(y.shape, "float32")
    change.flat[-1] = 1
    return y + change


#: Each returns an incorrect version of a tensor, or None where it does not apply.
ERRORS = {
    "another mode": change_mode,
    "swapped operands": swap_operands,
    "a skipped operator": skip_operator,
    "one wrong weight": corrupt_weight,
    "one wrong element": corrupt_element,
    "2% too large": lambda y: y * 1.02,
    "an offset of 0.05": lambda y: y + 0.05,
    "a reversed axis": lambda y: y[..., ::-1],
    "negative values lost": lambda y: ops.maximum(y, 0),
    "clipped at 6": lambda y: ops.minimum(y, 6),
    "cut to 4 bits": lambda y: ops.floor(y * 8) / 8,
}
#: Output heads. Each has hidden an error, or has caused a false positive.
HEADS = {
    "identity": lambda ys: ys,
    "argmax": lambda ys: [ops.argmax(y, int(np.argmax(y.shape))) for y in ys],
    "uint8 mask": lambda ys: [(y > 0.25).astype("uint8") for y in ys],
    "beside a ROUND": lambda ys: [*ys, ops.round(ys[0] * 10)],
    "tiny": lambda ys: [y * 1e-9 for y in ys],
}


def inject_error(model, error):
    victim = next(v for op in model.operators for v in op.outputs if v.name == "victim")
    return mgekit.replace(model, {victim: error(victim)})


def is_observable(model, corrupted, random):
    sessions = [mgekit.Session(variant, backend="numpy") for variant in (model, corrupted)]
    for std in (1, 1, 2):
        feeds = {x.name: random.normal(0, std, x.shape).astype("f4") for x in model.inputs}
        for a, b in zip(*(session.run(feeds) for session in sessions)):
            a, b = a.astype(float), b.astype(float)
            if np.abs(a - b).max() > 0.01 * np.abs(a).max():
                return True
    return False


def create_case(seed):
    """Return the error's name, the head's name, and a correct model with a tensor "victim"."""
    random = np.random.default_rng(seed)
    error_name, head = list(ERRORS)[seed % len(ERRORS)], list(HEADS)[seed % len(HEADS)]
    outputs = [item.var for item in RandomGraph(seed).outputs if item.var.dtype == "float32"]
    candidates = [op.outputs[-1] for op in mgekit.Model(outputs).operators if op.inputs]
    candidates = [y for y in candidates if y.dtype == "float32" and y.is_static and not y.is_known]
    model = mgekit.Model({f"y{i}": y for i, y in enumerate(HEADS[head](outputs))})
    for victim in (candidates[i] for i in random.permutation(len(candidates))):
        try:
            corrupted = ERRORS[error_name](victim)
            if corrupted is None or (corrupted.shape, corrupted.dtype) != (
                victim.shape,
                victim.dtype,
            ):
                continue
            named = mgekit.rename(model, {victim: "victim"})
            changed = inject_error(named, ERRORS[error_name])
            if len(changed.inputs) == len(named.inputs) and is_observable(named, changed, random):
                return error_name, head, named
        except mgekit.MgekitError:  # the error does not apply to this operator
            continue
    return error_name, head, None


def get_conversion_error(model, target):
    try:
        mgekit.convert(model, target)
    except mgekit.RunError as error:
        return str(error)


def run_checks(model, error):
    """Return which checks detect and localize the error, and any false positive's message."""
    export = onnx_target.export_onnx
    with tempfile.TemporaryDirectory() as directory:
        target = Path(directory, "m.onnx")
        false_positive = get_conversion_error(model, target)
        false_positive = false_positive or (
            None if (report := mgekit.diff(model, target)).ok else str(report)
        )
        with mock.patch.object(
            onnx_target,
            "export_onnx",
            lambda source, *rest: export(inject_error(source, error), *rest),
        ):
            message = get_conversion_error(model, target) or ""
    difference = mgekit.diff(model, inject_error(model, error))
    labels = [name for name, y in zip(model.output_names, model.outputs) if y.name == "victim"]
    labels.append("victim")
    return {
        "injected": True,
        "convert detected": bool(message),
        "convert localized": any(f"first in '{label}'" in message for label in labels),
        "diff detected": not difference.ok,
        "diff localized": difference.first in labels,
        "false positives": bool(false_positive),
    }, false_positive


def count_outcomes(seeds):
    """Count the outcomes for each error, and for "all"."""
    totals = defaultdict(Counter)
    for seed in seeds:
        error_name, head, model = create_case(seed)
        if model is not None:
            result, false_positive = run_checks(model, ERRORS[error_name])
            for key in (error_name, "all"):
                totals[key].update({name: int(value) for name, value in result.items()})
            if false_positive or not result["convert detected"] or not result["diff detected"]:
                print(f"seed {seed}, {error_name}, {head}: {false_positive or result}", flush=True)
    return totals


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for error_name, row in sorted(
        count_outcomes(range(first, first + count)).items(), key=lambda x: x[0] == "all"
    ):
        print(f"{error_name:22}", ", ".join(f"{count} {name}" for name, count in row.items()))
