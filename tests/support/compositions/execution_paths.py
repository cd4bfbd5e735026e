"""Every execution path of mgekit, compared with the NumPy back end.

Three measures prevent false positives. Inputs are regenerated until no value is at a discontinuity,
such as a comparison's threshold. The tolerance grows with the sensitivity to a perturbation
of the inputs. Gradients are skipped where a maximum has ties or finite differences do not converge.
"""

import functools
import io

import numpy as np
import onnx

import mgekit
from compositions.operator_samplers import NotApplicable, assume_true
from mgekit import ops
from mgekit.runtime.backends.onnxruntime.backend import onnxruntime

_TOLERANCES = {"float32": 2e-4, "float16": 4e-3}


def create_numpy_runner(model):
    session = mgekit.Session(model, backend="numpy")
    return lambda feeds: session.run({var.name: feeds[var.name] for var in model.inputs})


def create_default_runner(model, **options):
    session = mgekit.Session(model, threads=1, **options)

    def run(feeds):
        outputs = session.run({var.name: feeds[var.name] for var in model.inputs})
        assert not session.fallbacks, f"unexpected NumPy fallbacks: {sorted(session.fallbacks)}"
        return outputs

    return run


def create_onnx_runner(proto):
    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda feeds: session.run(None, {i.name: feeds[i.name] for i in session.get_inputs()})


def export_onnx(model, opset, shapes=None):
    try:
        return mgekit.to_onnx(model, shapes=shapes, opset=opset)
    except mgekit.UnsupportedError as error:
        if "Incr" not in str(error) or opset >= 16:  # older opsets have no scatter-add
            raise
        return mgekit.to_onnx(model, shapes=shapes, opset=16)


def save_and_load(model):
    file = io.BytesIO()
    mgekit.save(model, file)
    return mgekit.load(file.getvalue())


def create_model(variables):
    return mgekit.Model({f"out{i}": var for i, var in enumerate(variables)})


class CompositionCase:
    """Inputs that avoid every discontinuity, with the expected outputs and their tolerances."""

    def __init__(self, graph, model, dims, rng):
        run, shape = create_numpy_runner(model), graph.get_input_shape(dims)
        for _ in range(6):
            self.feeds = {n: rng.standard_normal(shape).astype(np.float32) for n in graph.names}
            distances = (
                create_numpy_runner(create_model(graph.discontinuities))(self.feeds)
                if graph.discontinuities
                else []
            )
            if all(np.abs(distance).min(initial=1) > 1e-4 for distance in distances):
                break
        else:
            raise NotApplicable
        self.expected_outputs = run(self.feeds)
        assume_true(all(np.abs(answer).max(initial=0) < 1e4 for answer in self.expected_outputs))
        perturbed = {n: x + 1e-6 * rng.choice([-1, 1], shape) for n, x in self.feeds.items()}
        self.tolerances = [
            30 * np.abs(a - b).max(initial=0)
            + _TOLERANCES[a.dtype.name] * (1 + np.abs(a).max(initial=0))
            for a, b in zip(self.expected_outputs, run(perturbed))
        ]
        self.exact = [var in graph.exact for var in model.outputs]

    def check(self, run, rounds_as_written=True):
        """MegEngine fuses float16 operators, so a few of its values cross a discontinuity."""
        location = f"at {self.feeds['x'].shape}"
        rows = zip(run(self.feeds), self.expected_outputs, self.tolerances, self.exact, strict=True)
        for actual, expected, tolerance, is_exact in rows:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
                f"expected {expected.dtype}{expected.shape}, "
                f"got {actual.dtype}{actual.shape} {location}"
            )
            if is_exact and not rounds_as_written:
                share = np.isclose(actual, expected, 4e-3, 4e-3).mean()
                assert share > 0.8, f"{share:.0%} of the float16 values match {location}"
                continue
            error, tolerance = (
                np.abs(actual - expected).max(initial=0),
                0 if is_exact else tolerance,
            )
            assert error <= tolerance, f"the error {error:.3g} exceeds {tolerance:.3g} {location}"


def generate_cases(graph, model, rng):
    """Cases at the example shapes, and then at the other shapes that the graph accepts."""
    cases = []
    for increments in [(0, 0, 0), (1, 0, 0), (0, 1, 2), (2, 3, 1), (4, 7, 13), (1, -1, -2)]:
        dims = {
            name: size + extra
            for (name, size), extra in zip(graph.example_dims.items(), increments)
        }
        try:
            cases.append(CompositionCase(graph, model, dims, rng))
        except (NotApplicable, mgekit.InputError, mgekit.RunError) as error:
            if not any(increments):
                raise error
    return cases


def check_gradients(graph, items, case, rng):
    variables = [item.var for item in items if item.smooth]
    assume_true(variables)
    if graph.ties:
        for values in create_numpy_runner(create_model(graph.ties))(case.feeds):
            assume_true(np.unique(values[values != 0]).size == np.count_nonzero(values))
    model = create_model(variables)
    run, feeds = create_numpy_runner(model), case.feeds
    weights = [rng.standard_normal(var.shape).astype(np.float32) for var in variables]
    loss = sum(ops.sum(var * weight) for var, weight in zip(variables, weights))
    backward = create_model(mgekit.grad(loss, list(model.inputs)))
    gradients = create_numpy_runner(backward)(feeds)
    directions = {var.name: rng.standard_normal(var.shape) for var in model.inputs}
    terms = np.concatenate(
        [(s * direction).ravel() for s, direction in zip(gradients, directions.values())]
    )

    def compute_loss(distance):
        outputs = run(
            {name: feeds[name] + distance * direction for name, direction in directions.items()}
        )
        return sum((y.astype(float) * weight).sum() for y, weight in zip(outputs, weights))

    estimates = [(compute_loss(h) - compute_loss(-h)) / (2 * h) for h in (4e-3, 1e-3, 2.5e-4)]
    curvature = abs(compute_loss(1e-3) + compute_loss(-1e-3) - 2 * compute_loss(0)) / 1e-3
    tolerance = 0.03 * np.linalg.norm(terms) + 3 * (np.ptp(estimates) + curvature) + 0.01
    assert abs(terms.sum() - estimates[1]) <= tolerance, (
        f"the directional derivative is {terms.sum():.5g}, but finite differences are {estimates}"
    )
    for name, other in (
        ("default", create_default_runner(backward)),
        ("saved", create_numpy_runner(save_and_load(backward))),
    ):
        for actual, expected in zip(other(feeds), gradients):
            # Rounding may move a few elements across a non-differentiable point.
            mismatches = ~np.isclose(actual, expected, 0, 1e-3 * (1 + np.abs(expected).max()))
            assert mismatches.mean() < 0.2, (
                f"the {name} gradient differs in {mismatches.sum()} of {mismatches.size}"
            )


def find_failures(graph, items, seed):
    """The failure message of each execution path that fails for the outputs `items`."""
    rng, model = np.random.default_rng(seed), create_model(item.var for item in items)
    cases = generate_cases(graph, model, rng)
    dynamic_shapes = {var.name: graph.template for var in model.inputs}
    opset = 11 + seed % 11

    def check_cases(cases, run):
        for case in cases:
            case.check(run)

    fixed_export = functools.cache(lambda: export_onnx(model, opset))
    dynamic_export = functools.cache(
        lambda: export_onnx(model, opset if seed % 2 else 20, dynamic_shapes)
    )
    examples = {var.name: var.shape for var in model.inputs}
    paths = {
        "default back end": lambda: check_cases(cases, create_default_runner(model)),
        "exact": lambda: check_cases(cases[:1], create_default_runner(model, exact=True)),
        "save and load": lambda: check_cases(cases[:2], create_numpy_runner(save_and_load(model))),
        "to_onnx": lambda: check_cases(cases[:1], create_onnx_runner(fixed_export())),
        "to_onnx, dynamic shapes": lambda: check_cases(cases, create_onnx_runner(dynamic_export())),
        "from_onnx": lambda: check_cases(
            cases[:1], create_default_runner(mgekit.from_onnx(fixed_export()))
        ),
        "from_onnx, dynamic shapes": lambda: check_cases(
            cases,
            create_numpy_runner(save_and_load(mgekit.from_onnx(dynamic_export(), shapes=examples))),
        ),
        "grad": lambda: check_gradients(graph, items, cases[0], rng),
    }
    failures = {}
    for name, check_path in paths.items():
        try:
            check_path()
        except NotApplicable:
            pass
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return failures
