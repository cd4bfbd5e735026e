"""Subgraphs of control-flow operators. A body reads the outer graph only through InputMakers."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, NoReturn, cast

from mgekit._frozen import Frozen
from mgekit.dtypes import INT32, DType
from mgekit.errors import GraphError
from mgekit.graph.interpreter import Context, Runner, build_numpy_runner
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.pickling import picklable
from mgekit.graph.registry import Rules, register
from mgekit.graph.rewrite import rewrite, shallow_copy, sort_topologically
from mgekit.graph.shapes import Shape

#: The operators through which values enter a body.
ENTRY_TYPES = ("InputMaker", "CounterProvider")
_IMPURE_BUT_REPEATABLE = (
    "AssertEqual", "CallbackInjector", "CondExecMark", "CondExecMerge", "InvalidGrad",
    "NopCallback", "OutputCallback", "Sleep", "VirtualGrad", "VirtualLoss",
)  # fmt: skip


@picklable
class Slot(Frozen, eq=False):
    """The data of an InputMaker: the inferred dtype, shape and value of the outer variable."""

    dtype: DType
    dims: Shape | None = None
    known: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Slot, (self.dtype,)  # the other fields are inferred again when the body is bound


class _BodyEntry(Rules):
    pure = False

    def kernel(self, op: Operator) -> NoReturn:
        raise create_escape_error(op.output)


@register()
class InputMaker(_BodyEntry):
    def dtypes(self, op: Operator[Slot]) -> DType:
        return op.data.dtype

    def shapes(self, op: Operator[Slot]) -> Shape | None:
        return op.data.dims

    def values(self, op: Operator[Slot]) -> Any:
        return op.data.known


@register()
class CounterProvider(_BodyEntry):
    def dtypes(self, op: Operator) -> DType:
        return INT32

    def shapes(self, op: Operator) -> Shape:
        return (1,)


def create_escape_error(var: Var) -> GraphError:
    return GraphError(f"{var!r} is defined only inside its loop; export it with add_output")


def get_optional_dims(var: Var) -> Shape | None:
    """Return `var.dims`, or None if the rank is unknown."""
    return None if var.shape is None else var.dims


def create_body_input(outer: Var, is_loop_carried: bool = False, name: str | None = None) -> Var:
    """Create the body input for `outer`. The value of a loop-carried input is unknown."""
    slot = Slot(
        outer.dtype, get_optional_dims(outer), None if is_loop_carried else outer.known_value
    )
    return Operator("InputMaker", data=slot, names=[name]).output


class _NotInBodyError(GraphError, KeyError):
    __str__ = GraphError.__str__


class _CopyMap(dict[Var, Var]):
    def __missing__(self, var: Var) -> NoReturn:
        raise _NotInBodyError(f"{var!r} is neither an output of the loop nor used by its body")


@picklable
class Body(Frozen, eq=False):
    """The `data` of an operator that contains a subgraph. Only Loop uses `counter` to `modes`."""

    inputs: tuple[Var, ...]  # one for each input of the operator
    outputs: tuple[Var, ...]
    counter: Var = field(default_factory=lambda: apply("CounterProvider", []))
    #: The indices of the loop-carried inputs. Their next values are the first outputs.
    states: tuple[int, ...] = ()
    #: The mode of each following output. The last output is the loop condition.
    modes: tuple[str, ...] = ()
    #: Maps each variable that the user built to its copy, where capturing had to rebuild it.
    aliases: Mapping[Var, Var] = field(default_factory=dict)

    @property
    def next_values(self) -> tuple[Var, ...]:
        return self.outputs[: len(self.states)]

    @property
    def recorded(self) -> tuple[Var, ...]:
        return self.outputs[len(self.states) : -1]

    @property
    def condition(self) -> Var:
        return self.outputs[-1]

    @functools.cached_property
    def operators(self) -> list[Operator]:
        return sort_topologically(self.outputs)

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(op.rules.is_host_operator(op) for op in self.operators)

    @functools.cached_property
    def depth(self) -> int:
        inner = (op.data.depth for op in self.operators if isinstance(op.data, Body))
        return 1 + max(inner, default=0)

    def is_bound_to(self, outer: Sequence[Var]) -> bool:
        states = set(self.states)
        return len(outer) == len(self.inputs) and all(
            (inner.dtype, get_optional_dims(inner)) == (var.dtype, get_optional_dims(var))
            and (position in states or cast(Slot, inner.owner.data).known is var.known_value)
            for position, (inner, var) in enumerate(zip(self.inputs, outer))
        )

    def bind_inputs(self, outer: Sequence[Var]) -> tuple[Body, dict[Var, Var]]:
        """Infer the body again for the inputs `outer`. Also return the map of old to new."""
        if len(outer) != len(self.inputs):
            raise GraphError(f"the body requires {len(self.inputs)} inputs, got {len(outer)}")
        states, input_indices = set(self.states), {var: i for i, var in enumerate(self.inputs)}
        entries = [var.owner for var in (*self.inputs, self.counter)]

        # Rebuild every operator in order, so that a copy is serialized to the same bytes.
        def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
            if (i := input_indices.get(op.output)) is not None:
                return {op.output: create_body_input(outer[i], i in states, op.output.name)}
            if inputs:
                return shallow_copy(op, inputs)
            new = Operator(op.type, (), op.params, data=op.data, config=op.config, names=op.names)
            return dict(zip(op.outputs, new.outputs))

        copies = _CopyMap(rewrite([*self.inputs, self.counter, *self.outputs], copy=copy_operator))
        inputs, outputs = (tuple(copies[v] for v in side) for side in (self.inputs, self.outputs))
        body = Body(inputs, outputs, copies[self.counter], self.states, self.modes)
        for op in set(entries).difference(self.operators):
            del copies[op.output]
        copies.update({old: copies[new] for old, new in self.aliases.items() if new in copies})
        return body, copies

    def as_model(self) -> Model:
        """Return the serialized form, whose outputs are the inputs, the counter and the outputs."""
        variables = [*self.inputs, self.counter, *self.outputs]
        return Model(variables, names=[None] * len(variables))

    @staticmethod
    @picklable
    def from_model(model: Model, count: int, states: Sequence[int], modes: Sequence[str]) -> Body:
        """The reverse of `as_model`, for a body of `count` inputs."""
        entries, outputs = model.outputs[: count + 1], model.outputs[count + 1 :]
        types = [var.owner.type for var in entries]
        entry_operators = [op for op in model.operators if op.type in ENTRY_TYPES]
        is_valid = types == ["InputMaker"] * count + ["CounterProvider"] and not model.inputs
        is_valid = is_valid and len(set(entries)) == len(entry_operators) == count + 1
        if not is_valid:
            raise GraphError(
                f"a stored body must have no model inputs and exactly {count} InputMakers and one "
                f"CounterProvider as its first outputs, got {types}"
            )
        return Body(entries[:-1], outputs, entries[-1], tuple(states), tuple(modes))

    def __reduce__(self) -> tuple[Any, ...]:
        return Body.from_model, (self.as_model(), len(self.inputs), self.states, self.modes)


class ControlFlow(Rules):
    """An operator whose data is a `Body`."""

    #: Constant folding might not terminate, and the body may contain random operators.
    pure = False

    def get_discontinuous_inputs(self, op: Operator[Body]) -> Sequence[Var]:
        # The exactness analysis does not follow values into or out of a body.
        return [*op.inputs, *op.data.outputs]

    def bind(self, op: Operator[Body]) -> Body:
        """Bind the body to the inputs of `op`, which may be a copy or unpickled."""
        if not op.data.is_bound_to(op.inputs):
            object.__setattr__(op, "data", op.data.bind_inputs(op.inputs)[0])
        return op.data

    def copy_data(self, op: Operator[Body], inputs: Sequence[Var]) -> tuple[Body, dict[Var, Var]]:
        return op.data.bind_inputs(inputs)

    def get_subgraph_operators(self, op: Operator[Body]) -> list[Operator]:
        return op.data.operators

    def is_host_operator(self, op: Operator[Body]) -> bool:
        return op.data.has_effects

    def get_runner(self, op: Operator[Body], outputs: tuple[Var, ...], context: Context) -> Runner:
        """Return a function from the inputs and the counter to these `outputs` of the body."""
        inputs = (*op.data.inputs, op.data.counter)
        if not self.is_host_operator(op):  # the back end delegated the whole operator to NumPy
            return build_numpy_runner(inputs, outputs, context)
        if (op, outputs) not in context.state:
            context.state.setdefault((op, outputs), context.compile(inputs, outputs))
        return context.state[op, outputs]


def find_captured_vars(outputs: Sequence[Var], is_inside: Callable[[Var], bool]) -> list[Var]:
    """Return the outer variables that the body uses, including any in `outputs`."""
    seen: set[Operator] = set()
    captures: set[Var] = set()
    stack = list(outputs)
    while stack:
        var = stack.pop()
        if not is_inside(var):
            captures.add(var)
        elif var.owner not in seen:
            seen.add(var.owner)
            stack += var.owner.inputs
    return sorted(captures, key=lambda var: (var.owner.serial, var.index))


def get_body(op: Operator) -> Body:
    assert isinstance(op.data, Body), f"{op!r} has no body"
    return op.data


def rewrite_bodies(
    outputs: Sequence[Var], transform: Callable[[Operator[Body]], Sequence[Var]]
) -> dict[Var, Var]:
    """A `rewrite` in which `transform(op)` returns the new outputs of each top-level body."""
    done: set[Body] = set()

    def visit(op: Operator[Any]) -> list[Var] | None:
        if not isinstance(op.data, Body) or op.data in done:
            return None
        results = tuple(transform(op))
        if results == op.data.outputs:
            return None
        new = op.copy(data=replace(op.data, outputs=results, aliases={}))
        done.add(new.data)
        return list(new.outputs)

    return rewrite(outputs, visit=visit)


def transform_recursively(
    outputs: Sequence[Var], transform: Callable[[Sequence[Var]], list[Var]]
) -> list[Var]:
    """Apply `transform` to every body, innermost first, and then to the graph itself."""
    mapping = rewrite_bodies(outputs, lambda op: transform_recursively(op.data.outputs, transform))
    return transform([mapping[var] for var in outputs])


def is_repeatable(op: Operator) -> bool:
    """Whether a copy of `op` computes the same values. Operators in a body are not checked."""
    is_structure = op.type in ENTRY_TYPES or isinstance(op.data, Body)
    return op.rules.pure or is_structure or op.type in _IMPURE_BUT_REPEATABLE
