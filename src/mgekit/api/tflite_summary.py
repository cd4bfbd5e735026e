"""Summarizes a TFLite file, which has no `Model` to describe."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from mgekit._frozen import Frozen
from mgekit.api.model_source import ModelSource
from mgekit.api.report import Report, format_table
from mgekit.formats import files
from mgekit.formats.detection import FileFormat
from mgekit.graph.formatting import format_byte_size, format_shape, pluralize, truncate_text
from mgekit.runtime import litert
from mgekit.verification.tolerances import FLOAT16_TOLERANCE, INT8_TOLERANCE, TensorPrecision


class TFLiteTensorRow(Frozen):
    name: str
    dtype: str
    shape: tuple[int | None, ...]
    #: The quantization parameters, or None.
    scale: float | None
    zero_point: int | None


class TFLiteSummary(Report):
    kind: str
    bytes: int
    inputs: tuple[TFLiteTensorRow, ...]
    outputs: tuple[TFLiteTensorRow, ...]
    #: The number of elements of the constant tensors, other than shapes and indices.
    parameters: int
    weight_bytes: int
    #: The number of operators of each type, in all subgraphs.
    operator_counts: dict[str, int]
    _name: str

    def _format_lines(self) -> Iterator[str]:
        yield f"{self._name}: {self.kind}, {format_byte_size(self.bytes)}"
        for title, rows in (("Inputs", self.inputs), ("Outputs", self.outputs)):
            yield from ("", f"{title}:")
            cells = [
                [
                    truncate_text(x.name),
                    x.dtype,
                    format_shape(x.shape),
                    f"scale {x.scale:g}, zero point {x.zero_point}" if x.scale else "",
                ]
                for x in rows
            ]
            yield from format_table(cells, "<<<<", indent=2)
        yield ""
        yield (
            f"{pluralize(sum(self.operator_counts.values()), 'operator')}, "
            f"{pluralize(self.parameters, 'parameter')} in {format_byte_size(self.weight_bytes)}:"
        )
        yield from format_table(list(self.operator_counts.items()), "<>", indent=2)


def _read_flatbuffer(source: ModelSource) -> tuple[Any, Any, Any]:
    """Return the schema's module, the file's root table, and an interpreter."""
    from mgekit.export.tflite.flatbuffer_writer import import_schema

    content = bytes(files.read_bytes(source.content))
    with source.prefix_errors():  # LiteRT verifies the FlatBuffer, and the schema's reader does not
        interpreter = litert.create_interpreter(content)
    schema = import_schema()
    return schema, schema.ModelT.InitFromPackedBuf(content), interpreter


def infer_tflite_precision(source: ModelSource) -> TensorPrecision:
    """Return the precision of the file's narrowest tensor."""
    schema, model, _ = _read_flatbuffer(source)
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors or ()]
    if any(map(_is_quantized, tensors)):
        return TensorPrecision(INT8_TOLERANCE)
    has_float16 = any(tensor.type == schema.TensorType.FLOAT16 for tensor in tensors)
    return TensorPrecision(FLOAT16_TOLERANCE) if has_float16 else TensorPrecision()


def _is_quantized(tensor: Any) -> bool:
    return getattr(tensor.quantization, "scale", None) is not None


def summarize_tflite(source: ModelSource) -> TFLiteSummary:
    schema, model, interpreter = _read_flatbuffer(source)
    inputs, outputs = litert.list_io_tensors(interpreter)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    op_types = [
        code.customCode.decode(errors="replace")
        if code.customCode
        else names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")
        for code in model.operatorCodes or ()
    ]
    counts = Counter(
        op_types[op.opcodeIndex] for graph in model.subgraphs for op in graph.operators or ()
    )
    sizes = [x.size if x.data is None else len(x.data) for x in model.buffers]
    index_types = schema.TensorType.INT32, schema.TensorType.INT64
    weights = {
        tensor.buffer: math.prod(map(int, () if tensor.shape is None else tensor.shape))
        for graph in model.subgraphs
        for tensor in graph.tensors or ()
        if sizes[tensor.buffer] and (tensor.type not in index_types or _is_quantized(tensor))
    }
    return TFLiteSummary(
        FileFormat.TFLITE.value,
        source.size,
        tuple(map(_create_row, inputs)),
        tuple(map(_create_row, outputs)),
        sum(weights.values()),
        sum(sizes[index] for index in weights),
        dict(counts.most_common()),
        source.name,
    )


def _create_row(details: dict[str, Any]) -> TFLiteTensorRow:
    scale, zero_point = details["quantization"]
    return TFLiteTensorRow(
        details["name"],
        np.dtype(details["dtype"]).name,
        litert.get_signature_shape(details),
        scale or None,
        zero_point if scale else None,
    )
