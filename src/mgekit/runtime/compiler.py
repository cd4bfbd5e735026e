"""Compilation of a graph: partitioning, specialization for input shapes, and lowering."""

import contextlib
import functools
import itertools
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mgekit.dtypes import Array
from mgekit.errors import MgekitError, RunError, UnsupportedError
from mgekit.export.pipeline import emit_graph, find_unsupported_reason, run_graph_passes
from mgekit.formats.mapped import drop_borrowed_pages
from mgekit.graph.interpreter import Context, Runner, Step, build_numpy_runner
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rewrite, sort_topologically
from mgekit.graph.validation import translate_shape_errors
from mgekit.operators.core import tensors
from mgekit.runtime.backends.protocol import (
    Backend,
    FailedCheckError,
    UnsupportedGraphError,
    logger,
)
from mgekit.runtime.garbage_collection import defer_collections
from mgekit.runtime.partition import partition_graph
from mgekit.runtime.shape_cache import ShapeCache, Signature
from mgekit.transforms.exactness import exact_variables


@dataclass(eq=False, repr=False)
class Compiler(Context):
    """The context of a session. Without a back end, NumPy interprets the graph unchanged."""

    backends: Sequence[Backend] = ()
    #: Whether to skip every rewrite that changes rounding.
    exact: bool = False
    #: Whether the back end must preserve the rounding of the values that reach a discontinuity.
    #: In a training step nearly all do, through the gradient of ReLU.
    marks_exact_nodes: bool = True
    #: The operator types that NumPy ran because no back end supports them.
    fallbacks: set[str] = field(default_factory=set)
    used_backends: set[str] = field(default_factory=set)
    #: Each compiled graph gets its own random stream.
    stream_indices: Iterator[int] = field(default_factory=itertools.count)

    def compile_model(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Runner:
        """Return a runner whose arguments and results may be the back end's own tensors."""
        return self._compile_graph(inputs, outputs, is_subgraph=False)

    def compile(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Runner:
        run = self._compile_graph(inputs, outputs, is_subgraph=True)
        return lambda arrays: self.to_numpy(run(arrays))

    def create_step(self, op: Operator) -> Step:
        step = super().create_step(op)
        if not (self.backends and self.backends[0].has_tensors):
            return step
        return step._replace(run=lambda values: step.run(self.to_numpy(values)))

    def to_numpy(self, values: Sequence[Any]) -> Sequence[Array]:
        if not (self.backends and self.backends[0].has_tensors):
            return values
        try:
            return self.backends[0].to_numpy(values)
        except RuntimeError as error:  # a GPU reports a failed kernel at the next transfer
            raise RunError(_describe_failure(self.backends[0], error)) from None

    def name_values(self, mapping: Mapping[Var, Var], outputs: Sequence[Var]) -> Mapping[Var, str]:
        """Return IR names for the simplified graph's variables. Only the profiler needs them."""
        return {}

    def _compile_graph(
        self, inputs: Sequence[Var], outputs: Sequence[Var], is_subgraph: bool
    ) -> Runner:
        """Partition the graph at its host operators, and compile each partition on first use."""

        @functools.cache
        def find_exact_vars() -> set[Var]:
            # A subgraph's outputs may reach a discontinuity outside it.
            return exact_variables(outputs, outputs if is_subgraph else ())

        def compile_partition(part_inputs: Sequence[Var], part_outputs: Sequence[Var]) -> Runner:
            is_final = part_outputs is outputs and not is_subgraph
            exact_outputs = [] if is_final else [*find_exact_vars() & {*part_outputs}]
            specialize = functools.partial(
                self._specialize_partition, part_inputs, part_outputs, exact_outputs, is_final
            )

            def validate(signature: Signature) -> None:  # the cache must not retain the graph
                _substitute_shapes(part_inputs, part_outputs, signature)

            return ShapeCache(specialize, validate if self.backends else None)

        return partition_graph(
            inputs, outputs, lambda op: op.rules.is_host_operator(op), compile_partition, self
        )

    @defer_collections()
    def _specialize_partition(
        self,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        exact_outputs: Sequence[Var],
        is_final: bool,
        signature: Signature,
    ) -> Runner:
        """Simplify for `signature`, and partition again at any unsupported operator."""
        if not self.backends:
            mapping = _substitute_shapes(inputs, outputs, signature)
            self.name_values(mapping, outputs)
            self.used_backends.add("numpy")
            return build_numpy_runner(
                [mapping[x] for x in inputs], [mapping[y] for y in outputs], self
            )
        placeholders, target = _create_placeholders(inputs, signature), self.backends[0].target
        with translate_shape_errors(placeholders.values()):
            state = run_graph_passes(
                outputs, placeholders, target, exact=self.exact, exact_outputs=exact_outputs
            )
        drop_borrowed_pages()  # a weight that was folded is not read again
        names = self.name_values(state.mapping, outputs)
        exact_vars: Container[Var] = ()
        if self.marks_exact_nodes:
            exact_vars = exact_variables(state.outputs, state.exact_outputs, self.exact)

        def create_executable(part_inputs: Sequence[Var], part_outputs: Sequence[Var]) -> Runner:
            is_last = is_final and part_outputs is state.outputs
            return _Executable(self, part_inputs, part_outputs, names, exact_vars, is_last)

        # The back end nearly always supports the whole graph, which saves probing each operator.
        with contextlib.suppress(UnsupportedError):
            return create_executable(state.inputs, state.outputs)
        return partition_graph(
            state.inputs, state.outputs, self._needs_fallback, create_executable, self
        )

    def _needs_fallback(self, op: Operator) -> bool:
        reason = find_unsupported_reason(op, self.backends[0].target)
        if reason is not None:
            has_crashed = reason.__cause__ is not None  # as opposed to having no lowering
            log = logger.warning if has_crashed else logger.info
            log("numpy runs %r: %s", op, reason)
            self.fallbacks.add(op.type)
            self.used_backends.add("numpy")
        return reason is not None


class _Executable:
    """Runs a graph on the first back end that compiles it, and reports every failure."""

    def __init__(
        self,
        compiler: Compiler,
        inputs: Sequence[Var],
        outputs: Sequence[Var],
        names: Mapping[Var, str],
        exact_vars: Container[Var],
        is_final: bool,
    ) -> None:
        self._compiler, self._inputs, self._outputs = compiler, inputs, outputs
        self._names, self._exact_vars, self._is_final = names, exact_vars, is_final
        self._has_warned = False
        self._compile_graph()

    def _compile_graph(self) -> None:
        compiler, inputs, outputs = self._compiler, self._inputs, self._outputs
        run, stream = None, next(compiler.stream_indices)
        for backend in compiler.backends:
            graph = emit_graph(
                inputs,
                outputs,
                backend.target,
                self._names,
                self._exact_vars,
                stream=stream,
                io_dtypes=backend.io_dtypes,
            )
            self._backend = backend
            try:
                run = backend.compile_graph(graph, self._is_final)
            except MgekitError:
                raise
            except Exception as error:  # back ends have no common base class for their errors
                self._failure = _describe_failure(backend, error)
                if backend.options.device_type != "cpu":
                    raise RunError(f"the GPU failed: {self._failure}") from None
                if backend is not compiler.backends[-1]:
                    logger.warning("%s; the next back end runs the graph", self._failure)
            else:
                logger.info("%s runs the graph from %s to %s", backend.name, inputs, outputs)
                compiler.used_backends.add(backend.name)
                run = _convert_io_dtypes(run, inputs, outputs, backend)
                break
        self._run, self._process_id = run, os.getpid()

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self._process_id != os.getpid() and self._backend.options.threads != 1:
            self._compile_graph()  # a forked child inherits none of the back end's threads
        if self._run is None:
            return self._run_on_numpy(arrays, self._failure)
        try:
            return self._run(arrays)
        except MgekitError:
            raise
        except Exception as error:
            failure = _describe_failure(self._backend, error)
            is_invalid_value = isinstance(error, FailedCheckError | IndexError)
        # Outside the handler, so that no traceback keeps the tensors of the failed run alive.
        if self._backend.options.device_type != "cpu" and not is_invalid_value:
            raise RunError(f"the GPU failed: {failure}")
        return self._run_on_numpy(arrays, failure)

    def _run_on_numpy(self, arrays: Sequence[Array], failure: str) -> Sequence[Array]:
        """NumPy either raises an error that names the operator, or returns the outputs."""
        compiler, inputs, outputs = self._compiler, self._inputs, self._outputs
        values = build_numpy_runner(inputs, outputs, compiler)(compiler.to_numpy(arrays))
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s; NumPy runs the graph instead, which is much slower", failure)
            operators = sort_topologically(outputs, set(inputs))
            compiler.fallbacks.update(op.type for op in operators if op.inputs)
            compiler.used_backends.add("numpy")
        return values


def _describe_failure(backend: Backend, error: Exception) -> str:
    verb = "rejected the graph:" if isinstance(error, UnsupportedGraphError) else "failed with"
    return f"{backend.name} {verb} {' '.join(str(error).split()) or type(error).__name__}"


def _create_placeholders(inputs: Sequence[Var], signature: Signature) -> dict[Var, Var]:
    """An input that already has its shape maps to itself, which avoids a copy of the graph."""
    return {
        var: var
        if var.owner.rules.is_input and var.optional_dims == shape
        else tensors.input(var.name or "value", var.dtype, shape)
        for var, shape in zip(inputs, signature)
    }


def _substitute_shapes(
    inputs: Sequence[Var], outputs: Sequence[Var], signature: Signature
) -> dict[Var, Var]:
    """Rebuild the graph for `signature`, or raise `InputError` if its shapes are invalid."""
    placeholders = _create_placeholders(inputs, signature)
    with translate_shape_errors(placeholders.values()):
        return placeholders | rewrite(outputs, placeholders)


def _convert_io_dtypes(
    run: Runner, inputs: Sequence[Var], outputs: Sequence[Var], backend: Backend
) -> Runner:
    """Wrap `run` in the casts that `backend.io_dtypes` requires."""
    io_dtypes = backend.io_dtypes
    if all(var.dtype not in io_dtypes for var in (*inputs, *outputs)):
        return run

    def run_with_casts(arrays: Sequence[Array]) -> list[Array]:
        dtypes = [io_dtypes.get(var.dtype, var.dtype).storage for var in inputs]
        results = run([x.astype(dtype, copy=False) for x, dtype in zip(arrays, dtypes)])
        return [y.astype(var.dtype.storage, copy=False) for var, y in zip(outputs, results)]

    return run_with_casts
