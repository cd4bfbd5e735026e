"""Parsing of one dump, in any container, into its records."""

import itertools
import json
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError
from mgekit.formats.mge.wire import legacy, schema
from mgekit.formats.mge.wire.columns import TableColumns, follow_offsets, split_groups
from mgekit.formats.mge.wire.flat import Budget, FlatBuffer
from mgekit.formats.mge.wire.parts import AttributeDecoder, add_operator_context
from mgekit.formats.mge.wire.records import HASH_SEED, MAGICS, Dump, Extension, Records
from mgekit.graph.model import Metadata
from mgekit.graph.nodes import NO_CONFIG, Config


def locate_dump(data: memoryview, start: int, container: str) -> tuple[int, int, int]:
    """The offsets of the tensor area, the FlatBuffer and the end of the dump at `start`."""

    def read_integer(position: int, size: int) -> int:
        check_bounds(position + size)
        return int.from_bytes(data[position : position + size], "little")

    def check_bounds(end: int) -> int:
        if end > len(data):
            raise FormatError(
                f"the file is cut short or damaged: it has {len(data):,} bytes, and its graph "
                f"needs at least {end:,}; download or copy it again"
            )
        return end

    area = structure = start
    if container in MAGICS:
        area += len(MAGICS[container]) + 8
        structure = area + read_integer(area - 8, 8)
    return area, structure, check_bounds(structure + 4 + read_integer(structure, 4))


def read_dump(
    data: memoryview, start: int, container: str, budget: Budget, verify: bool = False
) -> Dump:
    """With `verify`, also run the slow checks for non-fatal defects, such as a wrong hash."""
    area, structure, end = locate_dump(data, start, container)
    buffer = FlatBuffer(data[structure:end], structure, budget)
    return _DumpReader(buffer, data[area:structure], container).read_dump(verify)


class _DumpReader:
    def __init__(self, buffer: FlatBuffer, area: memoryview, container: str) -> None:
        self.buffer = buffer
        self.area = area  # v1's tensor area
        self.container = container
        self.family = "v2" if container == "v2" else "v1"
        self.problems: list[str] = []
        self.param_set_ids: list[int] = []

    def read_tables(self, root: dict[str, Any], field: str, name: str) -> TableColumns:
        offsets = root.get(field, range(0))
        self.buffer.budget.check_table_count(len(offsets))  # before reading millions of them
        positions = follow_offsets(self.buffer, np.arange(offsets.start, offsets.stop, 4))
        return TableColumns(self.buffer, f"{self.family}.{name}", positions)

    def read_dump(self, verify: bool) -> Dump:
        buffer, is_v2 = self.buffer, self.family == "v2"
        if not is_v2 and bytes(buffer.data[8:12]) != b"mgb1":
            raise buffer.create_format_error(
                "expected the identifier 'mgb1' at the header's graph offset", 0
            )
        position = buffer.follow_offset(4)
        root = buffer.read_table(position, "v2.Model" if is_v2 else "v1.Graph")
        version = root.get("version", 0)
        releases = legacy.find_candidate_releases(self.container, version, "metadata" in root)
        buffer.budget.charge_operators(len(root.get("oprs", ())))
        records = self.read_records(root, AttributeDecoder(buffer, self.family, releases))
        if len(self.area):
            # Values have no stored offset, so one wrong size shifts all subsequent values.
            raise FormatError(f"the file is damaged: no tensor owns {len(self.area)} value bytes")
        dump = Dump(self.container, version, records, [], problems=self.problems)
        dump.param_set_ids = self.param_set_ids
        self.read_outputs(root, dump)
        if "metadata" in root:
            fields = buffer.read_table(root["metadata"], f"{self.family}.Metadata")
            if "user_info" in fields:
                fields["user_info"] = bytes(fields["user_info"])
            dump.metadata = Metadata(fields.pop("is_valid", False), **fields)
        if "mgekit" in root:
            dump.extension = _parse_extension(bytes(root["mgekit"]), dump)
        if verify and not is_v2:
            self.verify_hash(position, root, records)
        return dump

    def locate_field(self, position: int, table: str, name: str) -> int:
        """The offset of the field `name`, which must be present."""
        return (
            position
            + self.buffer.read_vtable(position)[1 + schema.get_table_fields(table)[name][0]]
        )

    def verify_hash(self, position: int, root: dict[str, Any], records: Records) -> None:
        import xxhash

        buffer, stored = self.buffer, root.get("hash", 0)
        start = buffer.follow_offset(self.locate_field(position, "v1.Graph", "output_vars_idx"))
        actual = xxhash.xxh64_intdigest(buffer.data[start:], seed=HASH_SEED) or 1
        if stored != actual and self.container == "v0":
            # A v1 file whose magic and ids were swapped for an old runtime still has its old hash.
            original = bytearray(buffer.data)
            for offset, type_id in zip(root.get("oprs", ()), records.type_id):
                entry = schema.TYPES_BY_ID.get((type_id, 0))
                if entry and type_id and "v1" in entry.written:
                    field = self.locate_field(
                        buffer.follow_offset(offset), "v1.Operator", "type_id"
                    )
                    original[field : field + 8] = entry.written["v1"][0].to_bytes(8, "little")
            if stored == xxhash.xxh64_intdigest(original[start:], seed=HASH_SEED):
                return
        if stored != actual:
            self.problems.append(
                f"the graph's hash is {actual:#018x}, but the file stores {stored:#018x}: "
                "the file was damaged or modified after it was written"
            )

    def read_outputs(self, root: dict[str, Any], dump: Dump) -> None:
        def read_table_list(field: str, name: str) -> list[dict[str, Any]]:
            buffer = self.buffer
            buffer.budget.check_table_count(len(root.get(field, ())))
            return [
                buffer.read_table(buffer.follow_offset(offset), name)
                for offset in root.get(field, ())
            ]

        pairs = root.get("output_vars_idx", ())
        if self.family == "v2":
            tables = read_table_list("output_vars_idx", "v2.OutputVar")
            pairs = [(out.get("compact_id", 0), out.get("original_id", 0)) for out in tables]
        if not pairs:
            raise FormatError("the file is damaged: its graph has no outputs")
        dump.outputs = [var_id for var_id, _ in pairs]
        if aliases := read_table_list("output_alias", "v2.OutputAlias"):
            var_ids = {label: var_id for var_id, label in pairs}
            if not all(alias.get("id", 0) in var_ids for alias in aliases):
                raise FormatError("the file is damaged: an output alias names no output")
            dump.outputs = [var_ids[alias.get("id", 0)] for alias in aliases]
            dump.aliases = [alias.get("name", "") for alias in aliases]

    def read_records(self, root: dict[str, Any], parts: AttributeDecoder) -> Records:
        operators = self.read_tables(root, "oprs", "Operator")
        type_ids = operators.read_scalars("type_id")
        return Records(
            type_ids.tolist(),
            operators.read_scalars("opr_version").tolist(),
            operators.read_strings("type"),
            operators.read_vectors("inputs"),
            self.read_params(operators, parts),
            self.read_tensors(operators, parts, type_ids),
            self.read_blobs(operators),
            self.read_configs(operators, parts),
            self.read_names(operators, root),
        )

    def read_params(self, operators: TableColumns, parts: AttributeDecoder) -> list[Any]:
        """The params of each operator. Equal param sets share one tuple and one id."""
        tags, positions = operators.read_scalars("param_type"), np.zeros(len(operators), np.int64)
        rows, targets = operators.read_targets("param")
        positions[rows] = targets
        (owners,) = tags.nonzero()
        _require_all(positions[owners] != 0, owners, "a param has a type but no table")
        rows, counts, additional_offsets = operators.read_items("additional_params")
        typed, tag_counts, additional_tags = operators.read_items("additional_params_type")
        count_differences = np.zeros(len(operators), np.int64)
        count_differences[rows] = counts
        count_differences[typed] -= tag_counts
        _require_all(
            count_differences == 0,
            range(len(count_differences)),
            "additional_params and additional_params_type differ in length",
        )
        tags = np.concatenate([tags[owners], additional_tags])
        positions = np.concatenate([positions[owners], additional_offsets])
        owners = np.concatenate([owners, rows.repeat(counts)])
        order, counts = (
            owners.argsort(kind="stable"),
            np.bincount(owners, minlength=len(count_differences)),
        )
        param_ids, distinct = parts.decode_params(tags[order], positions[order], owners[order])
        # The id of a set is the index of the first operator that has it.
        set_ids: dict[tuple[int, ...], int] = {}
        groups = split_groups(counts, param_ids)
        self.param_set_ids = list(map(set_ids.setdefault, groups, itertools.count()))
        param_sets = {set_id: tuple([distinct[i] for i in ids]) for ids, set_id in set_ids.items()}
        return list(map(param_sets.__getitem__, self.param_set_ids))

    def read_tensors(
        self, operators: TableColumns, parts: AttributeDecoder, type_ids: Array
    ) -> list[Any]:
        rows, counts, positions = operators.read_items("tensors")
        if not len(positions):
            return [()] * len(operators)
        tables = TableColumns(self.buffer, f"{self.family}.Tensor", positions)
        owners = rows.repeat(counts)
        if self.family == "v2":
            values = self.read_inline_values(tables, type_ids[owners])
        else:
            values = self.read_area_values(tables, owners)
        return operators.group_items(
            rows, counts, parts.decode_tensors(tables, owners, values, self.problems)
        )

    def read_inline_values(self, tensors: TableColumns, type_ids: Array) -> list[Any]:
        rows, targets = tensors.read_targets("data")
        starts, sizes = tensors.read_extents(targets)
        views = tensors.get_views(starts, sizes)
        # The tensors of custom operators may share a value, and then share one view of it.
        is_open = (type_ids[rows, None] == np.array(schema.OPEN_IDS, np.uint64)).any(axis=1)
        first_views: dict[int, memoryview] = {}
        for row in is_open.nonzero()[0].tolist():
            if (first := first_views.setdefault(int(starts[row]), views[row])) is not views[row]:
                views[row], sizes[row] = first, 0
        self.buffer.budget.charge_bytes(int(sizes.sum()))
        return tensors.scatter_items(rows, views)

    def read_area_values(self, tensors: TableColumns, owners: Array) -> list[Any]:
        area, sizes = self.area, tensors.read_scalars("data_size").astype(np.int64)
        ends, skips = sizes.cumsum(), tensors.read_scalars("offset") * (sizes > 0)
        fits = (skips <= sizes) & (ends <= len(area))
        _require_all(fits, owners, "a value does not fit in the tensor area")
        self.area = area[ends[-1] :]
        return [area[a:b] for a, b in zip((ends - sizes + skips).tolist(), ends.tolist())]

    def read_blobs(self, operators: TableColumns) -> list[Any]:
        rows, counts, positions = operators.read_items("blobs")
        if not len(positions):
            return [()] * len(operators)
        blobs = TableColumns(self.buffer, f"{self.family}.Blob", positions)
        filled, targets = blobs.read_targets("data")
        starts, sizes = blobs.read_extents(targets)
        self.buffer.budget.charge_bytes(int(sizes.sum()))
        views = blobs.scatter_items(filled, blobs.get_views(starts, sizes), memoryview(b""))
        return operators.group_items(rows, counts, views)

    def read_configs(self, operators: TableColumns, parts: AttributeDecoder) -> list[Config]:
        if not any(map(operators.has_field, ("name", "priority", "output_dtype", "comp_node"))):
            return [NO_CONFIG] * len(operators)
        names, priorities = (
            operators.read_strings("name"),
            operators.read_scalars("priority").tolist(),
        )
        dtypes = parts.decode_dtypes(operators, "output_dtype", np.arange(len(operators)))
        rows, counts, positions = operators.read_items("comp_node")
        all_devices = parts.decode_devices(positions) if len(positions) else []
        devices = operators.group_items(rows, counts, [device or "" for device in all_devices])
        field_tuples = list(zip(names, dtypes, priorities, devices))
        configs = {
            fields: Config(*fields) if any(fields) else NO_CONFIG for fields in set(field_tuples)
        }
        return list(map(configs.__getitem__, field_tuples))

    def read_names(self, operators: TableColumns, root: dict[str, Any]) -> list[Any]:
        if self.family == "v1":
            rows, counts, positions = operators.read_items("output_name")
            return operators.group_items(rows, counts, operators.decode_strings(positions), None)
        middle = self.read_tables(root, "middle_tensors", "MiddleTensor")
        names = middle.read_strings("name")
        if None in names and len(middle.read_targets("name")[0]) < len(middle):
            self.problems.append("a variable has no name field, which crashes MegEngine")
        rows, counts, var_ids = operators.read_items("outputs")
        owners, skipped_ids = rows.repeat(counts), var_ids - np.arange(len(var_ids))
        if np.count_nonzero(skipped_ids):
            # After an operator that lists no outputs, the next id is unknown until it is built.
            unlisted = (rows - np.arange(len(rows))).repeat(counts)
            in_order = (np.diff(skipped_ids, prepend=0) == 0) | (np.diff(unlisted, prepend=0) > 0)
            _require_all(in_order, owners, "the output variable ids are not consecutive")
        if not names:
            return operators.group_items(rows, counts, [None] * len(var_ids), None)
        _require_all(
            var_ids < len(names),
            owners,
            f"an output id is not below {len(names)}, the variable count",
        )
        return operators.group_items(rows, counts, map(names.__getitem__, var_ids.tolist()), None)


def _require_all(condition: Array, owners: Any, message: str) -> None:
    if np.count_nonzero(condition) < len(condition):
        raise add_operator_context(owners[condition.argmin()], message)


def _parse_extension(data: bytes, dump: Dump) -> Extension:
    """Unknown keys are ignored, so that later releases can add keys."""

    def sanitize_name(value: Any) -> str | None:
        return None if value is None else str.encode(value, errors="backslashreplace").decode()

    try:
        stored = json.loads(data)
        extension = Extension(
            bool(stored.get("encoded_values")),
            {
                int(var_id): sanitize_name(original_name)
                for var_id, original_name in stored.get("own_names", {}).items()
            },
            list(map(sanitize_name, stored["output_names"])) if "output_names" in stored else None,
            [range(2**32).index(int(var_id)) for var_id in stored.get("forwarded", ())],
        )
        if extension.output_names is None or len(extension.output_names) == len(dump.outputs):
            return extension
    except AttributeError, OverflowError, RecursionError, TypeError, ValueError:
        pass
    raise FormatError("the file is damaged: the mgekit extension is not JSON of the expected form")
