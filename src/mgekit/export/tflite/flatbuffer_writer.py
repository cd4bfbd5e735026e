"""Serialization of TFLite operators as a FlatBuffer, with LiteRT's generated schema classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.errors import UnsupportedError
from mgekit.export.tflite.operator_versions import find_min_runtime_version, get_operator_version
from mgekit.export.tflite.tflite_ir import TFLiteOperator, TFLiteTensor, sort_operators
from mgekit.graph.shapes import Dim, is_static

SIGNATURE = "serving_default"
_ALIGNMENT = 16  # the schema requires it of a buffer, but its generated Python code omits it
_MAX_WEIGHT_BYTES = 2**31 - 2**24
#: The options tables whose names cannot be derived from the operator code.
_OPTIONS = {
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    "BATCH_MATMUL": "BatchMatMul",
}
_RUNTIME_VERSION_BYTES = 16


def import_schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError:
        raise UnsupportedError(
            "writing TFLite requires the package ai-edge-litert, even with check=False; "
            "install it with `pip install 'mgekit[tflite]'`"
        ) from None
    return schema_py_generated


def serialize_model(
    inputs: Mapping[str, TFLiteTensor],
    outputs: Mapping[str, TFLiteTensor],
    assertions: Sequence[TFLiteTensor] = (),
    example_dims: Mapping[Dim, int] | None = None,
) -> bytes:
    """Return the file.

    Args:
        inputs: The inputs by name.
        outputs: The outputs by name.
        assertions: Further tensors to compute, since their operators may fail.
        example_dims: The default value of each dynamic dimension of an input. Any other is 1.
    """
    schema, operators = import_schema(), sort_operators([*assertions, *outputs.values()])
    io_tensors = [*inputs.items(), *outputs.items()]
    operands = [x for op in operators for x in (*op.inputs, *op.outputs)]
    index = {x: i for i, x in enumerate(dict.fromkeys([*(x for _, x in io_tensors), *operands]))}
    versioned_codes = {op: (op.code, get_operator_version(op)) for op in operators}
    codes = {code: i for i, code in enumerate(dict.fromkeys(versioned_codes.values()))}
    names = {x: name for name, x in io_tensors}
    used_names, arrays, tensors = set(names.values()), [], []
    for x, tensor_index in index.items():
        name = names.get(x) or x.name or (x.code or "constant").lower()
        name = f"{name[:200]};{tensor_index}" if x not in names and name in used_names else name
        used_names.add(name)
        tensors.append(_build_tensor(schema, x, name, example_dims or {}))
        if x.array is not None and x.array.size:
            arrays.append(x.array.astype(get_numpy_dtype(x.dtype), copy=False))
            tensors[-1].buffer = len(arrays)
    size = sum(array.nbytes for array in arrays)
    if size > _MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"a TFLite file holds at most {_MAX_WEIGHT_BYTES} bytes of weights, got {size}"
        )

    def build_tensor_maps(side: Mapping[str, TFLiteTensor]) -> list[Any]:
        return [
            schema.TensorMapT(name=_encode_name(name), tensorIndex=index[x])
            for name, x in side.items()
        ]

    graph = schema.SubGraphT(name="main", tensors=tensors)
    graph.inputs, graph.outputs = ([index[x] for x in side.values()] for side in (inputs, outputs))
    graph.operators = [
        _build_operator(schema, op, codes[versioned_codes[op]], index) for op in operators
    ]
    model = schema.ModelT(version=3, description="Written by mgekit", subgraphs=[graph])
    model.operatorCodes = [_build_operator_code(schema, *code) for code in codes]
    model.buffers = [schema.BufferT(), *(_AlignedBuffer(schema, array) for array in arrays)]
    model.metadata = [schema.MetadataT("min_runtime_version", len(model.buffers))]
    runtime_version = find_min_runtime_version(codes).encode().ljust(_RUNTIME_VERSION_BYTES, b"\0")
    model.buffers.append(_AlignedBuffer(schema, np.frombuffer(runtime_version, np.uint8)))
    model.signatureDefs = [
        schema.SignatureDefT(build_tensor_maps(inputs), build_tensor_maps(outputs), SIGNATURE)
    ]
    builder = flatbuffers.Builder(min(size + 512 * len(tensors) + 1024, 2**31))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


class _AlignedBuffer:
    def __init__(self, schema: Any, array: Array) -> None:
        self._schema, self._array = schema, array

    def Pack(self, builder: Any) -> int:
        data = np.ascontiguousarray(self._array).reshape(-1).view(np.uint8)
        builder.Prep(_ALIGNMENT, data.size)
        return self._schema.BufferT(data).Pack(builder)


def _encode_name(name: str) -> bytes:
    return name.encode(errors="replace")


def _get_tensor_type(schema: Any, dtype: str) -> int:
    return getattr(schema.TensorType, dtype.upper())


def _build_tensor(schema: Any, x: TFLiteTensor, name: str, example_dims: Mapping[Dim, int]) -> Any:
    tensor = schema.TensorT(
        name=_encode_name(name), type=_get_tensor_type(schema, x.dtype), hasRank=True
    )
    tensor.shape = [dim if isinstance(dim, int) else example_dims.get(dim, 1) for dim in x.shape]
    if not is_static(x.shape):
        tensor.shapeSignature = [dim if isinstance(dim, int) else -1 for dim in x.shape]
    if x.quantization and "int" in x.dtype:
        scales = np.ravel(x.quantization.scale).astype(np.float32)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scales,
            zeroPoint=np.full(len(scales), x.quantization.zero_point, np.int64),
            quantizedDimension=x.quantization.axis or 0,
        )
    return tensor


def _build_operator_code(schema: Any, code: str, version: int) -> Any:
    builtin_code = getattr(schema.BuiltinOperator, code)
    return schema.OperatorCodeT(min(builtin_code, 127), version=version, builtinCode=builtin_code)


def _build_operator(
    schema: Any, op: TFLiteOperator, code: int, index: Mapping[TFLiteTensor, int]
) -> Any:
    operator = schema.OperatorT(code, [index[x] for x in op.inputs], [index[x] for x in op.outputs])
    table = f"{_OPTIONS.get(op.code) or op.code.title().replace('_', '')}Options"
    if hasattr(schema.BuiltinOptions, table):
        options = {
            k: _get_tensor_type(schema, x) if isinstance(x, str) else x
            for k, x in op.options.items()
        }
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        operator.builtinOptions = getattr(schema, f"{table}T")(**options)
    else:
        assert not op.options, op.code
    return operator
