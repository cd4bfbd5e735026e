"""The container-independent records of a dump."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from mgekit.graph.model import Metadata
from mgekit.graph.nodes import NO_CONFIG, Config
from mgekit.graph.shapes import Shape
from mgekit.graph.tensor import Tensor
from mgekit.operators.core.external import UnknownParam as UnknownParam

MAGICS = {"v0": b"MGBS" + bytes(4), "v1": b"MGBC" + bytes(12)}
HASH_SEED = 0x4B4E74B36B5D11
#: The tags of the v2 union of tensor formats. A v1 blob counts from 0 in the same order.
FORMAT_TABLES = {
    1: ("default", "v2.DefaultTensorFormat"),
    2: ("image2d", "v2.Image2DPackedTensorFormat"),
    3: ("lowbits", "v2.LowbitsAlignedTensorFormat"),
}


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """One stored operator."""

    type_id: int
    opr_version: int = 0  # v2 only, as is the spelling
    spelling: str | None = None
    inputs: Sequence[int] = ()
    params: Sequence[Any] = ()
    #: Each tensor with its stored value: a view when reading, or a `Value` when writing.
    tensors: Sequence[tuple[Tensor, Any]] = ()
    blobs: Sequence[Any] = ()
    config: Config = NO_CONFIG
    #: One for each output, or None if a v1 file does not store the output count.
    names: Sequence[str | None] | None = None


@dataclass(eq=False, repr=False, slots=True)
class Records:
    """The operators of a dump in columnar form, with one list for each field of `Record`.

    Most processing is vectorized over a column, so most operators never need a `Record`.
    """

    type_id: list[int]
    opr_version: list[int]
    spelling: list[str | None]
    inputs: list[Sequence[int]]
    params: list[Sequence[Any]]
    tensors: list[Sequence[tuple[Tensor, Any]]]
    blobs: list[Sequence[Any]]
    config: list[Config]
    names: list[Any]

    @classmethod
    def from_rows(cls, records: Sequence[Record], **columns: list[Any]) -> Records:
        """Transpose `records`. A list in `columns` overrides that field of every record."""
        return cls(*(columns.get(name) or list(map(attrgetter(name), records)) for name in _FIELDS))

    def __len__(self) -> int:
        return len(self.type_id)

    def __getitem__(self, index: int) -> Record:
        """Return a copy of record `index`."""
        return Record(*[column[index] for column in _get_all_fields(self)])

    def append(self, record: Record) -> None:
        for column, entry in zip(_get_all_fields(self), _get_all_fields(record)):
            column.append(entry)


_FIELDS = [record_field.name for record_field in fields(Record)]
_get_all_fields = attrgetter(*_FIELDS)


@dataclass(repr=False)
class Extension:
    """mgekit's additional fields, stored as JSON in a slot that MegEngine ignores."""

    #: Whether the values were encoded by a `tensor_value_dumper`.
    encoded_values: bool = False
    #: By variable id, the original name if the file stores a placeholder or an output name.
    own_names: dict[int, str | None] = field(default_factory=dict)
    #: The output names, if MegEngine's fields cannot represent them.
    output_names: list[str | None] | None = None
    #: The ids of the variables that the last operators copy, so that an output has its own name.
    forwarded: list[int] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Dump:
    """One stored graph."""

    container: str  # "v0", "v1" or "v2"
    version: int  # the version word
    records: Records
    outputs: list[int]
    aliases: list[str] | None = None  # a name for each output
    metadata: Metadata | None = None
    extension: Extension = field(default_factory=Extension)
    #: Set by the reader, for each record. Records with equal ids have identical params.
    param_set_ids: list[int] = field(default_factory=list)
    #: The next five are only written. The shapes, one for each variable, are for viewers.
    output_counts: list[int] = field(default_factory=list)
    shapes: list[Shape | None] = field(default_factory=list)
    shared_tensors: int = 0  # a hint for MegEngine's loader
    param_names: list[str] = field(default_factory=list)
    nested: list[Dump] = field(default_factory=list)
    #: The writer sets these two. Only v0 and v1 have a hash.
    value_bytes: int = 0
    hash: int | None = None
    #: Non-fatal defects of the file, which `mgekit.check` reports.
    problems: list[str] = field(default_factory=list)
