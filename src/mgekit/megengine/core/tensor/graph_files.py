"""Dumping, loading and optimizing a `Model`, with the options of MegEngine's functions."""

import contextlib
import dataclasses
import itertools
import json
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mgekit.errors import UnsupportedError
from mgekit.formats import files
from mgekit.formats.mge.codec.context import DumpConfig
from mgekit.formats.mge.package import wrappers
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.graph.model import Metadata, Model
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import rebuild_operator, rewrite, walk_operators
from mgekit.megengine.compute_mode import accumulate_in_float32
from mgekit.megengine.logger import get_logger
from mgekit.transforms import lite
from mgekit.transforms.legalize import legalize_for_saving
from mgekit.transforms.runtime_downgrade import downgrade_for_older_runtimes

#: The bit of each flag in a file's `optimize_options`.
_FLAG_BITS = {
    "enable_io16xc32": 0, "enable_ioc16": 1, "enable_fuse_conv_bias_nonlinearity": 2,
    "enable_fuse_conv_bias_with_z": 3, "enable_fuse_preprocess": 5, "enable_fuse_grain": 6,
}  # fmt: skip
#: The layout options, numbered from 1 in the upper 32 bits, each with the layout of `optimize`.
_LAYOUTS = {
    "enable_nchw4": None, "enable_hwcd4": None, "enable_nchw88": "nchw88",
    "enable_nchw44": "nchw44", "enable_nchw44_dot": "nchw44-dot", "enable_nchw32": None,
    "enable_chwn4": None, "enable_nchw64": None,
}  # fmt: skip
_CONTAINERS = {None: "v2", "FBS_V2": "v2", "FBS": "v1"}


@dataclasses.dataclass
class SerializationMetadata:
    is_valid: bool = False
    graph_modified: bool = False
    user_info: bytes | None = None
    optimize_options: int = 0

    @property
    def optimized_for_inference(self) -> bool:
        return bool(self.optimize_options)


class CompGraphDumpResult(NamedTuple):
    nr_opr: int
    tot_bytes: int
    tensor_value_bytes: int
    content_hash: int
    inputs: list[str]
    outputs: list[str]
    params: list[str]


def load_model(file: Any) -> tuple[Model, SerializationMetadata]:
    """Load the first graph of `file`: a path, or a binary file from its current position."""
    model = ModelFile(file).model
    return model, SerializationMetadata(**vars(model.metadata) if model.metadata else {})


def encode_infer_options(options: Mapping[str, Any]) -> int:
    """Validate the options of `optimize_for_inference`, and pack them as a file stores them."""
    if unknown := sorted(options.keys() - _FLAG_BITS.keys() - _LAYOUTS.keys()):
        raise ValueError(f"unknown options {unknown}; expected {[*_FLAG_BITS, *_LAYOUTS]}")
    layout_ids = [i for i, name in enumerate(_LAYOUTS, 1) if options.get(name)]
    if len(layout_ids) > 1:
        raise ValueError(f"at most one layout can be enabled, got {dict(options)}")
    options = {"enable_fuse_grain": True, **options}
    flags = sum(1 << bit for name, bit in _FLAG_BITS.items() if options.get(name))
    return flags | sum(layout_ids) << 32


def deserialize_infer_option(x: int) -> dict[str, bool]:
    layouts = [name for i, name in enumerate(_LAYOUTS, 1) if x >> 32 == i]
    return dict.fromkeys(layouts + [name for name, bit in _FLAG_BITS.items() if x >> bit & 1], True)


def optimize_model(model: Model, encoded_options: int) -> Model:
    """Apply `optimize_for_inference` with the result of `encode_infer_options`."""
    options = deserialize_infer_option(encoded_options)
    for name in options:
        if name == "enable_fuse_preprocess" or not _LAYOUTS.get(name, True):
            supported = [key for key, layout in _LAYOUTS.items() if layout]
            raise UnsupportedError(
                f"{name}=True targets MegEngine's GPU kernels, and mgekit cannot apply it; the "
                f"supported layouts are {supported}"
            )
    dtype = "float16" if options.keys() & {"enable_io16xc32", "enable_ioc16"} else "float32"
    model = lite.optimize(
        model,
        precision=dtype,
        compute=dtype,
        layout=next((_LAYOUTS[name] for name in options if name in _LAYOUTS), None) or "nchw",
        fuse=any(name.startswith("enable_fuse_conv_bias") for name in options),
    )
    if "enable_io16xc32" in options and "enable_ioc16" not in options:
        model = model.apply_mapping(rewrite(model.outputs, visit=accumulate_in_float32), False)
    return model


def optimize_if_enabled(
    model: Model, is_enabled: bool, options: Mapping[str, Any]
) -> tuple[Model, int]:
    """Apply the arguments `optimize_for_inference` and `**kwargs` of a `dump` method."""
    encoded_options = encode_infer_options(options)
    if is_enabled:
        return optimize_model(model, encoded_options), encoded_options
    if enabled_names := [name for name, value in options.items() if value]:
        get_logger(__name__).warning("%s require optimize_for_inference=True", enabled_names)
    return model, 0


def create_metadata(
    is_enabled: bool, user_info: Any, graph_modified: bool, encoded_options: int
) -> SerializationMetadata:
    if not is_enabled:
        if user_info is not None:
            raise ValueError("user_info is stored in the metadata, but enable_metadata is False")
        return SerializationMetadata()
    return SerializationMetadata(True, graph_modified, pickle.dumps(user_info, 4), encoded_options)


def serialize_model(
    model: Model,
    tests: Sequence[Mapping[str, Any]] | None = None,
    /,
    *,
    keep_var_name: int = 1,
    keep_opr_name: bool = False,
    keep_param_name: bool = False,
    keep_opr_priority: bool = False,
    no_change_graph: bool = False,
    strip_info_file: Any = None,
    append_json: bool = False,
    metadata: SerializationMetadata | None = None,
    dump_format: str | None = None,
    model_version: int = 2,
) -> tuple[bytes, CompGraphDumpResult]:
    """Return the contents of a file. The options are those of MegEngine's `dump_graph`."""
    import xxhash

    if dump_format not in _CONTAINERS:
        raise ValueError(f"dump_format must be one of {list(_CONTAINERS)}, got {dump_format!r}")
    if keep_var_name not in (0, 1, 2):
        raise ValueError(f"keep_var_name must be 0, 1 or 2, got {keep_var_name!r}")
    if model_version != 2:
        raise UnsupportedError(f"model_version must be 2, got {model_version!r}")
    stored_metadata = Metadata(**vars(metadata or SerializationMetadata()))
    model = Model(model.outputs, metadata=stored_metadata, names=model.raw_output_names)
    if keep_opr_priority:
        model = _assign_priorities(model)
    model = legalize_for_saving(model, unroll=False)
    if not no_change_graph:
        with contextlib.suppress(UnsupportedError):  # an operator that has no older equivalent
            model = downgrade_for_older_runtimes(model)
    config = DumpConfig(
        _CONTAINERS[dump_format], keep_var_name, keep_opr_name, keep_param_name, keep_opr_priority
    )
    (dump,), chunks = wrappers.dump_graphs([model], tests, config, None)
    content = b"".join(chunks.chunks())
    result = CompGraphDumpResult(
        len(dump.records),
        len(content),
        dump.value_bytes,
        dump.hash or xxhash.xxh3_64_intdigest(content),
        sorted(str(var.name) for var in model.inputs),
        list(model.output_names),
        sorted(dump.param_names),
    )
    if strip_info_file is not None:
        _write_strip_info(model, result.content_hash, strip_info_file, append_json)
    return content, result


def _assign_priorities(model: Model) -> Model:
    """Give each operator that has no priority its index, so that a reader keeps their order."""
    indices = itertools.count(1)

    def copy_operator(op: Operator, inputs: Sequence[Var]) -> dict[Var, Var]:
        config = dataclasses.replace(op.config, priority=op.config.priority or next(indices))
        copy = rebuild_operator(op, inputs)[op.output].owner.copy(config=config)
        return dict(zip(op.outputs, copy.outputs))

    return model.apply_mapping(rewrite(model.outputs, copy=copy_operator), is_edit=False)


def _write_strip_info(model: Model, content_hash: int, file: Any, append: bool) -> None:
    """Write the JSON from which MegEngine's build selects the kernels of a minimal runtime."""
    operators = list(walk_operators(model.operators))
    info = {
        "opr_types": {op.type for op in operators},
        "dtypes": {var.dtype.type for op in operators for var in op.outputs},
        "elemwise_modes": {op.param.mode for op in operators if op.type == "Elemwise"},
    }
    is_path = isinstance(file, str | os.PathLike)
    if not is_path:
        file.seek(0)
    if append and (not is_path or os.path.exists(file)):
        previous = json.loads((Path(file).read_bytes() if is_path else file.read()) or "{}")
        info = {key: names.union(previous.get(key, ())) for key, names in info.items()}
    text = json.dumps({key: sorted(names) for key, names in info.items()} | {"hash": content_hash})
    if is_path:
        write_content(file, text.encode(), append=False)
    else:
        file.seek(0)
        file.truncate()
        file.write(text)


def write_content(file: Any, content: bytes, append: bool) -> None:
    """Write to a path, which is replaced unless `append` is set, or to an open binary file."""
    if append and isinstance(file, str | os.PathLike) and os.path.exists(file):
        content = Path(file).read_bytes() + content
    with files.atomic_write(file) as stream:
        files.write_all(stream, content)
