"""Writing of the wrappers of graphs: test cases, appended graphs, Lite packages and ciphers."""

import json
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import numpy as np

from mgekit.errors import GraphError, InputError, UnsupportedError
from mgekit.formats.mge.codec.context import DumpConfig
from mgekit.formats.mge.codec.dumper import dump_model
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.package.modelfile import PACKAGE_MAGIC, TESTS_MAGIC
from mgekit.formats.mge.wire.builder import FlatBufferBuilder, get_value_offsets
from mgekit.formats.mge.wire.records import Dump
from mgekit.formats.mge.wire.values import LazyBytes, concatenate_pieces
from mgekit.formats.mge.wire.writer import MAX_FLATBUFFER_BYTES
from mgekit.graph.model import Model
from mgekit.operators.core.tensors import constant


def dump_graphs(
    models: Sequence[Model],
    tests: Sequence[Mapping[str, Any]] | None,
    config: DumpConfig,
    spool: IO[bytes] | None,
) -> tuple[list[Dump], LazyBytes]:
    """The models' dumps, and the bytes of the first model, its test cases and then the others."""
    pieces: list[Any] = [] if tests is None else [TESTS_MAGIC + struct.pack("<I", len(tests))]
    position, dumps = sum(map(len, pieces)), []
    nameless = replace(config, keep_var_name=0)
    cases = [
        (_build_test_graph(models[0], case, i), nameless) for i, case in enumerate(tests or ())
    ]
    for model, dump_config in [(models[0], config), *cases, *((m, config) for m in models[1:])]:
        dump, content = dump_model(model, dump_config, spool, position)
        if dump_config is config:
            dumps.append(dump)
        pieces.append(content)
        position += content.size
    return dumps, concatenate_pieces(pieces)


def _build_test_graph(model: Model, case: Mapping[str, Any], index: int) -> Model:
    inputs = {str(var.name): var for var in model.inputs}
    if not inputs or not isinstance(case, Mapping) or case.keys() != inputs.keys():
        raise InputError(f"test case {index} must be a dict with the keys {sorted(inputs)}")
    constants = []
    for name, var in sorted(inputs.items()):
        try:
            value = constant(case[name], var.dtype)
        except GraphError as error:
            raise InputError(f"test case {index}, input {name!r}: {error}") from None
        if 0 in value.dims or (var.shape is not None and value.ndim != var.ndim):
            raise InputError(f"test case {index}: {value!r} does not match the input {var!r}")
        constants.append(value)
    return Model(constants)


def encrypt_content(
    content: LazyBytes, cipher: str, key: bytes | None, progress: ciphers.Progress | None
) -> LazyBytes:
    if cipher == ciphers.NONE:
        return content
    return concatenate_pieces([ciphers.encrypt(b"".join(content.chunks()), cipher, key, progress)])


def build_package(
    content: LazyBytes,
    info: Mapping[str, Any],
    cipher: str,
    key: bytes | None,
    progress: ciphers.Progress | None,
) -> LazyBytes:
    """Wrap `content` in a Lite package. `info` is its JSON, to which required keys are added."""
    info = {"name": "model", "valid": True, "version": "1.13.0", "has_compression": False, **info}
    try:
        info_json = json.dumps(info).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"a package's info must be JSON: {error}") from None
    if not isinstance(info["name"], str):
        raise InputError(f"a package's name must be a str, got {info['name']!r}")
    if cipher in (ciphers.RC4, ciphers.FAST_RC4):
        info_json += b"\0"  # or Lite's JSON parser would read on into the checksum
    info_json = ciphers.encrypt(info_json, cipher, key)
    content = encrypt_content(content, cipher, key, progress)
    builder, padding_size = (
        FlatBufferBuilder(),
        int(get_value_offsets(len(PACKAGE_MAGIC), np.array([content.size]))[0]),
    )
    header = {"name": info["name"], "info_parse_method": "LITE_default"}
    header |= {"info_decryption_method": cipher, "model_decryption_method": cipher}
    model = {
        "header": builder.add_table("lite.ModelHeader", header),
        "info": builder.add_table("lite.ModelInfo", {"data": info_json}),
        "data": builder.add_table("lite.ModelData", {"data": -padding_size}),
    }
    root = builder.add_table("lite.PackModel", {"models": [builder.add_table("lite.Model", model)]})
    structure, padding = builder.finish_buffer(root, None, len(PACKAGE_MAGIC)), bytes(padding_size)
    if len(structure) + padding_size + 4 + content.size > MAX_FLATBUFFER_BYTES:
        raise UnsupportedError(
            f"a Lite package stores at most 2 GiB, got {content.size:,} bytes; save "
            "the model as v1, without a package"
        )
    size = struct.pack("<I", content.size)
    return concatenate_pieces([PACKAGE_MAGIC, structure, padding, size, content])
