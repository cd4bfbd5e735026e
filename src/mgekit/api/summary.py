"""Summarizes the contents of a file, without reading tensor values or running the model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, replace
from typing import Any

from mgekit._frozen import Frozen
from mgekit.api import input_resolution
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Message, Report, format_table
from mgekit.api.tflite_summary import TFLiteSummary, summarize_tflite
from mgekit.data.input_spec import ShapesArgument
from mgekit.errors import MgekitError
from mgekit.formats.detection import FileFormat
from mgekit.graph import formatting
from mgekit.graph.formatting import (
    count_subgraph_operator_types,
    format_byte_size,
    format_shape,
    params_to_json,
    pluralize,
    truncate_text,
)
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.graph.registry import Opaque
from mgekit.graph.rewrite import walk_operators
from mgekit.operators import cost
from mgekit.operators.core.tensors import WEIGHT_TYPES

#: A long list of scalars, such as a loss history, is truncated to keep the weights visible.
_MAX_LISTED_VALUES = 8


def summary(
    source: SourceArgument,
    *,
    shapes: ShapesArgument = None,
    readings: Mapping[str, str] | None = None,
    operators: bool = False,
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> Summary | WeightsSummary | TFLiteSummary:
    """Summarize a model or a weight file, as `mgekit info` does.

    Args:
        source: A path, bytes or a `Model`.
        shapes: The input shapes at which to report shapes and costs, by input name.
        readings: As for `with_shapes`.
        operators: Whether the text has a row for each operator, rather than for each type.
        graph: The index of the graph, in a file that contains several.
        key: As for `load`.
        cipher: As for `load`.
        progress: As for `load`.

    Returns:
        A result with `parameters` and `bytes`. For a model it also has `inputs`, `outputs`,
        `operators`, `multiply_adds` and `unsupported`, and for weights `arrays` and `contents`.
    """
    model_source = ModelSource(source, key=key, cipher=cipher, graph=graph, progress=progress)
    if model_source.kind is FileFormat.TFLITE:
        return summarize_tflite(model_source)
    if model_source.is_weights:
        return _summarize_weights(model_source)
    if model_source.is_traced:
        try:
            _ = model_source.model
        except MgekitError as error:  # its weights can still be summarized
            return replace(
                _summarize_weights(model_source),
                _graph_error=str(error).removeprefix(f"{model_source.name}: "),
            )
    with model_source.prefix_errors():
        model = model_source.model
        model = input_resolution.apply_input_shapes(model, shapes, readings)
        fields = _collect_file_fields(model_source) | _collect_model_fields(model)
        fields["unsupported"] = find_unsupported_operators(model_source.models)
    if model_source.is_traced:
        weights = _summarize_weights(model_source)
        fields |= {
            key: getattr(weights, key) for key in ("kind", "arrays", "parameters", "contents")
        }
    report_class = TracedSummary if model_source.is_traced else Summary
    return report_class(**fields, _name=model_source.name, _model=model, _lists_operators=operators)


class TensorRow(Frozen):
    name: str | None
    id: str  # such as "#7", which is accepted wherever a name is
    dtype: str
    shape: tuple[int | None, ...] | None


class InputRow(TensorRow):
    has_default: bool


class OperatorRow(Frozen):
    id: str
    type: str
    name: str | None
    inputs: tuple[str, ...]
    outputs: tuple[TensorRow, ...]
    parameters: int
    multiply_adds: int | None  # None if it depends on input values


class Summary(Report):
    """A model's wrappers, inputs, outputs, operators and costs."""

    _: KW_ONLY
    kind: str
    bytes: int
    container: str | None = None
    releases: tuple[str, ...] = ()
    package: str | None = None
    cipher: str | None = None
    tests: int = 0
    graphs: int = 1
    inputs: tuple[InputRow, ...]
    outputs: tuple[TensorRow, ...]
    parameters: int
    weight_bytes: int
    multiply_adds: int
    #: For each operator type that mgekit cannot run, the reason.
    unsupported: dict[str, str]
    operators: tuple[OperatorRow, ...]
    #: The operator counts by type in loop bodies, which have no rows of their own.
    operators_in_bodies: dict[str, int]
    _name: str
    _model: Model
    _lists_operators: bool

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        for row, op in zip(fields["operators"], self._model.operators):
            row["params"] = params_to_json(op)
        return fields

    def _format_lines(self) -> Iterator[str]:
        yield from self._format_header()
        for heading, tensors in (("inputs", self.inputs), ("outputs", self.outputs)):
            yield from ("", heading.title() if tensors else f"No {heading}")
            yield from format_table(
                [_format_tensor_cells(tensor) for tensor in tensors], "<<<<", indent=2
            )
        yield ""
        yield from (
            self._format_operator_table() if self._lists_operators else self._format_type_table()
        )
        is_exact = all(row.multiply_adds is not None for row in self.operators)
        yield ""
        yield (
            f"{pluralize(len(self.operators), 'operator')}, "
            f"{pluralize(self.parameters, 'parameter')} ({format_byte_size(self.weight_bytes)}), "
            f"{'' if is_exact else 'at least '}{pluralize(self.multiply_adds, 'multiply-add')}"
        )
        if body_counts := self.operators_in_bodies:
            counts = ", ".join(
                f"{count:,} {truncate_text(op_type)}" for op_type, count in body_counts.items()
            )
            yield f"Inside its loops: {counts}"
        for op_type, reason in self.unsupported.items():
            yield f"Cannot run {truncate_text(op_type)}: {reason}"

    def _format_header(self) -> Iterator[str]:
        description = "an ONNX model" if self.kind == "onnx" else "a MegEngine graph"
        description = "a MegEngine TracedModule" if self.kind == "pickle" else description
        parts = [f"{description} ({self.container})" if self.container else description]
        parts += [format_byte_size(self.bytes)] if self.bytes else []
        if self.releases:
            span = " to ".join(dict.fromkeys([self.releases[0], self.releases[-1]]))
            parts.append(f"in the format of MegEngine {span}")
        yield f"{self._name}: {', '.join(parts)}"
        if self.kind == "onnx":
            yield "The model is shown as mgekit imports it, in MegEngine's operators."
        if self.package is not None:
            yield f"The model is in a Lite package named '{truncate_text(self.package)}'."
        if self.cipher:
            yield f"The model is encrypted with {self.cipher}."
        if self.tests:
            tests = pluralize(self.tests, "embedded test")
            yield f"The file has {tests}, which `mgekit check` runs."
        if self.graphs > 1:
            yield Message(f"The file contains {self.graphs} graphs; graph= selects one.")

    def _format_type_table(self) -> list[str]:
        groups: dict[str, list[OperatorRow]] = {}
        for row in self.operators:
            groups.setdefault(row.type, []).append(row)
        rows = [["Operator", "Count", "Parameters", "Multiply-adds"]]
        for op_type, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
            costs = [row.multiply_adds for row in group]
            parameters = sum(row.parameters for row in group)
            total = None if None in costs else sum(filter(None, costs))
            rows.append(
                [
                    truncate_text(op_type),
                    _format_count(len(group)),
                    _format_count(parameters),
                    _format_count(total),
                ]
            )
        return format_table(rows, "<>>>")

    def _format_operator_table(self) -> list[str]:
        rows = [["#", "Operator", "Inputs", "Output", "Parameters", "Multiply-adds", "Tensor name"]]
        for op, row in zip(self._model.operators, self.operators):
            if op.type in WEIGHT_TYPES:
                continue  # the rows of its consumers show a weight's shape
            inputs = " ".join(
                format_shape(var.shape) if var.owner.type in WEIGHT_TYPES else var_id
                for var, var_id in zip(op.inputs, row.inputs)
            )
            cells = [
                truncate_text(formatting.format_operator_type(op), 40),
                truncate_text(inputs, 36),
            ]
            costs = [_format_count(row.parameters), _format_count(row.multiply_adds)]
            for out in row.outputs:
                tensor = f"{out.dtype.partition('(')[0]}{format_shape(out.shape)}"
                rows.append([out.id, *cells, tensor, *costs, truncate_text(out.name or "")])
                cells = costs = ["", ""]
        return format_table(rows, "<<<<>><")


class TracedSummary(Summary):
    """A TracedModule is also a weight file, so it has the fields of a `WeightsSummary`."""

    _: KW_ONLY
    arrays: int
    contents: dict[str, Any]


def _format_tensor_cells(tensor: TensorRow) -> list[str]:
    note = "has a default value" if isinstance(tensor, InputRow) and tensor.has_default else ""
    return [truncate_text(tensor.name), tensor.dtype, format_shape(tensor.shape), note]


def _format_count(value: int | None) -> str:
    return "?" if value is None else f"{value:,}" if value else ""


def _collect_file_fields(model_source: ModelSource) -> dict[str, Any]:
    fields = {"kind": "onnx" if model_source.imported else "graph", "bytes": model_source.size}
    if (file := model_source.file) is None:
        return fields
    return fields | {
        "container": file.container,
        "releases": tuple(file.releases),
        "package": file.package.name if file.package else None,
        "cipher": file.cipher,
        "tests": file.test_count or 0,
        "graphs": file.graph_count,
    }


def _collect_model_fields(model: Model) -> dict[str, Any]:
    var_ids = formatting.assign_var_ids(model)

    def get_tensor_fields(var: Var, name: str | None) -> tuple[str | None, str, str, Any]:
        return name, var_ids[var], str(var.dtype), var.shape

    # A shared weight counts for its first consumer, so that the column sums to the total.
    variables = [var for op in walk_operators(model.operators) for var in op.outputs]
    uncounted = {var: count for var in variables if (count := cost.count_parameters(var))}
    total = sum(uncounted.values())
    operators = tuple(
        OperatorRow(
            var_ids[op.outputs[0]],
            op.type,
            op.name,
            inputs=tuple(var_ids[var] for var in op.inputs),
            outputs=tuple(TensorRow(*get_tensor_fields(var, var.name)) for var in op.outputs),
            parameters=sum(uncounted.pop(var, 0) for x in walk_operators([op]) for var in x.inputs),
            multiply_adds=cost.count_multiply_adds(op),
        )
        for op in model.operators
    )
    return {
        "inputs": tuple(
            InputRow(
                *get_tensor_fields(var, var.name),
                has_default=var.owner.tensors[0].source is not None,
            )
            for var in model.inputs
        ),
        "outputs": tuple(
            TensorRow(*get_tensor_fields(*x)) for x in zip(model.outputs, model.output_names)
        ),
        "parameters": total,
        "weight_bytes": sum(map(cost.count_stored_bytes, variables)),
        "multiply_adds": sum(row.multiply_adds or 0 for row in operators),
        "operators": operators,
        "operators_in_bodies": count_subgraph_operator_types(model.operators),
    }


def find_unsupported_operators(models: Iterable[Model]) -> dict[str, str]:
    operators = (op for model in models for op in walk_operators(model.operators))
    reasons: dict[str, dict[str, None]] = {}
    for op in operators:
        if isinstance(op.rules, Opaque):
            reasons.setdefault(op.type, {})[op.rules.describe_requirement(op)] = None
    return {op_type: "; ".join(messages) for op_type, messages in reasons.items()}


class WeightsSummary(Report):
    """The tree structure of a weight file, with each array's shape and dtype."""

    kind: str
    bytes: int
    arrays: int
    parameters: int
    #: A tree of dicts, each with `name` and `kind`, and `shape`, `value` or `children`.
    contents: dict[str, Any]
    _heading: str
    _graph_error: str = ""  # why a TracedModule's graph cannot be read

    def _format_lines(self) -> Iterator[str]:
        yield from (f"{self._heading}, {format_byte_size(self.bytes)}", "")
        yield from format_table(list(_iter_entry_rows(self.contents, 0)), "<<<")
        yield from (
            "",
            f"{pluralize(self.arrays, 'array')}, {pluralize(self.parameters, 'element')}",
        )
        if self._graph_error:
            yield f"The graph cannot be read: {self._graph_error}"
        yield "The file contains no runnable graph; `mgekit convert` converts its weights."


def _summarize_weights(model_source: ModelSource) -> WeightsSummary:
    from mgekit.formats.weights import read_weight_tree

    assert model_source.kind is not None
    root = read_weight_tree(model_source.content)
    element_counts = [array.size for _, array in root.iter_arrays() if array.ndim]
    kind, heading = (
        model_source.kind.name.lower(),
        f"{model_source.name}: {model_source.kind.value}",
    )
    return WeightsSummary(
        kind, model_source.size, len(element_counts), sum(element_counts), root.as_dict(), heading
    )


def _iter_entry_rows(entry: dict[str, Any], depth: int) -> Iterator[list[str]]:
    name = "  " * depth + (truncate_text(entry["name"]) or ("." if depth else "(the file)"))
    if "shape" in entry:
        yield [name, entry["dtype"], format_shape(entry["shape"])]
    else:
        yield [name, truncate_text(entry["kind"]), truncate_text(entry.get("value", ""))]
    children = entry.get("children", [])
    is_scalar_list = entry["kind"] in ("list", "tuple") and all(
        "value" in child for child in children
    )
    listed_children = children[:_MAX_LISTED_VALUES] if is_scalar_list else children
    for child in listed_children:
        yield from _iter_entry_rows(child, depth + 1)
    if len(listed_children) < len(children):
        yield ["  " * (depth + 1) + "...", f"{len(children) - len(listed_children):,} more", ""]
