"""A graph with named outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, replace
from typing import Any

from mgekit.errors import GraphError
from mgekit.graph.hooks import NOTEBOOK_RENDERERS
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.pickling import picklable
from mgekit.graph.rewrite import sort_topologically

#: The attributes of a `Model` that are derived from one another.
_GRAPH_ATTRIBUTES = {"inputs", "outputs", "output_names", "raw_output_names", "operators"}


@picklable
@dataclass(frozen=True)
class Metadata:
    """The metadata of a model file.

    Args:
        is_valid: Whether MegEngine reports the metadata to its callers.
        graph_modified: Whether the graph was edited after it was dumped.
        user_info: Application-defined bytes, usually a pickle. mgekit never decodes them.
        optimize_options: The options of `optimize_for_inference`, as MegEngine packs them.
    """

    is_valid: bool = True
    graph_modified: bool = False
    user_info: bytes | None = None
    optimize_options: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.user_info, bytes | None):
            raise GraphError(f"user_info must be bytes, not {type(self.user_info).__name__}")
        if not isinstance(self.optimize_options, int) or not 0 <= self.optimize_options < 2**64:
            raise GraphError(
                f"optimize_options must be an integer in [0, 2**64), got {self.optimize_options!r}"
            )


class Model:
    """The graph that computes a list of variables, or a dict of output name to variable.

    Args:
        outputs: One variable, a list of them, or a dict whose keys name the outputs.
        metadata: The metadata to store when the model is saved.
        names: A name for each output, which overrides its variable's name.

    Attributes:
        inputs: The input variables, in order of creation.
        outputs: The output variables.
        output_names: A unique name for each output.
        operators: Every operator that the outputs depend on, in topological order.
    """

    def __init__(
        self,
        outputs: Var | Iterable[Var] | Mapping[str, Var],
        *,
        metadata: Metadata | None = None,
        names: Sequence[str | None] | None = None,
    ) -> None:
        if isinstance(outputs, Mapping):
            names, outputs = list(outputs), list(outputs.values())
        self.outputs: tuple[Var, ...] = (outputs,) if isinstance(outputs, Var) else tuple(outputs)
        if not self.outputs or not all(isinstance(var, Var) for var in self.outputs):
            raise GraphError(f"outputs must be one or more variables, got {self.outputs[:8]!r}")
        if names is None:
            names = [var.name for var in self.outputs]
        if len(names) != len(self.outputs) or not all(isinstance(n, str | None) for n in names):
            raise GraphError(
                "names must have one str for each of the "
                f"{len(self.outputs)} outputs, got {names!r}"
            )
        #: The output names as passed or stored, which may be duplicated or None.
        self.raw_output_names = tuple(names)
        self.output_names = _deduplicate_names(self.raw_output_names)
        if not isinstance(metadata, Metadata | None):
            raise GraphError(f"metadata must be a mgekit.Metadata, not {type(metadata).__name__}")
        self.metadata = metadata
        self.operators: tuple[Operator, ...] = tuple(sort_topologically(self.outputs))
        self.inputs: tuple[Var, ...] = tuple(
            op.output for op in self.operators if op.rules.is_input
        )
        seen = set()
        for var in self.inputs:
            if var.name in seen:
                raise GraphError(f"two inputs are named {var.name!r}")
            seen.add(var.name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _GRAPH_ATTRIBUTES and hasattr(self, name):
            raise FrozenInstanceError(
                f"cannot assign to {name!r}: a model is immutable, so create another with "
                "mgekit.Model(outputs, names=..., metadata=model.metadata)"
            )
        super().__setattr__(name, value)

    def var(self, name: str) -> Var:
        """Return the variable or output named `name`.

        Args:
            name: The name of a variable, or one of `output_names`.

        Raises:
            GraphError: No variable has that name, or several have.
        """
        matches = dict.fromkeys(v for op in self.operators for v in op.outputs if v.name == name)
        if name in self.output_names:
            matches[self.outputs[self.output_names.index(name)]] = None
        if len(matches) > 1:
            owners = ", ".join(var.owner.type for var in list(matches)[:5])
            raise GraphError(f"{len(matches)} variables are named {name!r} (produced by {owners})")
        if not matches:
            import difflib

            names = {var.name for op in self.operators for var in op.outputs if var.name}
            close_matches = difflib.get_close_matches(name, sorted(names.union(self.output_names)))
            hint = (
                f"; did you mean {' or '.join(map(repr, close_matches))}?" if close_matches else ""
            )
            raise GraphError(f"no variable is named {name!r}{hint}")
        return next(iter(matches))

    def with_metadata(self, **changes: Any) -> Model:
        """Return a copy of this model with updated metadata.

        Args:
            **changes: New values for the fields of `Metadata`. The other fields are kept.
        """
        metadata = replace(self.metadata or Metadata(), **{"is_valid": True, **changes})
        return Model(self.outputs, metadata=metadata, names=self.raw_output_names)

    def apply_mapping(self, mapping: Mapping[Var, Var], is_edit: bool = True) -> Model:
        """Return this model with its outputs replaced by `mapping`, the result of a `rewrite`."""
        outputs = tuple(mapping.get(var, var) for var in self.outputs)
        if outputs == self.outputs:
            return self
        if is_edit:
            return self.replace_outputs(outputs, self.raw_output_names)
        return Model(outputs, metadata=self.metadata, names=self.raw_output_names)

    def replace_outputs(self, outputs: Sequence[Var], names: Sequence[str | None]) -> Model:
        """Return a model with new outputs, whose metadata has `graph_modified` set."""
        metadata = self.metadata and replace(self.metadata, graph_modified=True)
        return Model(outputs, metadata=metadata, names=names)

    def __reduce__(self) -> tuple[Any, ...]:
        # A flat list, since pickle's recursion depth would otherwise be the graph's depth.
        indices = {var: i for i, var in enumerate(v for op in self.operators for v in op.outputs)}
        rows = [
            (op.type, [indices[var] for var in op.inputs], op.params, op.data, op.config, op.names)
            for op in self.operators
        ]
        return _from_rows, (
            rows,
            [indices[v] for v in self.outputs],
            self.raw_output_names,
            self.metadata,
        )

    def _repr_svg_(self) -> str | None:
        return NOTEBOOK_RENDERERS["svg"](self)

    def __repr__(self) -> str:
        inputs, outputs = [var.name for var in self.inputs], list(self.output_names)
        return f"<Model of {len(self.operators)} operators: {inputs} -> {outputs}>"


@picklable
def _from_rows(
    rows: list[Any], outputs: list[int], names: list[str | None], metadata: Metadata | None
) -> Model:
    variables: list[Var] = []
    for type, inputs, params, data, config, var_names in rows:
        inputs = [variables[i] for i in inputs]
        variables += Operator(
            type, inputs, params, data=data, config=config, names=var_names
        ).outputs
    return Model([variables[i] for i in outputs], metadata=metadata, names=names)


def _deduplicate_names(names: Sequence[str | None]) -> tuple[str, ...]:
    reserved = set(names)
    result: dict[str, None] = {}
    for index, name in enumerate(names):
        if not name or name in result:
            name = f"{name}_{index}" if name else f"output{index}"
            while name in reserved or name in result:
                name = f"{name}_{index}"
        result[name] = None
    return tuple(result)
