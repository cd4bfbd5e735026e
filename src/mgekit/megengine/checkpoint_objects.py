"""Converts MegEngine's own classes in a checkpoint, in both directions."""

from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from mgekit import limits
from mgekit.errors import InputError
from mgekit.formats.detection import FileFormat, detect_format, is_traced_module_pickle
from mgekit.formats.weights import read_weight_tree
from mgekit.formats.weights.objects import ObjectReader
from mgekit.formats.weights.pickles import has_flat_state
from mgekit.formats.weights.portable_pickler import PortablePickler
from mgekit.formats.weights.unpickle import PickleRecord, unpickle_first
from mgekit.megengine.argument_errors import ArgumentValueError
from mgekit.megengine.core.tensor.dtype import QuantDtypeMeta
from mgekit.megengine.device import Device, as_device
from mgekit.megengine.qparams import QParams, QuantMode
from mgekit.megengine.serialization import UnpickledObject
from mgekit.megengine.tensor import Parameter, Tensor

_MODULE_NAMES: dict[type, str] = {
    Tensor: "megengine.tensor",
    Parameter: "megengine.tensor",
    QParams: "megengine.quantization.utils",
    QuantMode: "megengine.quantization.utils",
    QuantDtypeMeta: "megengine.core.tensor.dtype",
}
_QPARAMS_FIELDS = "mode", "dtype_meta", "scale", "zero_point"


class CheckpointPickler(PortablePickler):
    def __init__(self, file: IO[bytes], protocol: int) -> None:
        super().__init__(file, protocol, _MODULE_NAMES)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return Tensor.__reduce__(obj)
        if type(obj) is QParams:  # MegEngine's class has slots
            return QParams, tuple(getattr(obj, name) for name in _QPARAMS_FIELDS)
        return super().reducer_override(obj)


def read_checkpoint(data: memoryview, map_device: Callable[[Device], Any]) -> tuple[Any, int]:
    """Return the first object in `data`, and the number of bytes that it occupies."""
    if is_traced_module_pickle(data):
        from mgekit.megengine.traced_module.tm_reader import read_module

        return read_module(data), len(data)
    if detect_format(data) is FileFormat.PICKLE:
        root, byte_count = unpickle_first(data)
        return _CheckpointReader(len(data), map_device).read_root(root), byte_count
    tree = read_weight_tree(data)
    if tree.kind == "graph":
        raise InputError("expected a checkpoint, got a graph; open it with mgekit.load")
    if tree.array is not None:
        return np.array(tree.array), len(data)
    return {entry.name: np.array(entry.array) for entry in tree.children}, len(data)


class _CheckpointReader(ObjectReader):
    def __init__(self, byte_count: int, map_device: Callable[[Device], Any]) -> None:
        super().__init__(byte_count)
        self._map_device = map_device

    def read_instance(self, record: PickleRecord) -> Any:
        if (data := self.find_tensor_data(record)) is not None:
            return self.read_tensor(record, data)
        match record.kind:
            case "QuantMode":
                return QuantMode(*self.read_items(record.args))
            case "QuantDtypeMeta":
                return QuantDtypeMeta(*self.read_items(record.args))
            case "QParams":
                fields = self.read_fields(record.state)
                return QParams(*self.read_items(record.args or map(fields.get, _QPARAMS_FIELDS)))
        instance = self.register_value(record, UnpickledObject())
        if (module := self.read_module(record)) is None:
            return self.fill_mapping(instance, self.get_pairs(record))
        _, fields = module
        scalars = [(key, x) for key, x in fields.items() if isinstance(x, int | float | str)]
        self.fill_mapping(instance, [*self.list_module_members(fields), *scalars])
        vars(instance)["_has_flat_state"] = has_flat_state(fields)
        return instance

    def read_tensor(self, record: PickleRecord, data: PickleRecord) -> Tensor:
        array = self.read_value(data)
        if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind in "OSU":
            raise TypeError("a tensor has no numeric array")
        self.budget.charge_bytes(array.nbytes)
        fields = self.read_fields(record.state)
        name = fields.get("device", record.args[2] if len(record.args) > 2 else None)
        try:
            device = as_device(name if isinstance(name, str) else None)
        except ArgumentValueError:  # the name does not affect the value
            device = as_device(None)
        cls = Parameter if record.kind == "Parameter" else Tensor
        tensor = cls(array, device=self._map_device(device))
        qparams = self.read_value(fields.get("qparams"))
        if isinstance(qparams, QParams):
            tensor._qparams = qparams
        return tensor


def iterate_state(root: UnpickledObject) -> Iterator[tuple[str, Any]]:
    """Yield the entries of a pickled module's state dict. Modules may be shared or cyclic."""
    pending: list[tuple[str, UnpickledObject, tuple[int, ...]]] = [("", root, ())]
    visit_count = 0
    while pending:
        prefix, module, ancestor_ids = pending.pop()
        ancestor_ids += (id(module),)
        visit_count += len(module)
        limits.PICKLE_STEPS.check(visit_count)
        is_flat = vars(module).get("_has_flat_state")
        for key, member in dict.items(module):
            if isinstance(member, Tensor):
                yield f"{prefix}{key}", member.numpy().reshape(-1) if is_flat else member.numpy()
        pending += [
            (f"{prefix}{key}.", member, ancestor_ids)
            for key, member in reversed(dict.items(module))
            if isinstance(member, UnpickledObject) and id(member) not in ancestor_ids
        ]
