"""Serialization of a `Model` into the records of a dump."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any

from mgekit import limits
from mgekit.dtypes import DType, as_dtype
from mgekit.errors import GraphError, InputError, UnsupportedError
from mgekit.formats.mge.codec.codecs import CODECS
from mgekit.formats.mge.codec.contents import (
    TensorFactory,
    default_tensor_value_dumper,
    get_custom_param_tag,
    get_hook_dtype,
    get_tensor_value,
)
from mgekit.formats.mge.codec.context import DumpConfig, FileDumpContext
from mgekit.formats.mge.codec.loader import OPTIONAL_PARAMS, SIMPLE_WEIGHT_TYPES
from mgekit.formats.mge.codec.names import name_variables
from mgekit.formats.mge.quirks.prepare import legalize_for_dump
from mgekit.formats.mge.wire import schema, values
from mgekit.formats.mge.wire.records import Dump, Record, Records, UnknownParam
from mgekit.formats.mge.wire.values import LazyBytes, Piece
from mgekit.formats.mge.wire.writer import write_dump
from mgekit.graph.model import Model
from mgekit.graph.nodes import NO_CONFIG, Config, Operator, Var
from mgekit.graph.registry import Opaque
from mgekit.graph.shapes import MAX_RANK
from mgekit.graph.tensor import Tensor
from mgekit.operators.core.external import Payload

#: That of 1.13.0, the release that the files are tested with. It warns about later versions.
_VERSION_WORD = 101300
_MAX_INDEX_ITEMS = 6


def dump_model(
    model: Model, config: DumpConfig, spool: IO[bytes] | None, position: int = 0, depth: int = 0
) -> tuple[Dump, LazyBytes]:
    """Return one dump and its bytes. All validation errors are raised here, before writing.

    `spool` buffers the results of a `tensor_value_dumper`, since a file stores sizes before
    values. `depth` is the nesting level of the graph.
    """
    model, merged = legalize_for_dump(
        model, legacy_check_non_finite=config.compat_older_version is not None
    )
    dump = Dump(config.format, _VERSION_WORD, Records.from_rows([]), [], metadata=model.metadata)
    outputs = [op.outputs for op in model.operators]
    var_ids = dict(zip(itertools.chain.from_iterable(outputs), itertools.count()))
    dump.output_counts, dump.shapes = (
        list(map(len, outputs)),
        [var.optional_dims for var in var_ids],
    )
    dump.records, unsupported = _build_records(
        model, var_ids, _GraphDumpContext(dump, config, spool, depth)
    )
    if max(map(len, filter(None, dump.shapes)), default=0) > MAX_RANK:
        for var in (var for var in var_ids if len(var.optional_dims or ()) > MAX_RANK):
            reason = f"an output has rank {var.ndim}, but MegEngine's maximum is {MAX_RANK}"
            unsupported.append(f"{var.owner.type} ({reason})")
    if unsupported:
        reasons = "; ".join(dict.fromkeys(unsupported))
        raise UnsupportedError(f"the model cannot be saved as {config.format}: {reasons}")
    name_variables(dump, model, var_ids, config.keep_var_name, merged)
    return dump, write_dump(dump, position)


def _build_records(
    model: Model, var_ids: dict[Var, int], context: _GraphDumpContext
) -> tuple[Records, list[str]]:
    """Return a record for each operator, and the reasons why any cannot be saved.

    Operators with the same type and params share one `Record`; the other columns are passed
    separately. Creating a record for each operator makes a long chain twice as slow to save.
    """
    rows, unsupported = [], []
    tensors: list[Sequence[Any]] = []
    configs = [op.config for op in model.operators]
    shared_records: dict[Any, Record] = {}
    weights = (
        {} if context.config.tensor_value_dumper else _build_weight_records(context.config.format)
    )
    for index, op in enumerate(model.operators):
        try:
            if record := weights.get(op.type):
                tensors.append(context.dump_simple_weight(op))
            else:
                key = op.type, id(op.params), id(op.data), len(op.inputs), len(op.outputs)
                if not (record := shared_records.get(key)):
                    record = _build_record(op, context)
                    if op.data is None and op.type not in CODECS:
                        shared_records[key] = record
                tensors.append(record.tensors)
            rows.append(record)
            if op.config is not NO_CONFIG:
                configs[index] = _strip_config(op.config, context.config)
        except UnsupportedError as error:
            unsupported.append(f"{op.type} ({error})")
    inputs = [tuple(map(var_ids.__getitem__, op.inputs)) for op in model.operators]
    return Records.from_rows(rows, inputs=inputs, tensors=tensors, config=configs), unsupported


def _build_weight_records(container: str) -> dict[str, Record]:
    return {type: Record(*schema.TYPES[type].written[container]) for type in SIMPLE_WEIGHT_TYPES}


def _strip_config(op_config: Config, config: DumpConfig) -> Config:
    if not (config.keep_opr_name and config.keep_opr_priority):
        name = op_config.name if config.keep_opr_name else None
        op_config = replace(
            op_config, name=name, priority=op_config.priority * config.keep_opr_priority
        )
    if not -(2**31) <= op_config.priority < 2**31:
        raise UnsupportedError(f"the priority {op_config.priority} does not fit in 32 bits")
    if op_config.output_dtype is not None:
        _check_dtype(op_config.output_dtype)
    return op_config


def _build_record(op: Operator, context: _GraphDumpContext) -> Record:
    container = context.config.format
    entry = schema.TYPES.get(op.type)
    is_dynamic = entry is None and op.type in CODECS and not isinstance(op.data, Payload)
    if is_dynamic:
        entry = schema.TYPES["dynamic"]
    record = Record(*_get_type_identity(op, entry, container))
    context.begin_operator(op, record)
    if isinstance(op.data, Payload):
        for param in op.params:
            context.write_param(param)
        record.blobs = op.data.blobs
        for tensor in op.data.tensors:
            context.write_stored_tensor(tensor)
    elif op.type in CODECS:
        if is_dynamic:
            record.spelling = op.type
            context.write_buffer(op.type.encode())
        CODECS[op.type].dump(context, op)
    else:
        assert entry is not None
        for param in _order_params(op, entry):
            context.write_param(param)
    count = entry and entry.get_output_count(len(op.inputs), len(record.tensors), record.params)
    if isinstance(op.data, Payload) and entry and not entry.is_open:
        return record  # a legacy form, which has a different output count
    if count is None and container != "v2":
        record.names = [None] * len(op.outputs)  # in v1, only names store the output count
    elif count not in (None, len(op.outputs)):
        raise UnsupportedError(f"MegEngine expects {count} outputs, got {len(op.outputs)}")
    return record


def _get_type_identity(
    op: Operator, entry: schema.OperatorType | None, container: str
) -> tuple[int, int, str | None]:
    """The type id, opr_version and spelling to write."""
    data = op.data
    if isinstance(data, Payload):
        if data.container == container:
            return data.type_id, data.opr_version, data.spelling
        if entry is None:
            return _convert_type_id(data, container), 0, None
    elif op.type not in CODECS and (entry is None or entry.is_open):
        detail = (
            f"; {op.rules.describe_requirement(op)}"
            if isinstance(op.rules, Opaque) and data
            else ""
        )
        raise UnsupportedError(f"the operator has no serialized form{detail}")
    if entry is None or container not in entry.written:
        raise UnsupportedError(f"the container {container} has no type id for {op.type}")
    type_id, version, spelling = entry.written[container]
    return type_id, version, spelling


def _convert_type_id(data: Payload, container: str) -> int:
    """At opr_version 1, v2 stores the same fields as v1, so the spelling determines the id."""
    spelling = data.spelling or ""
    if data.opr_version == 1 and data.type_id == schema.compute_type_id(
        re.sub(r"V\d$", "", spelling)
    ):
        return data.type_id if container == "v0" else schema.compute_type_id(f"{spelling}\0")
    raise UnsupportedError(
        f"the unknown operator has no known type id in {container}; save it as {data.container}"
    )


def _order_params(op: Operator, entry: schema.OperatorType) -> list[Any]:
    params_by_table = {schema.get_param_table(param): param for param in op.params}
    result = [params_by_table.pop(table, OPTIONAL_PARAMS.get(table)) for table in entry.params]
    if (
        any(param is None for param in result)
        or not params_by_table.keys() <= OPTIONAL_PARAMS.keys()
    ):
        expected = ", ".join(table.removeprefix("param.") for table in entry.params) or "none"
        actual = ", ".join(type(param).__name__ for param in op.params) or "none"
        raise UnsupportedError(f"the params must be {expected}, got {actual}")
    if result and len(getattr(result[0], "items", ())) > _MAX_INDEX_ITEMS:
        raise UnsupportedError(
            f"MegEngine indexes at most {_MAX_INDEX_ITEMS} axes at once, got {len(result[0].items)}"
        )
    return result


class _GraphDumpContext(FileDumpContext):
    """The dump context of one graph, which is reset for each operator."""

    def __init__(self, dump: Dump, config: DumpConfig, spool: IO[bytes] | None, depth: int) -> None:
        self.config, self._dump, self._spool, self._depth = config, dump, spool, depth
        self._tensor_factory = TensorFactory()
        self._shared: dict[int, Piece | None] = {}  # by the id of a tensor's source

    def begin_operator(self, op: Operator, record: Record) -> None:
        self._op = op
        self._params: list[Any] = []
        self._blobs: list[bytes] = []
        self._tensors: list[tuple[Tensor, Piece | None]] = []
        record.params, record.blobs, record.tensors = self._params, self._blobs, self._tensors

    def dump_simple_weight(self, op: Operator) -> tuple[tuple[Tensor, Piece]]:
        """Duplicates the weight codec, through which a long chain takes 33% longer to save."""
        (tensor,) = op.tensors
        tensor = self._apply_name_options(tensor, op.type != "ImmutableTensor", keeps_name=False)
        return ((tensor, values.encode_tensor(tensor)),)

    def _apply_name_options(self, tensor: Tensor, shared: bool, keeps_name: bool) -> Tensor:
        if shared:
            self._dump.shared_tensors += 1
            keeps_name = self.config.keep_param_name
        if tensor.name is None:
            return tensor
        if not keeps_name:
            return replace(tensor, name=None)
        if shared:
            self._dump.param_names.append(tensor.name)
        return tensor

    def write_param(self, param: Any) -> None:
        if tag := get_custom_param_tag(
            type(param)
        ):  # MegEngine's union of param tables is not extensible
            self.write_buffer(tag + bytes(param))
            return
        if isinstance(param, UnknownParam):
            if not param.whole:
                raise UnsupportedError(
                    f"the unknown param {param.tag} may contain an offset, so it cannot be copied"
                )
        elif schema.get_param_table(param) not in schema.PARAM_TAGS:
            raise GraphError(
                f"param must be of a class in mgekit.params, got {type(param).__name__}"
            )
        elif isinstance(param, DType):
            _check_dtype(param)
        self._params.append(param)

    def write_dtype(self, dtype: Any) -> None:
        self.write_param(as_dtype(dtype))

    def write_buffer(self, data: bytes | memoryview) -> None:
        self._blobs.append(values.as_bytes(data, "a buffer").tobytes())

    def write_tensor(
        self, array: Any, dtype: Any = None, *, name: str | None = None, method: str | None = None
    ) -> None:
        tensor, method = self._tensor_factory.create_tensor(array, dtype, name, method)
        self.write_stored_tensor(tensor, method == "VALUE_SHARED")

    def write_stored_tensor(self, tensor: Tensor, shared: bool = False) -> None:
        _check_dtype(tensor.dtype)
        tensor = self._apply_name_options(tensor, shared, keeps_name=True)
        source: Any = tensor.source
        if self._op.tensors:
            value = self._encode_value(tensor)
        elif isinstance(source, values.StoredValue) and self.config.tensor_value_dumper is None:
            value = source.data
        else:
            if id(source) not in self._shared:
                self._shared[id(source)] = self._encode_value(tensor)
            value = self._shared[id(source)]
        self._tensors.append((tensor, value))

    def _encode_value(self, tensor: Tensor) -> Piece | None:
        hook, spool = self.config.tensor_value_dumper, self._spool
        if tensor.source is None:
            return None
        if 0 in (tensor.shape or ()):
            if self._op.tensors:
                raise UnsupportedError(f"the default value of {tensor.name!r} is empty")
            return None
        if hook is None:
            return values.encode_tensor(tensor)
        array = get_tensor_value(tensor).view(get_hook_dtype(tensor.dtype))
        data = values.as_bytes(hook(array, self._op), "the result of tensor_value_dumper")
        if not data:
            raise InputError(
                "tensor_value_dumper returned 0 bytes, which would denote a missing value"
            )
        has_default_size = len(data) == values.get_stored_size(tensor.dtype, array.shape)
        if has_default_size and data.tobytes() == default_tensor_value_dumper(array):
            return values.encode_tensor(tensor)
        assert spool is not None
        self._dump.extension.encoded_values = True
        start, size = spool.seek(0, 2), len(data)
        spool.write(data)

        def read_chunks() -> Iterator[bytes]:
            spool.seek(start)
            yield spool.read(size)

        return LazyBytes(size, read_chunks)

    def write_model(self, model: Model) -> None:
        limits.NESTING.check(self._depth + 1)
        config = replace(self.config, keep_var_name=2)
        dump, content = dump_model(model, config, self._spool, depth=self._depth + 1)
        self._dump.nested.append(dump)
        self.write_buffer(b"".join(content.chunks()))


def _check_dtype(dtype: DType) -> None:
    if dtype.type not in schema.DTYPE_CODES:
        raise UnsupportedError(
            "a dtype is unknown, because an unknown operator produces the tensor"
        )
