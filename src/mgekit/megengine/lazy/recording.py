"""Recording mode, which turns the calls made on declared inputs into a `Model`.

While a `Recording` is active, tensors are never materialized. The calls run on inputs with the
example's static shapes, so that inference can answer most of Python's queries. A shadow graph, in
which every input dimension is a symbol, shows which answers depend on an input. Python observes the
graph only through `get_dims`, `read_numbers` and `read_value`, and each answer is one of these:

- A constant, if it depends on no input.
- A symbolic number, which reports its own uses.
- The example's value, if it depends only on shapes. The model gets a guard that enforces it.
- An error, if it depends on an input's values or on random numbers, unless `allow_frozen` is set.

Operators are immutable, so module scopes are stored as ranges of operator serial numbers.
`build_model` applies the names when it copies the graph.
"""

import bisect
import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import BOOL, INT32, Array
from mgekit.errors import GraphError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, serials
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.shapes import Dim, Shape, Symbol, create_symbolic_shape
from mgekit.megengine.lazy import eager, source_analysis
from mgekit.megengine.lazy.active_recordings import active_recordings
from mgekit.megengine.lazy.lazy_tensor import LazyTensor, materialize_tensors, state
from mgekit.megengine.lazy.shadow_graph import ShadowGraph
from mgekit.megengine.lazy.source_analysis import UserModule, get_user_location, get_user_module
from mgekit.megengine.lazy.symbolic_builtins import SpecializationError
from mgekit.megengine.lazy.symbolic_numbers import (
    SymbolicNumber,
    create_symbolic_number,
    to_builtin_number,
)
from mgekit.operators.control.shape_guards import ShapeGuard, build_violation_flag, guard_output
from mgekit.operators.random.generators import Random


class Recording:
    """A context manager within which tensors keep their graphs, and are named after modules.

    Args:
        can_evaluate: Whether a value may be computed when Python reads it. If not, only weights
            and shape arithmetic can be read.
        allow_frozen: Whether Python may read a value that depends on an input's values.
        specializes_reads: Whether values, and dimensions that were not declared dynamic, are
            returned as built-in numbers, for code that accepts no symbolic ones.
    """

    def __init__(
        self,
        *,
        can_evaluate: bool = True,
        allow_frozen: bool = False,
        specializes_reads: bool = False,
    ) -> None:
        self.can_evaluate, self._allow_frozen = can_evaluate, allow_frozen
        self._specializes_reads = specializes_reads
        self.serial, self.is_active = next(serials), False
        self.inputs: list[Var] = []
        #: In the first, every input dimension is a symbol. In the second, only the dynamic ones.
        self._shadow_graph, self._declared_graph = ShadowGraph(), ShadowGraph()
        #: The number for each symbol of the shadow graph.
        self._dim_numbers: dict[Dim, SymbolicNumber] = {}
        self._symbol_indices = itertools.count()
        self._names: dict[Var, str] = {}
        #: Maps the id of a module to its dotted path and itself, which keeps the id valid.
        self._module_paths: dict[int, tuple[str, Any]] = {}
        #: The serial number at which each scope starts, and its dotted path.
        self._scopes: list[tuple[int, str]] = [(-1, "")]
        #: The source locations at which Python read a value that depends on an input's values.
        self.specialized_locations: list[str] = []
        #: The conditions under which the graph is valid, by expression.
        self.guards: dict[str, ShapeGuard] = {}
        #: The modules whose code required a guard, by file name.
        self.guarding_modules: dict[str, UserModule] = {}
        #: Replaces the source location in guards, for calls that a file lists.
        self.call_description: str | None = None
        #: Whether Python has received a symbolic number.
        self.has_symbolic_numbers = False
        #: The first rejected read. It is raised again on exit, since the code may have caught it.
        self._read_error: GraphError | None = None

    def __enter__(self) -> Recording:
        if state.recording is not None:
            raise GraphError("traces cannot be nested: another trace is active on this thread")
        materialize_tensors()
        state.recording, self.is_active = self, True
        active_recordings.append(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        state.recording, self.is_active = None, False
        active_recordings.remove(self)
        if not self.can_evaluate or error or self._read_error:
            state.pending.clear()
        is_caught = self._read_error and error is not self._read_error
        if self._read_error and is_caught and isinstance(error, Exception | None):
            raise self._read_error

    def add_input(self, var: Var, dynamic_shape: Shape | None = None) -> Var:
        """Declare the input `var`, whose default is its example. `dynamic_shape` has symbols."""
        self.inputs.append(var)
        if var.shape is None:
            self._shadow_graph.add_input(var, None)
            return var
        symbols = create_symbolic_shape(var.ndim)
        self._shadow_graph.add_input(var, symbols)
        self._declared_graph.add_input(var, dynamic_shape or var.dims)
        for axis, symbol in enumerate(symbols):
            if isinstance(var.dims[axis], int):
                self._add_dim_number(symbol, var, axis, f"{var.name}.shape[{axis}]")
        return var

    def depends_on_inputs(self, var: Var) -> bool:
        return self._shadow_graph.get_shadow(var) is not var

    def read_value(self, var: Var) -> Array:
        """Return the value of `var` to Python, with the guards or the error that this requires."""
        if not var.is_known and not self.can_evaluate:
            raise GraphError(
                f"the value of {var!r} must be known when the graph is built, but it is computed "
                "at run time"
            )
        if not self.is_logging():
            if (source := self._find_data_source(var)) is None:
                self.guard_value(var)
            elif self._find_data_source(var, follow_shapes=not self._is_asserting()):
                self.freeze_value(source)
                self._specialize_dims(var)
        return eager.evaluate_vars([var])[0]

    def read_numbers(self, var: Var) -> Array:
        """Like `read_value`, but an element that depends on an input is a symbolic number."""
        is_numeric = var.dtype.is_float or var.dtype.is_integer
        if not (is_numeric and var.is_static and self.can_evaluate) or self._requires_builtins():
            return self.read_value(var)
        source = self._find_data_source(var)
        if source is None and not self.depends_on_inputs(var):
            return self.read_value(var)
        self._specialize_dims(var)
        self.has_symbolic_numbers = True
        examples, vector = eager.evaluate_vars([var])[0], ops.reshape(var, [-1])
        numbers = np.empty(examples.size, object)
        for index, example in enumerate(examples.ravel().tolist()):
            build_var = functools.partial(vector.__getitem__, index)
            numbers[index] = create_symbolic_number(self, example, build_var, data_source=source)
            numbers[index].origin = vector, index
        return numbers.reshape(examples.shape)

    def get_dims(self, var: Var) -> list[Any]:
        """Return the dimensions of `var`.

        Each is an int if constant, a `SymbolicInt` if it depends on the inputs' shapes, and a
        variable if it is data-dependent.
        """
        dims: list[Any] = list(var.dims)
        if not var.is_static and self.can_evaluate and not self._find_data_source(var):
            dims = list(eager.evaluate_vars([var])[0].shape)
            if not self.is_logging():
                self._guard_upstream_shapes(var)
            return dims
        dims = [ops.shape_of(var, i) if isinstance(x, Symbol) else x for i, x in enumerate(dims)]
        if numbers := self._get_dim_numbers(var):
            declared = self._declared_graph.get_dims(var) if self._requires_builtins() else None
            for axis, number in numbers.items():
                if number.is_specialized or (declared and isinstance(declared[axis], int)):
                    dims[axis] = to_builtin_number(number)
                else:
                    dims[axis], self.has_symbolic_numbers = number, True
        return dims

    def _get_dim_numbers(self, var: Var) -> dict[int, SymbolicNumber]:
        """Return the number for each axis of `var` that is determined by the inputs' shapes."""
        numbers = {}
        for axis, symbol in enumerate(self._shadow_graph.get_dims(var)):
            if isinstance(symbol, Symbol) and isinstance(var.dims[axis], int):
                if symbol not in self._dim_numbers:
                    self._add_dim_number(symbol, var, axis)
                numbers[axis] = self._dim_numbers[symbol]
        return numbers

    def _add_dim_number(self, symbol: Dim, var: Var, axis: int, name: str | None = None) -> None:
        build_var = functools.partial(ops.shape_of, var, axis)
        self._dim_numbers[symbol] = create_symbolic_number(self, var.dims[axis], build_var, name)
        self._dim_numbers[symbol].is_nonnegative = True

    def _specialize_dims(self, var: Var) -> None:
        if var.shape is not None:
            for number in self._get_dim_numbers(var).values():
                to_builtin_number(number)

    def create_symbol_name(self) -> str:
        return f"s{next(self._symbol_indices)}"

    def _requires_builtins(self) -> bool:
        return self._specializes_reads or source_analysis.tests_exact_type(get_user_location())

    def _is_asserting(self) -> bool:
        return source_analysis.is_assertion(get_user_location())

    def is_logging(self) -> bool:
        """Whether the current statement only prints, so that it may read anything."""
        return self.can_evaluate and source_analysis.is_log_statement(get_user_location())

    def _find_data_source(self, var: Var, follow_shapes: bool = True) -> str | None:
        """Describe an input or a random operator on whose values `var` depends, if there is one.

        The search stops at known values, and without `follow_shapes` at every GetVarShape.
        """
        operators = sort_topologically([var], stop=_KnownVars(include_shapes=not follow_shapes))
        inputs = [f"the input {op.output.name!r}" for op in operators if op.output in self.inputs]
        sources = inputs + ["random numbers" for op in operators if isinstance(op.rules, Random)]
        return sources[0] if sources else None

    def freeze_value(self, source: str) -> None:
        """Record that Python read a value that depends on `source`, or raise."""
        location = get_user_location()
        if self._allow_frozen:
            self.specialized_locations.append(location)
            return
        error = SpecializationError(
            f"{location}: Python reads a value that depends on {source}, so the graph would be "
            "valid only for the example input. Compute the value with tensor functions, such as "
            "F.where, or pass allow_frozen=True to store it as a constant",
            [get_user_module()],
        )
        self._read_error = self._read_error or error
        raise error

    @property
    def has_rejected_read(self) -> bool:
        return self._read_error is not None

    def add_guard(self, expression: str, build_condition: Callable[[], Var]) -> None:
        """Make the model fail unless the condition that `expression` identifies is true."""
        if expression not in self.guards and not self.is_logging():
            location = self.call_description or get_user_location()
            self.guards[expression] = ShapeGuard(build_condition(), expression, location)
            module = get_user_module()
            self.guarding_modules[module.filename] = module

    def guard_value(self, var: Var) -> None:
        """Guard that `var`, which depends on no input's values, keeps the example's value."""
        shadow = self._shadow_graph.get_shadow(var)
        if shadow is var or shadow.is_known:
            return
        if var.is_known and shadow.is_static and var.dtype in (BOOL, INT32):
            self._guard_elements(var)
        else:
            self._guard_upstream_shapes(var)

    def _guard_upstream_shapes(self, var: Var) -> None:
        operators = sort_topologically([var], stop=_KnownShapes())
        for shape in dict.fromkeys([var, *(x for op in operators for x in op.inputs)]):
            if shape in _KnownShapes():
                self.guard_value(shape)

    def _guard_elements(self, var: Var) -> None:
        value = eager.evaluate_vars([var])[0]
        matches = ops.equal(var.astype(INT32), ops.constant(value.astype(np.int32))).astype(INT32)
        expression = f"{self.create_symbol_name()} == {value.ravel().tolist()}"
        self.add_guard(expression, lambda: ops.min(matches).astype(BOOL))

    def _attach_guards(self, outputs: Sequence[Var]) -> Sequence[Var]:
        if not self.guards:
            return outputs
        # A saved model names the source file, but not its directory.
        flag = build_violation_flag(
            [replace(x, location=os.path.basename(x.location)) for x in self.guards.values()]
        )
        return [guard_output(x, flag, self._shadow_graph.get_shadow(x).shape) for x in outputs]

    def name_tensor(self, tensor: LazyTensor, name: str) -> None:
        """Name the current variable of `tensor`. A leaf keeps its first name."""
        if tensor._var.owner.type not in eager.LEAF_TYPES or tensor._var not in self._names:
            self._names[tensor._var] = name

    def get_module_path(self, module: Any) -> str:
        """Return the dotted path of `module`. The first call names its submodules and weights."""
        if id(module) not in self._module_paths:
            outer_path = self._scopes[-1][1]
            root = (
                ".".join(filter(None, [outer_path, type(module).__name__]))
                if self._module_paths
                else None
            )
            for path, child in module.named_modules(prefix=root):
                self._module_paths.setdefault(id(child), (path, child))
            for path, tensor in module.named_tensors(prefix=root):
                if tensor._var.owner.type in eager.STORAGE_TYPES:
                    self.name_tensor(tensor, path)
        return self._module_paths[id(module)][0]

    @contextlib.contextmanager
    def enter_scope(self, path: str) -> Iterator[None]:
        """Prefix the names of the variables built in this context with the dotted `path`."""
        outer_path = self._scopes[-1][1]
        self._scopes.append((next(serials), path))
        try:
            yield
        finally:
            self._scopes.append((next(serials), outer_path))

    def name_result(self, result: Any, path: str, start_serial: int) -> None:
        """Name `result` `path` if it was built after `start_serial`, and has no name yet."""
        if path and isinstance(result, LazyTensor) and result._var.owner.serial > start_serial:
            self._names.setdefault(result._var, path)

    def build_model(
        self, outputs: Sequence[Var], names: Sequence[str | None] | None = None
    ) -> Model:
        """Copy the graph that computes `outputs`, with its guards and its ordered inputs."""
        outputs = self._attach_guards(outputs)
        name_counts = collections.Counter([var.name or "" for var in self.inputs])
        name_counts.update(name for name in names or () if name)

        def make_unique_name(name: str) -> str:
            name_hint = name
            while name in name_counts:
                name_counts[name_hint] += 1
                name = f"{name_hint}:{name_counts[name_hint]}"
            name_counts[name] += 1
            return name

        copies = {
            var: ops.input(var.name or "", var.dtype, None if var.shape is None else var.dims)
            for var in self.inputs
        }
        for op in sort_topologically(outputs, stop=copies):
            if op.type in eager.LEAF_TYPES:
                name = self._names.get(op.output)
                copies[op.output] = _make_leaf(op.tensors[0], name and make_unique_name(name))
                continue
            path = self._scopes[bisect.bisect(self._scopes, (op.serial,)) - 1][1]
            op_label = getattr(op.param, "mode", "") if "Elemwise" in op.type else op.type
            default_name = f"{path}.{op_label}" if path else op_label
            labels = [make_unique_name(self._names.get(var, default_name)) for var in op.outputs]
            copies.update(
                zip(op.outputs, op.copy([copies[x] for x in op.inputs], names=labels).outputs)
            )
        if names is None:
            names = ["output"] if len(outputs) == 1 else [f"output{i}" for i in range(len(outputs))]
        return Model([copies[var] for var in outputs], names=names)


def _make_leaf(tensor: Any, name: str | None) -> Var:
    tensor = replace(tensor, name=name, source=tensor.array)
    op_type = eager.WEIGHT if name else eager.CONSTANT
    return Operator(op_type, data=(tensor,), names=[name]).output


@dataclass
class _KnownVars:
    """The set of the variables with known values, and optionally the outputs of GetVarShape."""

    include_shapes: bool

    def __contains__(self, var: Any) -> bool:
        return bool(var.is_known or (self.include_shapes and var.owner.type == "GetVarShape"))


class _KnownShapes:
    """The set of the outputs of GetVarShape that have known values."""

    def __contains__(self, var: Any) -> bool:
        return bool(var.is_known and var.owner.type == "GetVarShape")
