"""A model as nodes and edges, without weights and shape arithmetic, and collapsed by module."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from mgekit.graph import formatting
from mgekit.graph.formatting import (
    count_subgraph_operator_types,
    format_shape,
    params_to_json,
    truncate_text,
)
from mgekit.graph.model import Model
from mgekit.graph.nodes import Operator, Var
from mgekit.operators import cost
from mgekit.operators.core.tensors import WEIGHT_TYPES

#: The category of a node, which selects its colour, by substrings of its operator's type.
_CATEGORIES = {
    "product": ("Conv", "MatrixMul", "Dot", "Local", "RNN", "LSTM", "Attn"),
    "pooling": ("Pooling", "Reduce", "Resize", "Warp", "Remap", "ROI"),
    "norm": ("Norm", "Softmax", "LRN"),
    "elementwise": ("Elemwise", "PowC", "TypeCvt", "Where"),
    "weight": WEIGHT_TYPES,
}
_MAX_LISTED_TENSORS = 50
#: A module of up to this many operators fits on a screen or two, and is not collapsed.
_MAX_EXPANDED_OPERATORS = 24
_MAX_MODULE_DEPTH = 32


@dataclass(frozen=True)
class DiagramNode:
    """A node of a diagram. Its strings are printable, but not escaped for any format."""

    category: str
    lines: list[str]  # the first is the heading
    details: list[tuple[str, str]]
    subdiagram: Diagram | None = None  # the contents of a collapsed module


@dataclass(frozen=True)
class Diagram:
    title: str
    nodes: list[DiagramNode]
    edges: list[tuple[int, int]]

    @property
    def element_count(self) -> int:
        return len(self.nodes) + len(self.edges)

    def iterate_diagrams(self) -> Iterator[Diagram]:
        """Yield this diagram, and then those of all its collapsed modules."""
        yield self
        for node in self.nodes:
            if node.subdiagram:
                yield from node.subdiagram.iterate_diagrams()


def build_diagram(
    model: Model, title: str, everything: bool = False, flat: bool = False
) -> Diagram:
    """Build the diagram. A large model is collapsed by module, unless `flat` or `everything`."""
    visible = list(model.operators) if everything else _find_data_operators(model)
    visible.sort(key=lambda op: not op.rules.is_input)
    return _DiagramBuilder(model, visible, collapses_modules=not (everything or flat)).build_level(
        title, visible, 0
    )


class _DiagramBuilder:
    def __init__(self, model: Model, visible: list[Operator], collapses_modules: bool) -> None:
        self.model, self.visible = model, set(visible)
        self.tensor_ids, self.main_outputs = (
            formatting.assign_var_ids(model),
            formatting.find_main_outputs(model),
        )
        self.paths = (
            _infer_module_paths(visible, self.main_outputs)
            if collapses_modules
            else dict.fromkeys(visible, ())
        )
        self.uses = Counter([*(var for op in visible for var in op.inputs), *model.outputs])

    def build_level(self, title: str, operators: list[Operator], depth: int) -> Diagram:
        """Build the diagram of `operators`, whose module paths share `depth` leading parts."""
        inputs, exported = self._find_boundary(operators)
        nodes = [self._build_port_node("input", var, var.name) for var in inputs]
        node_indices = {var: index for index, var in enumerate(inputs)}
        edges = []
        for group, level in self._group_by_module(operators, depth):
            sources = [
                node_indices[var] for op in group for var in op.inputs if var in node_indices
            ]
            edges += [(source, len(nodes)) for source in sources]
            node_indices |= {var: len(nodes) for op in group for var in op.outputs}
            nodes.append(
                self._build_module_node(group, level)
                if len(group) > 1
                else self._build_operator_node(group[0])
            )
        outputs = zip(self.model.outputs, self.model.output_names)
        for var, name in [(var, var.name) for var in exported] if depth else outputs:
            edges.append((node_indices[var], len(nodes)))
            nodes.append(self._build_port_node("output", var, name))
        return Diagram(formatting.escape_unprintable(title), nodes, list(dict.fromkeys(edges)))

    def _find_boundary(self, operators: list[Operator]) -> tuple[list[Var], list[Var]]:
        """Return the tensors that `operators` consume from other nodes, and those they export."""
        members = set(operators)
        uses = Counter(var for op in operators for var in op.inputs)
        inputs = [var for var in uses if var.owner in self.visible and var.owner not in members]
        return inputs, [var for op in operators for var in op.outputs if self.uses[var] > uses[var]]

    def _group_by_module(
        self, operators: list[Operator], depth: int
    ) -> list[tuple[list[Operator], int]]:
        """Return the operators of each node, with the depth of its module.

        A node contains only consecutive operators, so a module that is called twice gets two
        nodes, and the diagram stays acyclic.
        """
        if len(operators) <= _MAX_EXPANDED_OPERATORS:
            return [([op], depth) for op in operators]
        groups = []
        for name, run in groupby(operators, key=lambda op: self.paths[op][depth : depth + 1]):
            members = list(run)
            groups += [members] if name else [[op] for op in members]
        large = [group for group in groups if len(group) > 1]
        # A single module with most of the operators would hide the structure, so expand it.
        if len(large) == 1 and len(large[0]) > 0.8 * len(operators):
            subgroups = self._group_by_module(large[0], depth + 1)
            return [
                x for group in groups for x in (subgroups if len(group) > 1 else [(group, depth)])
            ]
        return [(group, depth + 1) for group in groups]

    def _build_module_node(self, operators: list[Operator], depth: int) -> DiagramNode:
        name = ".".join(self.paths[operators[0]][:depth])
        inputs, exported = self._find_boundary(operators)
        details = [("module", truncate_text(name, 500))]
        details += self._describe_tensors("input", inputs) + self._describe_tensors(
            "output", exported
        )
        if count := sum(cost.count_multiply_adds(op) or 0 for op in operators):
            details.append(("multiply-adds", f"{count:,}"))
        details += _format_type_counts(Counter(map(formatting.format_operator_type, operators)))
        lines = [
            name,
            formatting.pluralize(len(operators), "operator"),
            *map(_format_output_shape, exported[-1:]),
        ]
        inside = self.build_level(name, operators, depth)
        return DiagramNode("module", [truncate_text(line, 40) for line in lines], details, inside)

    def _build_port_node(self, role: str, var: Var, name: str | None) -> DiagramNode:
        name = name or self.tensor_ids[var]
        details = [(role, truncate_text(name, 500)), *self._describe_tensors("tensor", [var])]
        return DiagramNode("port", [truncate_text(name, 32), _format_type(var)], details)

    def _describe_tensors(self, role: str, variables: Sequence[Var]) -> list[tuple[str, str]]:
        return [
            (role, _format_tensor(var, self.tensor_ids)) for var in variables[:_MAX_LISTED_TENSORS]
        ]

    def _build_operator_node(self, op: Operator) -> DiagramNode:
        details = [("operator", f"{self.tensor_ids[op.outputs[0]]} {truncate_text(op.type)}")]
        details += [("name", truncate_text(op.name, 500))] if op.name else []
        details += self._describe_tensors("input", op.inputs) + self._describe_tensors(
            "output", op.outputs
        )
        if count := cost.count_multiply_adds(op):
            details.append(("multiply-adds", f"{count:,}"))
        details += [(name, truncate_text(value, 200)) for name, value in params_to_json(op).items()]
        details += _format_type_counts(count_subgraph_operator_types([op]))
        if op.rules.is_input:
            return DiagramNode(
                "port", [truncate_text(op.output.name, 32), _format_type(op.output)], details
            )

        hidden = [var for var in op.inputs if var.owner not in self.visible]
        notes = list(dict.fromkeys(_format_constant(var) for var in hidden if var.dtype != "int32"))
        if (stride := getattr(op.param, "stride_h", 1) if op.params else 1) != 1:
            notes.append(f"stride {stride}")
        lines = [
            formatting.format_operator_type(op).removeprefix("Elemwise "),
            " ".join(notes),
            _format_output_shape(self.main_outputs[op]),
        ]
        categories = (
            name for name, parts in _CATEGORIES.items() if any(p in op.type for p in parts)
        )
        return DiagramNode(
            next(categories, "other"), [truncate_text(x, 40) for x in lines if x], details
        )


def _infer_module_paths(
    operators: list[Operator], main_outputs: dict[Operator, Var]
) -> dict[Operator, tuple[str, ...]]:
    """Map each operator to the module path in its dotted name, or else to its successor's."""
    paths: dict[Operator, tuple[str, ...]] = {}
    path: tuple[str, ...] = ()
    for op in reversed(operators):
        # MegEngine's automatic names are expressions, with brackets.
        names = [name for name in (op.name, main_outputs[op].name) if name and "(" not in name]
        if names:
            path = tuple(max((name.split(".") for name in names), key=len)[:-1][:_MAX_MODULE_DEPTH])
        paths[op] = () if op.rules.is_input else path
    return paths


def _find_data_operators(model: Model) -> list[Operator]:
    """Return the operators that depend on the inputs' values, not only on shapes or weights."""
    data_operators: dict[Operator, None] = {}
    output_operators = {var.owner for var in model.outputs}
    for op in model.operators:
        depends_on_data = op.type != "GetVarShape" and any(
            var.owner in data_operators for var in op.inputs
        )
        if depends_on_data or op in output_operators or not op.rules.pure:
            data_operators[op] = None
    # Remove the operators that only feed shape arithmetic.
    needed = output_operators | {var.owner for var in model.inputs}
    for op in reversed(data_operators):
        if op in needed:
            needed.update(var.owner for var in op.inputs)
    return [op for op in data_operators if op in needed]


def _format_type_counts(types: Mapping[str, int]) -> list[tuple[str, str]]:
    summary = ", ".join(f"{count:,} {name}" for name, count in types.items())
    return [("contains", truncate_text(summary, 1000))] if types else []


def _format_output_shape(var: Var) -> str:
    return f"\N{RIGHTWARDS ARROW} {format_shape(var.shape)}"


def _format_type(var: Var) -> str:
    return f"{var.dtype.name} {format_shape(var.shape)}"


def _format_constant(var: Var) -> str:
    if var.shape == (1,) and var.is_known and var.dtype.storage_name == "float32":
        return f"{var.value.item():.4g}"  # type: ignore[union-attr]
    return format_shape(var.shape)


def _format_tensor(var: Var, tensor_ids: dict[Var, str]) -> str:
    words = [tensor_ids[var], str(var.dtype), format_shape(var.shape)]
    if var.is_known and var.dtype.is_integer and var.ndim == 1 and int(var.dims[0]) <= 8:
        words.append(f"= {var.value.tolist()}")  # type: ignore[union-attr]
    return " ".join(words + ([truncate_text(var.name, 200)] if var.name else []))
