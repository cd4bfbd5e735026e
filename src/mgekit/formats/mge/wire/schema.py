"""MegEngine's tables and operator types, as scripts/derive_schema.py condensed them."""

import functools
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from mgekit import params
from mgekit.dtypes import DType
from mgekit.errors import GraphError

with open(os.path.join(os.path.dirname(__file__), "schema.json"), "rb") as _file:
    _SCHEMA = json.load(_file)

#: For each table, its fields as (name, slot, field type, default).
TABLES: dict[str, list[list[Any]]] = _SCHEMA["tables"]
#: For each struct, its `struct` format and its alignment.
STRUCTS: dict[str, list[Any]] = _SCHEMA["structs"]
PARAM_TAGS: dict[str, int] = _SCHEMA["param_tags"]
PARAM_TABLES = {tag: table for table, tag in PARAM_TAGS.items()}
#: For each param, its raw tag, size and field offsets. Hand-written ones have only the tag.
PODS: dict[str, list[Any]] = _SCHEMA["pods"]
DTYPE_CODES: dict[str, int] = {name: codes[0] for name, codes in _SCHEMA["dtypes"].items()}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
RAW_DTYPE_CODES: dict[str, int] = {name: codes[1] for name, codes in _SCHEMA["dtypes"].items()}
#: The chronological index of each release.
RELEASES: dict[str, int] = _SCHEMA["releases"]
VERSION_WORDS: dict[int, list[str]] = {int(k): v for k, v in _SCHEMA["version_words"].items()}
#: From a first release: the last release, and the convolution formats in their order then.
OLD_FORMATS: dict[str, list[Any]] = _SCHEMA["old_formats"]


class OperatorType(NamedTuple):
    """How files store one type of operator."""

    name: str
    ids: list[int]
    #: For each container that supports it: the type id, opr_version and spelling to write.
    written: dict[str, list[Any]]
    versions: Sequence[int]  # the values of opr_version that v2 files may have
    params: list[str]
    outputs: list[list[Any]]

    @property
    def is_open(self) -> bool:
        """Whether a plug-in or a codec determines its attributes and its output count."""
        return self.outputs[0][1] is None

    def get_output_count(self, inputs: int, tensors: int, op_params: Sequence[Any]) -> int | None:
        """The stored output count in current releases, or None if the schema does not fix it."""
        for when, count in self.outputs:
            if when and (
                when.get("inputs", inputs) != inputs
                or any(getattr(op_params[0], k) != v for k, v in when.get("param", {}).items())
            ):
                continue
            if count is None:
                break
            total = count.get("inputs", 0) * inputs + count.get("tensors", 0) * tensors
            total += getattr(op_params[0], count["param"]) if "param" in count else 0
            return total + count.get("plus", 0)
        return None


TYPES = {name: OperatorType(name, **entry) for name, entry in _SCHEMA["operators"].items()}
#: By type id and opr_version, which is 0 in the containers that have none.
TYPES_BY_ID = {
    (compute_type_id, version): entry
    for entry in TYPES.values()
    for compute_type_id in entry.ids
    for version in (0, *entry.versions)
}
#: The ids under which custom operators are stored.
OPEN_IDS = list(TYPES["dynamic"].ids)


def add_type(name: str, type_id: int, versions: range) -> None:
    """Register a custom type, which has a codec. Types may share an id in different versions."""
    if not (0 <= type_id < 2**64 and versions and versions[0] > 0 and versions[-1] < 256):
        raise GraphError(
            f"{name} requires a 64-bit type_id and versions from 1 to 255, "
            f"got {type_id} and {versions}"
        )
    for version in versions:
        if other := TYPES_BY_ID.get((type_id, version)):
            raise GraphError(f"{other.name} already has the id {type_id:#x} at version {version}")
    OPEN_IDS.append(type_id)
    written = {"v2": [type_id, versions[-1], name]}
    entry = TYPES[name] = OperatorType(name, [type_id], written, versions, [], [[{}, None]])
    TYPES_BY_ID.update({(type_id, version): entry for version in versions})
    if TYPES_BY_ID.setdefault((type_id, 0), entry) is entry:
        written["v1"] = written["v0"] = [type_id, 0, name]


def remove_type(name: str) -> None:
    entry = TYPES.pop(name, None)
    for key in [key for key, other in TYPES_BY_ID.items() if other is entry]:
        del TYPES_BY_ID[key]


@functools.cache
def get_table_fields(table: str) -> dict[str, tuple[int, str, Any]]:
    """Map each field name of `table` to its slot, type and default."""
    return {name: (slot, field_type, default) for name, slot, field_type, default in TABLES[table]}


def get_param_class(table: str) -> Any:
    return DType if table == "DType" else getattr(params, table.removeprefix("param."))


def get_param_table(param: Any) -> str | None:
    """The name of the table that stores `param`, if there is one."""
    if isinstance(param, DType):
        return "DType"
    name = type(param).__name__
    return f"param.{name}" if getattr(params, name, None) is type(param) else None


def compute_type_id(spelling: str) -> int:
    """The id that MegEngine derives from the spelling of an operator type."""
    import xxhash

    return xxhash.xxh64_intdigest(spelling.encode(), seed=20160701)
