"""Traces a function of the compatibility layer into a graph, verified against eager calls."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.data import input_generation
from mgekit.data.input_generation import DimValues
from mgekit.data.input_spec import get_input_names, resolve_shapes
from mgekit.dtypes import Array
from mgekit.errors import GraphError, InputError, MgekitError, RunError
from mgekit.graph.formatting import format_shape
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.graph.rewrite import rewrite_into, sort_topologically
from mgekit.graph.shapes import Symbol
from mgekit.megengine.bound_call import BoundCall, RecordedCall, collect_input_arrays
from mgekit.megengine.lazy.recording import Recording
from mgekit.megengine.lazy.source_analysis import UserModule, is_library_file
from mgekit.megengine.lazy.symbolic_builtins import SpecializationError, override_builtins
from mgekit.operators.control.shape_guards import ShapeGuard
from mgekit.operators.core.tensors import resize_input
from mgekit.runtime.session import Session
from mgekit.verification.comparator import Comparator

#: A dimension counts as dynamic if the guards admit it at one of these multiples of its example.
_SCALE_FACTORS = (2, 0.5, 3, 4, 1.5)
_MAX_LISTED_GUARDS = 5


def trace(
    fn: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    allow_frozen: bool = False,
    check: bool = True,
) -> Model:
    """Record `fn(**inputs)` as a graph, where `fn` is written for `mgekit.megengine`.

    Args:
        fn: A module, usually in eval mode, or any function of tensors.
        inputs: The arguments, by name. Each array becomes an input of the model. One within a dict
            or a list gets a dotted name, such as "batch.image". Other values are passed unchanged.
        shapes: Input shapes, by name. A string names a dynamic dimension, which the code must
            not specialize. The model follows or rejects a change of any other dimension.
        allow_frozen: Let Python read values that depend on an input, as an `if` does. The graph is
            then specialized to the example's control flow, and a warning names each line.
        check: Whether to compare the graph with an eager call on a second input.

    Returns:
        The model. Its outputs are the results flattened in order, a dict's by sorted key.

    Raises:
        GraphError: Python read a value that depends on an input, or specialized a dynamic
            dimension. The message names the file and the line.
        RunError: The outputs of the graph differ from those of an eager call.
    """
    if not callable(fn):
        raise InputError(f"fn must be callable, got {type(fn).__name__}")
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a dict of arguments by name, got {type(inputs).__name__}")
    tracer = Tracer(BoundCall(fn, inputs), shapes, allow_frozen)
    model = tracer.trace_model(check)
    for message in tracer.warnings:
        warnings.warn(message, stacklevel=2)
    return model


class Tracer:
    """One trace. `notes` lists what was verified, and `warnings` the limitations of the graph."""

    def __init__(self, call: BoundCall, shapes: Shapes | None, allow_frozen: bool) -> None:
        self.call, self.allow_frozen = call, allow_frozen
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.arrays = collect_input_arrays(call.arguments)
        self.shapes = resolve_shapes(list(self.arrays), shapes, allow_dynamic=True)
        self.example_dims: DimValues = {}
        for name, shape in self.shapes.items():
            actual = self.arrays[name].shape or (1,)
            expected = tuple(
                self.example_dims.setdefault(dim, value) if isinstance(dim, str) else dim
                for dim, value in zip(shape, actual)
            )
            if len(shape) != len(actual) or expected != actual:
                raise InputError(
                    f"the example of {name!r} has the shape {format_shape(actual)}, but shapes= "
                    f"specifies {format_shape(shape)}"
                )

    def trace_model(self, check: bool) -> Model:
        modules: dict[str, UserModule] = {}
        while True:
            try:
                with override_builtins(modules.values()):
                    return self._record_and_verify(check)
            except SpecializationError as error:
                if all(module.filename in modules for module in error.modules):
                    raise
                modules |= {module.filename: module for module in error.modules}

    def _record_and_verify(self, check: bool) -> Model:
        recorded = self._record_call(specializes_reads=False)
        try:
            return self._verify_model(recorded, check)
        except RunError:
            if not recorded.recording.has_symbolic_numbers:
                raise
        # The code may treat a symbolic number differently from a built-in one.
        return self._verify_model(self._record_call(specializes_reads=True), check)

    def _record_call(self, specializes_reads: bool) -> RecordedCall:
        dynamic_shapes = {
            name: tuple(Symbol(dim) if isinstance(dim, str) else dim for dim in shape)
            for name, shape in self.shapes.items()
        }
        return self.call.record_graph(
            self.arrays, dynamic_shapes, self.allow_frozen, specializes_reads
        )

    def _verify_model(self, recorded: RecordedCall, check: bool) -> Model:
        recording, self.notes, self.warnings = recorded.recording, [], []
        for line in dict.fromkeys(recording.specialized_locations):
            self.warnings.append(
                f"{line}: the value that Python read here is frozen at the example's value."
            )
        if recording.guards:
            self.notes.append(_describe_guards(list(recording.guards.values())))
            for name in self.example_dims:
                self._check_dim_is_dynamic(name, recording)
        if check:
            self._verify_values(recorded.model, bool(recording.specialized_locations))
        if self.example_dims:
            self._verify_shapes(recorded)
        return recorded.model

    def _verify_values(self, model: Model, is_specialized: bool) -> None:
        rng, comparator = np.random.default_rng(0), Comparator(model)
        arrays = {name: input_generation.vary_values(x, rng) for name, x in self.arrays.items()}
        input_description = "a second input"
        try:
            mismatch = _describe_mismatch(comparator, arrays, self.call.run_eagerly(arrays))
        except Exception as error:  # the traced function may reject arbitrary values
            mismatch, is_specialized = f"an error ({error})", True
        if mismatch and is_specialized:
            self.warnings.append(f"On a second input, the comparison ended in {mismatch}.")
            input_description = "the example"
            mismatch = _describe_mismatch(
                comparator, self.arrays, self.call.run_eagerly(self.arrays)
            )
        if mismatch:
            raise RunError(
                f"on {input_description}, the graph differs from the eager call: {mismatch}. The "
                "code may keep state between calls, or draw random numbers outside megengine.random"
            )
        self.notes.append(f"The graph matches the eager call on {input_description}.")
        if any(precision.is_random for precision in comparator.output_precisions):
            self.warnings.append(
                "The graph draws random numbers, so only the shapes of the outputs that depend on "
                "them were checked. Is the model in eval mode?"
            )

    def _check_dim_is_dynamic(self, name: str, recording: Recording) -> None:
        """Raise if the guards fix the dimension `name`, which the caller declared dynamic."""
        violated_guards = []
        for factor in _SCALE_FACTORS:
            scaled = input_generation.scale_dims(self.example_dims, factor)
            if scaled[name] == self.example_dims[name]:
                continue
            for dims in (self.example_dims | {name: scaled[name]}, scaled):
                with contextlib.suppress(GraphError):
                    if (guard := self._find_violated_guard(recording, dims)) is None:
                        return
                    violated_guards.append(guard)
        if violated_guards:
            guard = violated_guards[0]
            raise SpecializationError(
                f"{guard.location}: {name} cannot be dynamic, because this line requires "
                f"{guard.expression}. Python specializes a dimension in range(), iteration, "
                "NumPy, a dict key or a string. Compute with the dimensions as .shape returns "
                f"them, or replace {name} with {self.example_dims[name]} in shapes=",
                recording.guarding_modules.values(),
            )

    def _find_violated_guard(self, recording: Recording, dims: DimValues) -> ShapeGuard | None:
        """Raises `GraphError` if the operators that a guard depends on reject `dims`."""
        shapes = self._bind_dims(dims)
        mapping = {x: resize_input(x, shapes[x.name]) for x in recording.inputs if x.name in shapes}
        for guard in recording.guards.values():
            rewrite_into(mapping, sort_topologically([guard.condition], stop=mapping))
            value = mapping[guard.condition].value
            if value is not None and not value.all():
                return guard
        return None

    def _is_admitted(self, recording: Recording, dims: DimValues) -> bool:
        with contextlib.suppress(GraphError):
            return self._find_violated_guard(recording, dims) is None
        return True

    def _verify_shapes(self, recorded: RecordedCall) -> None:
        """Compare with eager calls at other shapes, which detects state such as a cached tensor."""
        example = self.example_dims
        scaled = [input_generation.scale_dims(example, factor) for factor in _SCALE_FACTORS]
        candidate_lists = (
            [*input_generation.propose_dims(example), *scaled],
            [input_generation.make_odd_dims(example), scaled[0]],
        )
        comparator, tested, failures = Comparator(recorded.model), [example], []
        passed: list[str] = []
        for candidates in candidate_lists:
            for dims in candidates:
                if dims in tested or not self._is_admitted(recorded.recording, dims):
                    continue
                tested.append(dims)
                arrays = input_generation.resize_examples(self.arrays, self._bind_dims(dims))
                try:
                    expected = self.call.run_eagerly(arrays)
                except Exception as error:  # the traced function may reject some shapes
                    failures.append((dims, error))
                    continue
                try:
                    mismatch = _describe_mismatch(comparator, arrays, expected)
                except MgekitError as error:
                    if passed:  # an error at an odd shape is acceptable, unlike a wrong output
                        label = _format_dims(dims)
                        self.warnings.append(f"The source accepts {label}, but the graph fails.")
                        break
                    mismatch = str(error)
                if mismatch:
                    raise GraphError(
                        f"{', '.join(example)} cannot be dynamic: at {_format_dims(dims)}, the "
                        f"graph differs from the source ({mismatch}). The code may keep state "
                        "between calls"
                    )
                passed.append(_format_dims(dims))
                break
        if passed:
            self.notes.append(f"The graph matches the eager call at {' and '.join(passed)}.")
        elif failures:
            raise GraphError(
                f"{', '.join(example)} cannot be dynamic, since the source itself fails at "
                f"{_format_dims(failures[0][0])}: {describe_user_error(failures[0][1])}"
            ) from failures[0][1]

    def _bind_dims(self, dims: DimValues) -> dict[Any, list[int]]:
        """Substitute `dims` in the input shapes."""
        return {name: [dims.get(dim, dim) for dim in shape] for name, shape in self.shapes.items()}


def _describe_guards(guards: Sequence[ShapeGuard]) -> str:
    listed = ", ".join(
        f"{guard.expression} ({os.path.basename(guard.location)})"
        for guard in guards[:_MAX_LISTED_GUARDS]
    )
    omitted_count = len(guards) - _MAX_LISTED_GUARDS
    suffix = f" and {omitted_count} more conditions" if omitted_count > 0 else ""
    return f"The model rejects its inputs unless {listed}{suffix}."


def _describe_mismatch(
    comparator: Comparator, arrays: Mapping[str, Array], expected: Sequence[Array]
) -> str:
    """Describe how the graph's outputs differ from `expected`, or return an empty string."""
    model = comparator.model
    if len(expected) != len(model.outputs):
        return f"{len(model.outputs)} outputs instead of {len(expected)}"
    feeds = {name: np.atleast_1d(arrays[name]) for name in get_input_names(model)}
    result = comparator.compare_outputs(feeds, expected, Session(model).run(feeds))
    if not result.failed_indices:
        return ""
    index = result.failed_indices[0]
    return f"{result.errors[index]} in {model.output_names[index]!r}"


def _format_dims(dims: DimValues) -> str:
    return ", ".join(f"{name}={dim}" for name, dim in dims.items())


def describe_user_error(error: BaseException) -> str:
    """Format an error of the user's code, with the innermost frame that is outside mgekit."""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not is_library_file(f.filename)
    ]
    location = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    message = str(error) if isinstance(error, MgekitError) else f"{type(error).__name__}: {error}"
    return message if message.startswith(location) else location + message
