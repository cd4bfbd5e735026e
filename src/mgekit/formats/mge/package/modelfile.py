"""Reading of a whole model file: its wrappers, graphs and embedded test cases."""

import contextlib
import json
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mgekit import limits
from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError, MgekitError
from mgekit.formats import files
from mgekit.formats.detection import (
    CONTAINERS,
    GRAPHS,
    FileFormat,
    create_wrong_format_error,
    detect_format,
)
from mgekit.formats.mapped import check_view
from mgekit.formats.mge.codec.context import LoadConfig, LoaderMaker
from mgekit.formats.mge.codec.loader import load_dump
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.quirks.dump_bugs import find_dump_bugs
from mgekit.formats.mge.quirks.nhwcd4 import restore_nchw_outputs
from mgekit.formats.mge.wire import legacy, schema
from mgekit.formats.mge.wire.flat import Budget, FlatBuffer
from mgekit.formats.mge.wire.reader import locate_dump, read_dump
from mgekit.graph.model import Model
from mgekit.transforms.edit import remap_devices

TESTS_MAGIC = b"mgbtest0"
PACKAGE_MAGIC = b"packed_model"


def _keep_dynamic_operator(loader_id: str) -> None:
    """The `opr_loader_maker` that keeps dynamic operators opaque, to display or save them."""


class Package(NamedTuple):
    """The metadata of a Lite package."""

    name: str
    #: Lite's options as JSON. None if absent, or if it cannot be decrypted or parsed.
    info: dict[str, Any] | None


class ModelFile:
    """The constructor only removes the wrappers. Every error message starts with the file name.

    With `warn`, loading a graph that has a known MegEngine dump bug emits a warning.
    `options` are the fields of `LoadConfig`.
    """

    def __init__(
        self,
        source: files.Source,
        *,
        key: bytes | None = None,
        cipher: str | None = None,
        opr_loader_maker: LoaderMaker | None = _keep_dynamic_operator,
        progress: ciphers.Progress | None = None,
        warn: bool = True,
        data: memoryview | None = None,  # if the caller has read the source already
        **options: Any,
    ) -> None:
        self._progress = progress
        self._source = source
        self._config = LoadConfig(opr_loader_maker=opr_loader_maker, **options)
        self._data = files.map_bytes(source) if data is None else data
        self._version = 0
        #: Set if the package has info that cannot be read.
        self.info_warning: str | None = None
        self._warn = warn
        self.size = len(self._data)
        self.cipher: str | None = None
        self.package: Package | None = None
        #: The number of embedded test cases, or None if there is no such wrapper.
        self.test_count: int | None = None
        with files.prefix_errors(source):
            self._start, self.container = self._remove_wrappers(key, cipher)

    def _remove_wrappers(self, key: bytes | None, cipher: str | None) -> tuple[int, str]:
        file_format = detect_format(self._data)
        if cipher is not None:
            ciphers.validate_key(cipher, None)
        if cipher not in (None, ciphers.NONE) and file_format not in (*GRAPHS, FileFormat.EMPTY):
            try:
                self._decrypt_data(self._data, cipher, key)
            except FormatError:
                if file_format in (FileFormat.LFS_POINTER, FileFormat.HTML):
                    raise create_wrong_format_error(file_format) from None
                raise
        elif key is not None and file_format is FileFormat.UNKNOWN:
            names = ", ".join(name for name in ciphers.DEFAULT_KEYS if name != ciphers.NONE)
            raise InputError(f"a bare encrypted model needs its cipher as well as its key: {names}")
        start = depth = 0
        while (file_format := detect_format(self._data[start:])) not in CONTAINERS:
            depth += 1
            limits.NESTING.check(depth)
            if file_format is FileFormat.PACKAGE:
                self._unpack_package(start + len(PACKAGE_MAGIC), key)
                start = 0
            elif file_format is FileFormat.TESTS:
                start += len(TESTS_MAGIC) + 4
                self.test_count = int.from_bytes(self._data[start - 4 : start], "little")
            elif depth == 1 or file_format is FileFormat.MEGBRAIN:
                raise create_wrong_format_error(file_format)
            else:
                raise FormatError("the file is cut short or damaged: its wrapper contains no graph")
        return start, CONTAINERS[file_format]

    def _decrypt_data(self, data: memoryview, cipher: str, key: bytes | None) -> None:
        self._data = ciphers.decrypt(data, cipher, key, self._progress)
        if cipher != ciphers.NONE:
            self.cipher = cipher
            if detect_format(self._data) not in (*GRAPHS, FileFormat.MEGBRAIN):
                raise ciphers.create_wrong_key_error(cipher, key)

    def _unpack_package(self, start: int, key: bytes | None) -> None:
        buffer = FlatBuffer(self._data[start:], start, Budget(self.size))
        models = buffer.read_table(buffer.follow_offset(0), "lite.PackModel").get("models", ())
        if len(models) != 1:
            raise FormatError(f"a Lite package must contain one model, got {len(models)}")
        model = buffer.read_table(buffer.follow_offset(models[0]), "lite.Model")
        header, info, data = (
            buffer.read_table(model[part], f"lite.Model{part.title()}") if part in model else {}
            for part in ("header", "info", "data")
        )
        if "data" not in data:
            raise FormatError("the file is damaged: the Lite package has no model data")
        self._decrypt_data(data["data"], header.get("model_decryption_method") or ciphers.NONE, key)
        self.package = Package(header.get("name", ""), _parse_package_info(header, info, key))
        is_json = header.get("info_parse_method") == "LITE_default" and info.get("data")
        if is_json and self.package.info is None:
            self.info_warning = "the package's info cannot be decrypted or parsed, so it is ignored"
            if self._warn:
                warnings.warn(
                    f"{files.get_display_name(self._source)}: {self.info_warning}", stacklevel=5
                )

    def _find_dumps(self) -> Iterator[tuple[int, str]]:
        """Yield the offset and container of each dump, up to the first bytes that are not one."""
        start, count = self._start, 0
        while container := CONTAINERS.get(detect_format(self._data[start:])):
            count += 1
            limits.OPERATORS.check(count)  # each has at least one
            yield start, container
            start = locate_dump(self._data, start, container)[2]

    @cached_property
    def _dumps(self) -> list[tuple[int, str]]:
        with files.prefix_errors(self._source):
            check_view(self._data)
            locations = list(self._find_dumps())
            if len(locations) <= (self.test_count or 0):
                raise FormatError(
                    f"the file is cut short or damaged: it should have {self.test_count} test "
                    f"cases, and has {len(locations) - 1}"
                )
        return locations

    def _load_graph(
        self, location: tuple[int, str], budget: Budget, problems: list[str] | None = None
    ) -> Model:
        with files.prefix_errors(self._source):
            check_view(self._data)
            dump = read_dump(self._data, *location, budget, verify=problems is not None)
            if problems is not None:
                problems += dump.problems
            if location[0] == self._start:
                self._version = dump.version
            model = restore_nchw_outputs(load_dump(dump, self._config, budget))
            if self._config.comp_node_mapper is not None:
                model = remap_devices(model, self._config.comp_node_mapper)
            check_view(self._data)
        if problems is not None:
            problems += find_dump_bugs(model)
        elif self._warn:
            for message in find_dump_bugs(model):
                warnings.warn(f"{files.get_display_name(self._source)}: {message}", stacklevel=5)
        return model

    @cached_property
    def model(self) -> Model:
        """The first graph. Subsequent data is not parsed."""
        return self._load_graph((self._start, self.container), Budget(self.size))

    @property
    def graph_count(self) -> int:
        """The number of graphs, excluding test cases."""
        return len(self._dumps) - (self.test_count or 0)

    def load_models(self) -> list[Model]:
        """The first graph and those appended to it."""
        budget, appended = Budget(self.size), self._dumps[1 + (self.test_count or 0) :]
        return [self.model, *(self._load_graph(location, budget) for location in appended)]

    def load_tests(self) -> list[dict[str, Array]]:
        """The inputs of each embedded test case, by name, `:expect` inputs included."""
        if not self.test_count:
            return []
        names = sorted(str(var.name) for var in self.model.inputs)
        budget, cases = Budget(self.size), []
        for index, location in enumerate(self._dumps[1 : 1 + self.test_count]):
            outputs = self._load_graph(location, budget).outputs
            arrays = [array for var in outputs if (array := var.value) is not None]
            if not len(arrays) == len(outputs) == len(names):
                raise FormatError(
                    f"{files.get_display_name(self._source)}: test case {index} has {len(arrays)} "
                    f"constants for the model's {len(names)} inputs"
                )
            cases.append(dict(zip(names, map(np.array, arrays))))  # no views of a mapped file
        return cases

    @property
    def version(self) -> int:
        """The version word of the first graph."""
        _ = self.model
        return self._version

    @property
    def releases(self) -> list[str]:
        """The MegEngine releases that write that word; for a development build, none."""
        known = schema.VERSION_WORDS.get(self.version, [])
        likely = legacy.find_candidate_releases(
            self.container, self.version, self.model.metadata is not None
        )
        return [release for release in known if release in likely]

    def count_trailing_bytes(self) -> int:
        """Count the bytes after the last dump, unless they are the padding of a cipher."""
        size = len(self._data) - locate_dump(self._data, *self._dumps[-1])[2]
        return size if size > (16 if self.cipher else 0) else 0

    def find_problems(self) -> list[str]:
        """Parse the whole file. Raises on a fatal error, and returns the non-fatal defects."""
        all_problems = [self.info_warning] if self.info_warning else []
        budget = Budget(self.size)
        for index, location in enumerate(self._dumps):
            problems: list[str] = []
            self._load_graph(location, budget, problems)
            all_problems += [
                f"graph {index}: {problem}" if index else problem for problem in problems
            ]
        self.load_tests()
        if size := self.count_trailing_bytes():
            all_problems.append(f"{size:,} bytes after the last graph are not part of any dump")
        return list(dict.fromkeys(all_problems))


def _parse_package_info(
    header: dict[str, Any], info: dict[str, Any], key: bytes | None
) -> dict[str, Any] | None:
    if not info.get("data"):
        return None
    cipher = header.get("info_decryption_method") or ciphers.NONE
    for candidate in (key, None):  # the info may use another cipher than the model
        with contextlib.suppress(MgekitError, RecursionError, ValueError):
            parsed = json.loads(
                bytes(ciphers.decrypt(info["data"], cipher, candidate)).partition(b"\0")[0]
            )
            return parsed if isinstance(parsed, dict) else None
    return None
