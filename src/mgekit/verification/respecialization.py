"""Verifies a respecialized model. The original only ever runs at its own input shapes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mgekit.data import input_generation
from mgekit.dtypes import Array
from mgekit.errors import MgekitError, RunError
from mgekit.graph.formatting import describe_var, pluralize
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.transforms.respecialize import ResizeResult
from mgekit.verification.comparator import Comparator, create_model_candidate
from mgekit.verification.reference_runner import InputArrays, run_reference


def verify_respecialization(
    original: Model, shapes: Shapes, result: ResizeResult, check: bool = True
) -> list[str]:
    """Return report lines on what was inferred and, with `check`, verified. A mismatch raises."""
    lines = [f"Warning: {line}" for line in result.warnings]
    if not result.edited_operator_count:
        return lines
    lines.insert(
        0,
        "Inferred the hard-coded dimensions of "
        f"{pluralize(result.edited_operator_count, 'operator')}.",
    )
    return [*lines, *_run_checks(original, shapes, result.model)] if check else lines


def _run_checks(original: Model, shapes: Shapes, model: Model) -> Iterator[str]:
    try:
        feeds = input_generation.generate_inputs(original)
        outputs = _run_as_one_graph(original, model, feeds) or run_reference(original, feeds)
    except MgekitError as error:
        yield f"Warning: the new shapes are not verified, since the source fails: {error}"
        return
    comparator = Comparator(original, create_model_candidate(original, model))
    expected, actual = outputs[: len(original.outputs)], outputs[len(original.outputs) :]
    result = comparator.compare_outputs(feeds, expected, actual or run_reference(model, feeds))
    if result.first_divergence:
        var, stats = result.first_divergence
        name = describe_var(original, var)
        raise RunError(f"after resizing, {name} differs at the original shape: {stats}")
    yield "Verified: at the original shape, the outputs match the original model's."
    # Inputs whose first dimension changes in the same way form one batch.
    batches: dict[tuple[int, int | str], list[str]] = {}
    for name in feeds.keys() & shapes.keys():
        if shapes[name][0] != len(feeds[name]):
            batches.setdefault((len(feeds[name]), shapes[name][0]), []).append(name)
    for names in batches.values():
        yield _check_batch_independence(comparator, model, feeds, sorted(names), expected)


def _run_as_one_graph(original: Model, model: Model, feeds: InputArrays) -> Sequence[Array]:
    """Return the outputs of both, running the operators that they share once.

    The result is empty if they have different input variables, or if either fails.
    """
    try:
        return run_reference(Model([*original.outputs, *model.outputs]), feeds)
    except MgekitError:
        return ()


def _check_batch_independence(
    comparator: Comparator,
    model: Model,
    feeds: InputArrays,
    names: Sequence[str],
    first_outputs: Sequence[Array],
) -> str:
    """Run two concatenated batches on `model`, and compare with the original's output for each."""
    original = comparator.model
    unverified = f"Not verified: that the samples of {', '.join(map(repr, names))} are independent"
    rng = np.random.default_rng(1)
    second_batch = {name: input_generation.shuffle_elements(feeds[name], rng) for name in names}
    rolled_batch = {name: np.roll(feeds[name], 1, 0) for name in names}
    joint_batch = {name: np.concatenate([feeds[name], second_batch[name]]) for name in names}
    try:
        rolled_outputs = first_outputs
        if len(feeds[names[0]]) > 1:  # rolling a single sample does not change it
            rolled_outputs = run_reference(original, {**feeds, **rolled_batch})
        second_outputs = run_reference(original, {**feeds, **second_batch})
        joint_outputs = run_reference(model, {**feeds, **joint_batch})
    except MgekitError as error:
        return f"{unverified}, since a doubled batch fails: {error}"
    if not all(
        comparator.is_close(np.sort(a, None), np.sort(b, None))
        for a, b in zip(first_outputs, rolled_outputs)
    ):
        return f"{unverified}, since the original model depends on their order too."
    skipped = []
    for var, precision, a, b, joint in zip(
        original.outputs, comparator.output_precisions, first_outputs, second_outputs, joint_outputs
    ):
        if precision.is_random or a.shape != b.shape or joint.size != 2 * a.size:
            skipped.append(describe_var(original, var))
        elif not any(comparator.is_close(joint.ravel(), x) for x in _iter_interleavings(a, b)):
            raise RunError(
                f"in a larger batch, {describe_var(original, var)} differs from the "
                "original model's "
                "output for each sample; if the model is meant to mix samples, pass check=False"
            )
    if skipped:
        return f"{unverified} in {', '.join(skipped)}, which cannot be compared per sample."
    return "Verified: in a larger batch, each sample's outputs match the original model's."


def _iter_interleavings(a: Array, b: Array) -> Iterator[Array]:
    """Yield the flat concatenation of `a` and `b` for each possible stride of the batch axis."""
    divisors = [n for n in range(1, math.isqrt(a.size) + 1) if a.size % n == 0]
    for outer_size in sorted({*divisors, *(a.size // n for n in divisors)}) or [1]:
        yield np.concatenate([a.reshape(outer_size, -1), b.reshape(outer_size, -1)], 1).ravel()
