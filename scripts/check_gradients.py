"""Check mgekit.grad on the whole networks of the corpus.

    python scripts/check_gradients.py CORPUS/networks [--only REGEX]

For each network, a random weighted sum of its outputs is differentiated with respect to its float
inputs and its weights. The two back ends must agree with each other and with finite differences. If
MEGENGINE_PYTHON is set they must also agree with MegEngine, which runs a VirtualGrad file.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops
from mgekit.graph.rewrite import decompose_operator, rewrite

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import megengine_reference
from harness import run, select_used_feeds

#: The networks that are compared with MegEngine. It crashes on the gradient of an LSTM, for one.
MEGENGINE_CASES = "resnet18|vit|recurrent_flow_opt"
#: Float constants with fewer elements may be dimensions or scales, which must stay constant.
MIN_WEIGHT_ELEMENTS = 8
GRADIENT_TOLERANCE = 2e-3  # between two computations of a gradient, relative to its norm
FINITE_DIFFERENCE_TOLERANCE = 3e-2  # against finite differences, relative to a typical derivative
#: A large step crosses non-differentiable points, and rounding error dominates a small one.
STEP_SIZES = (1e-3, 3e-4, 3e-3, 1e-4, 1e-2, 3e-5)
DIRECTION_COUNT = 5  # a wrong gradient fails in most directions, a non-differentiable point in few


def get_operands(model, type, first):
    """The inputs from index `first` on, of all operators of `type`."""
    return {var for op in model.operators if op.type == type for var in op.inputs[first:]}


def convert_weights_to_inputs(model):
    """The model, and the values of its new inputs."""
    # MegEngine defines no gradient for the running statistics of a BatchNorm.
    statistics = get_operands(model, "BatchNorm", 3)
    used = dict.fromkeys(var for op in model.operators for var in op.inputs)
    weights = [
        var
        for var in used
        if var.dtype == "float32" and not var.owner.inputs and var not in statistics
        if var.value is not None and var.value.size >= MIN_WEIGHT_ELEMENTS
    ]
    inputs = {var: ops.input(f"weight{i}", var.dtype, var.shape) for i, var in enumerate(weights)}
    values = {new.name: np.array(old.value) for old, new in inputs.items()}
    return mgekit.replace(model, inputs), values


def find_nonsmooth_inputs(model, weights):
    """The inputs whose gradients finite differences cannot check."""
    boxes = get_operands(model, "ROIAlign", 1)  # as in MegEngine, they get no gradient
    # A fixed grid or matrix samples at integer coordinates, where interpolation has no derivative.
    grids = get_operands(model, "Remap", 1) | get_operands(model, "WarpPerspective", 1)
    grids = {x for x in grids if x.name in weights}
    rounded = {x for op in model.operators if op.output.dtype == "uint8" for x in op.inputs}
    return boxes | grids | rounded


def decompose_correlations(y):
    """`y` with each Correlation decomposed into other operators.

    MegEngine's own gradient for its first input swaps the two directions of the displacement.
    """
    return rewrite(
        [y], visit=lambda op: decompose_operator(op) if op.type == "Correlation" else None
    )[y]


def compute_max_error(xs, actual, expected):
    """The largest relative error of any gradient, and the name of its input."""
    norms = [np.linalg.norm(dx) for dx in expected]
    # Some gradients are 0 up to rounding, such as that of the keys' bias in attention.
    floor = 1e-3 * np.median([norm for norm in norms if norm])
    errors = [
        np.linalg.norm(a - b) / (n + floor) for a, b, n in zip(actual, expected, norms, strict=True)
    ]
    worst = int(np.argmax(errors))  # argmax selects a NaN
    return errors[worst], xs[worst].name


def compute_finite_difference_error(compute_loss, feeds, gradients, rng):
    """The error of a random directional derivative against central differences at the best step."""
    # Each element moves relative to its magnitude: those of a perspective matrix differ widely.
    direction = {
        name: rng.standard_normal(dx.shape) * feeds[name] for name, dx in gradients.items()
    }
    terms = np.concatenate([(dx * direction[name]).ravel() for name, dx in gradients.items()])
    errors = []
    for step in STEP_SIZES:
        loss_plus, loss_minus = (
            compute_loss(
                {name: (feeds[name] + s * d).astype("float32") for name, d in direction.items()}
            )
            for s in (step, -step)
        )
        errors.append(
            abs((loss_plus - loss_minus) / (2 * step) - terms.sum()) / np.linalg.norm(terms)
        )
        if errors[-1] < FINITE_DIFFERENCE_TOLERANCE / 3:
            break
    return min(errors)


def check_network(directory, case, uses_megengine):
    """Yield the description, the error and the tolerance of each comparison."""
    rng = np.random.default_rng(0)
    model, weights = convert_weights_to_inputs(mgekit.load(directory / case["models"][-1]))
    with np.load(directory / case["samples"][0]) as sample:
        feeds = {key[3:]: sample[key] for key in sample if key.startswith("in:")} | weights
    forward = mgekit.Model([y for y in model.outputs if y.dtype == "float32"])
    session = mgekit.Session(forward, backend="onnxruntime", threads=1)
    feeds = select_used_feeds(forward, feeds)
    output_weights = [rng.standard_normal(y.shape).astype("float32") for y in session.run(feeds)]
    loss = sum(
        ops.sum(y * output_weight) for y, output_weight in zip(forward.outputs, output_weights)
    )
    xs = [x for x in forward.inputs if x.dtype == "float32"]

    gradients = mgekit.Model(mgekit.grad(loss, xs))
    reference = run(gradients, feeds, "numpy")
    engine = mgekit.Session(gradients, backend="onnxruntime", threads=1)
    onnxruntime_gradients = engine.run(select_used_feeds(gradients, feeds))
    error, name = compute_max_error(xs, onnxruntime_gradients, reference)
    yield f"back ends ({name})", error, GRADIENT_TOLERANCE
    if engine.fallbacks:
        raise mgekit.UnsupportedError(f"unexpected NumPy fallbacks: {sorted(engine.fallbacks)}")

    def compute_loss(changes):
        results = session.run(feeds | changes)
        return sum(
            np.sum(y * output_weight, dtype="float64")
            for y, output_weight in zip(results, output_weights)
        )

    nonsmooth = find_nonsmooth_inputs(forward, weights)
    smooth = {x.name: dx for x, dx in zip(xs, reference) if x not in nonsmooth}
    for category in ("inputs", "weights"):
        chosen = {
            name: dx for name, dx in smooth.items() if (name in weights) == (category == "weights")
        }
        if chosen:
            errors = [
                compute_finite_difference_error(compute_loss, feeds, chosen, rng)
                for _ in range(DIRECTION_COUNT)
            ]
            yield f"slope for {category}", np.median(errors), FINITE_DIFFERENCE_TOLERANCE

    if uses_megengine:
        loss = decompose_correlations(loss)
        virtual = mgekit.Model({f"d_{x.name}": ops.virtual_grad(loss, x) for x in xs})
        (expected_gradients,) = megengine_reference.run_in_megengine([(virtual, feeds)])
        if isinstance(expected_gradients, str):
            raise mgekit.RunError(f"MegEngine: {expected_gradients}")
        error, name = max(
            compute_max_error(xs, gradients_to_check, expected_gradients)
            for gradients_to_check in (reference, onnxruntime_gradients)
        )
        yield f"MegEngine ({name})", error, GRADIENT_TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="the corpus, or its directory of networks")
    parser.add_argument("--only", default="", metavar="REGEX", help="filter the cases by name")
    parser.add_argument(
        "--megengine-cases",
        default=MEGENGINE_CASES,
        metavar="REGEX",
        help="the cases to compare with MegEngine",
    )
    args = parser.parse_args()
    directory = args.directory
    if (directory / "networks").is_dir():
        directory /= "networks"
    all_cases = json.loads((directory / "cases.json").read_text("utf-8"))
    cases = [case for case in all_cases if re.search(args.only, case["name"])]
    failures = megengine_count = 0
    for case in cases:
        uses_megengine = bool(
            megengine_reference.PYTHON and re.search(args.megengine_cases, case["name"])
        )
        try:
            results = list(check_network(directory, case, uses_megengine))
            passed = all(error <= limit for _, error, limit in results)
            report = ", ".join(f"{description} {error:.0e}" for description, error, _ in results)
        except mgekit.MgekitError as error:
            passed, report = False, str(error)
        print(f"{'ok  ' if passed else 'FAIL'} {case['name']}: {report}", flush=True)
        failures += not passed
        megengine_count += uses_megengine
    print(f"{len(cases)} networks, {megengine_count} of them also in MegEngine; {failures} failed")
    sys.exit(1 if failures or not cases else 0)


if __name__ == "__main__":
    main()
