"""Deserialization of the records of a dump into a `Model`."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, cast

from mgekit import limits, params
from mgekit.dtypes import Array, DType
from mgekit.errors import FormatError, GraphError, MgekitError, UnsupportedError
from mgekit.formats.detection import CONTAINERS, detect_format
from mgekit.formats.mapped import detach_view
from mgekit.formats.mge.codec import numbering
from mgekit.formats.mge.codec.codecs import CODECS, find_dynamic_codec, find_stored_type
from mgekit.formats.mge.codec.contents import (
    apply_tensor_modifier,
    call_user_hook,
    check_stored_size,
    get_custom_param_tag,
    get_tensor_value,
    load_value_with_hook,
)
from mgekit.formats.mge.codec.context import FileLoadContext, LoadConfig, Loader
from mgekit.formats.mge.wire import legacy, schema
from mgekit.formats.mge.wire.flat import Budget, decode_utf8
from mgekit.formats.mge.wire.reader import read_dump
from mgekit.formats.mge.wire.records import Dump, Record
from mgekit.graph.formatting import pluralize
from mgekit.graph.inference_cache import Signature, get_output_types, get_signature, is_reusable
from mgekit.graph.model import Model
from mgekit.graph.nodes import (
    Config,
    InferredType,
    Operator,
    Var,
    create_inferred_outputs,
    record_value_reads,
    serials,
)
from mgekit.graph.registry import Opaque, get_rules, load_all_rules
from mgekit.graph.shapes import to_static_shape
from mgekit.graph.tensor import Tensor
from mgekit.operators.core.external import Payload

#: Params that a file may omit, and that an operator built in Python need not have.
OPTIONAL_PARAMS = {
    "param.Empty": params.Empty(),
    "param.ExecutionPolicy": params.ExecutionPolicy(),
}
_OPTIONAL_CLASSES = (params.Empty, params.ExecutionPolicy)
#: An operator's type and params, and the inferred type and the signature of each output.
type _InferredOperator = tuple[str, tuple[Any, ...], list[InferredType], list[Signature]]
_NO_OUTPUTS_MESSAGE = "the operator has no outputs, expected at least one"
_ONE_OUTPUT = [[{}, {"plus": 1}]]
#: The weight operators that store exactly one tensor and no params, as nearly all do.
SIMPLE_WEIGHT_TYPES = ("ImmutableTensor", "SharedDeviceTensor")


def load_dump(dump: Dump, config: LoadConfig, budget: Budget, depth: int = 0) -> Model:
    """Build the model, consuming `dump.records`. `depth` is the nesting level of the graph."""
    if dump.extension.encoded_values and config.tensor_value_loader is None:
        raise FormatError(
            "the tensor values were written through a tensor_value_dumper; "
            "pass the matching tensor_value_loader to mgekit.load"
        )
    return _GraphLoader(dump, config, budget, depth).load_model()


def get_implied_name(var: Var) -> str | None:
    """The name of `var` if the file stores none: that of its tensor."""
    tensors = var.owner.tensors
    return tensors[var.index].name if tensors else None


def _get_unknown_type_name(record: Record) -> str:
    spelling = record.spelling or ""
    if not (spelling.isascii() and spelling.replace("::", "_").isidentifier()):
        spelling = "Unknown"
    elif (
        spelling not in load_all_rules() and spelling not in schema.TYPES and spelling not in CODECS
    ):
        return spelling
    version = f"_version{record.opr_version}" if record.opr_version > 2 else ""
    return f"{spelling}_{record.type_id:#018x}{version}"


def _validate_params(entry: schema.OperatorType, stored_params: Sequence[Any]) -> list[Any]:
    if entry.name == "CheckNonFinite" and params.Empty() in stored_params[:1]:
        return [params.CheckNonFinite()]
    result = []
    for index, table in enumerate(entry.params):
        param = stored_params[index] if index < len(stored_params) else OPTIONAL_PARAMS.get(table)
        if schema.get_param_table(param) != table:
            actual = "none" if param is None else type(param).__name__
            raise FormatError(f"param {index} must be {table.removeprefix('param.')}, got {actual}")
        result.append(param)
    return result


class _GraphLoader:
    def __init__(self, dump: Dump, config: LoadConfig, budget: Budget, depth: int) -> None:
        self.dump, self.config, self.budget, self.depth = dump, config, budget, depth
        records = dump.records
        self.types = list(
            map(functools.cache(find_stored_type), records.type_id, records.opr_version)
        )
        self.releases = legacy.find_candidate_releases(
            dump.container, dump.version, dump.metadata is not None
        )
        has_hooks = config.tensor_value_loader or config.tensor_modifier
        self.simple_weight_types = () if has_hooks else SIMPLE_WEIGHT_TYPES
        self.variables: list[Var] = []
        self.signatures: list[Signature] = []  # one for each variable
        self.stored_names: list[str | None] = []
        self.loaders: dict[str, Loader | None] = {}
        #: The params and the output count, by operator type, param set and input count.
        self.validated_params: dict[Hashable, tuple[tuple[Any, ...], int]] = {}
        #: By the attributes of a record and the signatures of its inputs.
        self.inferred_operators: dict[Hashable, _InferredOperator] = {}
        self.read_inputs: set[Var] = set()  # whose values the current operator has read
        self.shared: dict[Any, Any] = {}  # decoded values, by the view of their stored bytes

    def locate_error(self, index: int, error: MgekitError) -> MgekitError:
        entry = self.types[index]
        name = _get_unknown_type_name(self.dump.records[index]) if entry is None else entry.name
        error_type = UnsupportedError if isinstance(error, UnsupportedError) else FormatError
        return error_type(f"operator {index} ({name}): {error}")

    def add_operators(self) -> None:
        dump, records = self.dump, self.dump.records
        variables, signatures = self.variables, self.signatures
        # Maps the index of a record that only forwards a variable to that variable's id.
        forwarded = dict(zip(range(len(records))[::-1], dump.extension.forwarded[::-1]))
        own_names, counts = dump.extension.own_names, self.infer_output_counts()
        dtypes = [config.output_dtype for config in records.config]
        attribute_keys = zip(
            records.type_id, records.opr_version, dump.param_set_ids, dtypes, counts
        )
        columns = attribute_keys, records.inputs, records.config, records.names, counts
        try:
            for index, (attributes, input_ids, config, stored, count) in enumerate(zip(*columns)):
                stored = stored or (None if count is None else (None,) * count)
                names: Any = self.restore_names(stored) if own_names else stored
                if index in forwarded:
                    outputs = self.forward_variable(forwarded[index], count)
                elif input_ids:
                    try:
                        inputs = tuple([variables[i] for i in input_ids])
                    except IndexError:
                        raise _create_undefined_input_error(max(input_ids)) from None
                    key = attributes, *[signatures[i] for i in input_ids]
                    if inferred := self.inferred_operators.get(key):
                        op_type, op_params, output_types, output_signatures = inferred
                        outputs = create_inferred_outputs(
                            op_type, inputs, op_params, None, config, names, output_types
                        )
                        signatures += output_signatures
                    else:
                        outputs = self.infer_operator(index, key, inputs, names, count)
                else:
                    outputs = self.load_simple_weight(index, config, names)
                    outputs = outputs or self.infer_operator(index, (index,), (), names, count)
                variables += outputs
                # Releasing records early reduces peak memory and garbage collection time.
                records.inputs[index] = records.tensors[index] = ()
                self.stored_names += stored or [None] * len(outputs)
        except MgekitError as error:
            raise self.locate_error(index, error) from error.__cause__

    def forward_variable(self, var_id: int, count: int | None) -> tuple[Var, ...]:
        if var_id >= len(self.variables):
            raise _create_undefined_input_error(var_id)
        self.signatures.append(self.signatures[var_id])
        return _validate_output_count([self.variables[var_id]], count)

    def load_simple_weight(self, index: int, config: Config, names: Any) -> tuple[Var, ...]:
        """Build a valid weight that has one tensor, or return () for any other record.

        This duplicates the weight codec, through which a network takes 33% longer to load.
        """
        entry, stored = self.types[index], self.dump.records.tensors[index]
        if entry is None or entry.name not in self.simple_weight_types or names is None:
            return ()
        if not len(stored) == len(names) == 1 or (tensor := stored[0][0]).source is None:
            return ()
        output_types, names = [(tensor.dtype, tensor.shape, tensor)], (names[0] or tensor.name,)
        outputs = create_inferred_outputs(
            entry.name, (), (), (tensor,), config, names, output_types
        )
        self.signatures.append(get_signature(outputs[0]))
        return outputs

    def infer_operator(
        self, index: int, key: Any, inputs: tuple[Var, ...], names: Any, count: int | None
    ) -> tuple[Var, ...]:
        """Build record `index` with full inference, and store the result for equal keys."""
        self.read_inputs.clear()
        entry = self.types[index]
        if entry is None or entry.is_open or entry.name in CODECS:
            outputs = self.build_open_operator(entry, index, list(inputs), names)
            op = None
        else:
            outputs, op = self.build_regular_operator(entry, index, inputs, names)
        outputs = _validate_output_count(outputs, count)
        signatures = [get_signature(var) for var in outputs]
        self.signatures += signatures
        if op and op.rules.pure and is_reusable(inputs, key[1:], outputs, self.read_inputs):
            self.inferred_operators[key] = op.type, op.params, get_output_types(op), signatures
        else:  # inference may have given an input symbols for its unknown elements
            for input_id in self.dump.records.inputs[index]:
                self.signatures[input_id] = get_signature(self.variables[input_id])
        return outputs

    def load_model(self) -> Model:
        dump = self.dump
        with record_value_reads() as self.read_inputs:
            self.add_operators()
        if max(dump.outputs) >= len(self.variables):
            raise FormatError(
                f"the file is damaged: output variable {max(dump.outputs)} has no producer"
            )
        outputs = [self.variables[number] for number in dump.outputs]
        names = dump.extension.output_names or dump.aliases
        names = names or [self.stored_names[n] or self.variables[n].name for n in dump.outputs]
        try:
            return Model(outputs, metadata=dump.metadata, names=names)
        except GraphError as error:
            raise FormatError(f"the file is damaged: {error}") from None

    def restore_names(self, stored: Sequence[str | None] | None) -> Sequence[str | None] | None:
        own_names = self.dump.extension.own_names
        if stored is None or not own_names:
            return stored
        return [own_names.get(n, name) for n, name in enumerate(stored, len(self.variables))]

    def infer_output_counts(self) -> Sequence[int | None]:
        """The output count of each record, or None if its loader determines it."""
        stored_names = self.dump.records.names
        if None not in stored_names:
            return list(map(len, stored_names))
        eras = legacy.get_output_conventions(self.dump.container, self.releases)
        changed = {"BatchNorm", "CheckNonFinite"}
        if not any(entry and entry.name in changed for entry in self.types):
            eras = eras[:1]
        candidates: list[list[int | None]] = []
        for era in eras:
            candidate = [self.infer_output_count(index, era) for index in range(len(self.types))]
            if candidate not in candidates:
                candidates.append(candidate)
        open_ended = [index for index, count in enumerate(candidates[0]) if count is None]
        if len(candidates) == 1 and all(self.has_loader(index) for index in open_ended):
            return candidates[0]
        for candidate in candidates:
            solutions = numbering.solve_output_counts(self.dump, candidate)
            if len(solutions) > 1:
                raise numbering.create_ambiguous_counts_error()
            if solutions:
                pairs = enumerate(zip(candidate, solutions[0]))
                return [old if self.has_loader(index) else new for index, (old, new) in pairs]
        if open_ended:
            raise numbering.create_inconsistent_counts_error()
        return candidates[0]  # dead operators are harmless, and building reports any other error

    def infer_output_count(self, index: int, era: str) -> int | None:
        entry, names = self.types[index], self.dump.records.names[index]
        if names is not None:
            return len(names)
        if entry is None:
            return None
        if entry.outputs == _ONE_OUTPUT:
            return 1
        record = self.dump.records[index]
        try:
            op_params = _validate_params(entry, record.params)
            count = entry.get_output_count(len(record.inputs), len(record.tensors), op_params)
            if count is None:
                return None
            if not 0 < count <= 8 + len(record.inputs) + len(record.tensors):
                raise FormatError(f"the params imply an invalid count of {count} outputs")
        except MgekitError as error:
            raise self.locate_error(index, error) from None
        return legacy.get_legacy_output_count(entry.name, record, count, era)

    def has_loader(self, index: int) -> bool:
        entry = self.types[index]
        if entry is None or entry.name != "dynamic":
            return entry is not None and entry.name in CODECS
        try:
            return self.find_dynamic_loader(self.dump.records[index]) is not None
        except MgekitError as error:
            raise self.locate_error(index, error) from error.__cause__

    def find_dynamic_loader(self, record: Record) -> Loader | None:
        """Return the loader of a dynamic operator, or None to keep the operator opaque."""
        if not record.blobs:
            raise FormatError("the dynamic operator has no loader id in its first blob")
        name, maker = decode_utf8(record.blobs[0]), self.config.opr_loader_maker
        if name not in self.loaders:
            if codec := find_dynamic_codec(name):
                self.loaders[name] = codec.load
            elif maker is not None:
                self.loaders[name] = call_user_hook(
                    f"opr_loader_maker({name[:200]!r})", maker, name
                )
            else:
                raise UnsupportedError(
                    f"the loader {name[:200]!r} is not registered; import the package that "
                    "registers it, or pass an opr_loader_maker to mgekit.load"
                )
        return self.loaders[name]

    def build_regular_operator(
        self, entry: schema.OperatorType, index: int, inputs: tuple[Var, ...], names: Any
    ) -> tuple[Sequence[Var], Operator | None]:
        """Return the record's outputs, and its operator unless a legacy record was upgraded."""
        if not names:
            raise FormatError(_NO_OUTPUTS_MESSAGE)
        key = entry.name, self.dump.param_set_ids[index], len(inputs)
        if key not in self.validated_params:
            stored = tuple(_validate_params(entry, self.dump.records.params[index]))
            self.validated_params[key] = stored, entry.get_output_count(len(inputs), 0, stored) or 0
        (op_params, count), config = self.validated_params[key], self.dump.records.config[index]
        if outputs := legacy.upgrade_record(entry.name, inputs, op_params, config, names, count):
            return outputs, None
        if count != len(names):
            raise FormatError(f"the operator has {count} outputs, but the file lists {len(names)}")
        op = Operator(entry.name, inputs, op_params, config=config, names=names)
        return op.outputs, op

    def build_open_operator(
        self, entry: schema.OperatorType | None, index: int, inputs: list[Var], names: Any
    ) -> Sequence[Var]:
        """Build a record that the schema does not describe: by its loader, or else as opaque."""
        record = self.dump.records[index]
        if entry is not None and entry.name in CODECS:
            return self.run_loader(
                CODECS[entry.name].load, _RecordLoadContext(self, record, names), inputs
            )
        if (
            entry is not None
            and entry.name == "dynamic"
            and (load := self.find_dynamic_loader(record))
        ):
            context = _RecordLoadContext(self, record, names)
            context.read_shared_buffer()  # the loader id
            return self.run_loader(load, context, inputs)
        if not names:
            raise FormatError(_NO_OUTPUTS_MESSAGE)
        type = _get_unknown_type_name(record) if entry is None else entry.name
        if not isinstance(get_rules(type), Opaque):
            raise UnsupportedError(f"MegEngine has no serialized form of {type}")
        if record.type_id in schema.OPEN_IDS:  # saving may duplicate the values that it shares
            self.budget.charge_bytes(sum(len(data or b"") for _, data in record.tensors))
        tensors = tuple(self.apply_tensor_hooks(*stored) for stored in record.tensors)
        identity = self.dump.container, record.type_id, record.opr_version, record.spelling
        data = Payload(*identity, tuple(map(bytes, record.blobs)), tensors)
        op = Operator(type, inputs, record.params, data=data, config=record.config, names=names)
        return op.outputs

    def run_loader(
        self, load: Loader, context: _RecordLoadContext, inputs: list[Var]
    ) -> Sequence[Var]:
        since = next(serials)
        result = call_user_hook("the operator's loader", load, context, inputs)
        outputs = [result] if isinstance(result, Var) else result
        if not isinstance(outputs, list | tuple) or not all(isinstance(v, Var) for v in outputs):
            raise FormatError(
                f"the loader returned {type(result).__name__}, not a list of variables"
            )
        if len(outputs) != len(context.names or outputs):
            return outputs  # the caller reports the mismatch
        if context._record.type_id in schema.OPEN_IDS:
            context.check_finished()
        op = outputs[0].owner if outputs else None
        if op is None or op.serial < since or op.outputs != tuple(outputs) or op.rules.is_input:
            return outputs
        stored = context.names or [None] * len(outputs)
        names = tuple(
            name or get_implied_name(var) or var.name for name, var in zip(stored, outputs)
        )
        config = context.op_config
        if config.output_dtype is None and op.config.output_dtype is not None:
            config = replace(config, output_dtype=op.config.output_dtype)
        if names == op.names and config == op.config:
            return outputs
        return op.copy(names=names, config=config).outputs

    def apply_tensor_hooks(
        self, tensor: Tensor, data: memoryview | None, name: str | None = None
    ) -> Tensor:
        """Apply the load hooks to `tensor`. `name` is that of its variable."""
        hook, modifier = self.config.tensor_value_loader, self.config.tensor_modifier
        if data is not None and (hook or tensor.source is None):
            if tensor.shape is None:
                raise FormatError(f"a tensor has {len(data):,} bytes of data but no shape")
            dtype, shape = tensor.dtype, to_static_shape(tensor.shape)
            if hook is None:
                check_stored_size(data, dtype, shape)
            else:
                tensor = self.share_value(
                    tensor, data, lambda: load_value_with_hook(hook, data, dtype, shape)
                )
        return (
            tensor
            if modifier is None
            else apply_tensor_modifier(modifier, tensor, tensor.name or name or "")
        )

    def share_value(self, tensor: Tensor, data: memoryview, source: Callable[[], Any]) -> Tensor:
        """Set the value of `tensor`. `source` is called once for tensors that share `data`."""
        key = id(data), id(tensor.dtype), tensor.shape
        if key not in self.shared:
            self.shared[key] = source()
        return replace(tensor, source=self.shared[key])


def _create_undefined_input_error(var_id: int) -> FormatError:
    return FormatError(f"an input uses variable {var_id} before its definition")


def _validate_output_count(outputs: Sequence[Var], count: int | None) -> tuple[Var, ...]:
    if not outputs or count not in (None, len(outputs)):
        raise FormatError(f"the operator has {len(outputs)} outputs, but the file lists {count}")
    return tuple(outputs)


class _RecordLoadContext(FileLoadContext):
    """The load context of one record."""

    def __init__(
        self, loader: _GraphLoader, record: Record, names: Sequence[str | None] | None
    ) -> None:
        self._loader, self._record = loader, record
        self._params = list(record.params[::-1])
        self._blobs = list(record.blobs[::-1])
        self._tensors = list(record.tensors[::-1])
        self.version, self.config = record.opr_version, loader.config
        self.names, self.op_config = names, record.config

    def check_finished(self) -> None:
        params = [param for param in self._params if type(param) not in _OPTIONAL_CLASSES]
        remaining = {"param": params, "buffer": self._blobs, "tensor": self._tensors}
        if unread := [pluralize(len(items), noun) for noun, items in remaining.items() if items]:
            raise FormatError(f"the loader left {' and '.join(unread)} unread")

    def count_unread_items(self) -> tuple[int, int, int]:
        return len(self._params), len(self._blobs), len(self._tensors)

    def read_param[P](self, cls: type[P]) -> P:
        if tag := get_custom_param_tag(cls):
            data, struct_type = _pop_item(self._blobs, f"param {cls.__name__}"), cast(Any, cls)
            if data[:4] != tag or len(data) != 4 + ctypes.sizeof(struct_type):
                raise FormatError(
                    f"expected the param {cls.__name__}, with the tag {struct_type.TAG:#x}"
                )
            return struct_type.from_buffer_copy(data[4:])
        param = _pop_item(self._params, f"param {cls.__name__}")
        if type(param) is not cls:
            raise FormatError(f"expected the param {cls.__name__}, not {type(param).__name__}")
        return param

    def read_dtype(self) -> DType:
        return self.read_param(DType)

    def read_shared_buffer(self) -> memoryview:
        return detach_view(_pop_item(self._blobs, "buffer"))

    def read_stored_tensor(self) -> Tensor:
        tensor, data = _pop_item(self._tensors, "tensor")
        if self._record.type_id in schema.OPEN_IDS:
            if tensor.source is not None and self.config.tensor_value_loader is None:
                tensor = self._loader.share_value(tensor, data, lambda: tensor.array)
            return self._loader.apply_tensor_hooks(tensor, data)
        names = self.names or ()
        position = len(self._record.tensors) - len(self._tensors) - 1
        return self._loader.apply_tensor_hooks(
            tensor, data, names[position] if position < len(names) else None
        )

    def read_tensor(self) -> Array:
        return get_tensor_value(self.read_stored_tensor())

    def read_model(self) -> Model:
        budget, depth = self._loader.budget, self._loader.depth + 1
        limits.NESTING.check(depth)
        data = self.read_shared_buffer()
        container = CONTAINERS.get(detect_format(data))
        if container is None:
            raise FormatError("the nested graph is damaged: expected a v0, v1 or v2 container")
        budget.bytes += len(data)  # refund the buffer, since its contents are charged again
        return load_dump(read_dump(data, 0, container, budget), self.config, budget, depth)


def _pop_item(items: list[Any], description: str) -> Any:
    if not items:
        raise FormatError(f"the loader reads past the record, which has no further {description}")
    return items.pop()
