"""Finds the content of a source that a conversion omits. An in-place conversion may omit none."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mgekit.api.convert.conversion_state import Conversion
from mgekit.errors import InputError
from mgekit.formats import files, weights
from mgekit.formats.detection import CONTAINERS, FileFormat, detect_format
from mgekit.verification.onnx_runner import OnnxRunner


def report_omitted_content(conversion: Conversion, omitted: Sequence[str]) -> None:
    """Note the descriptions in `omitted`, or raise if the conversion would replace its source."""
    if not omitted:
        return
    if conversion.is_in_place:
        raise InputError(
            f"{conversion.source.name}: converting in place would lose its "
            f"{' and '.join(omitted)}; choose another target"
        )
    conversion.notes.append(f"The result omits the source's {' and '.join(omitted)}.")


def list_omitted_graph_content(
    conversion: Conversion, drops_tests: bool = True, drops_graphs: bool = True
) -> list[str]:
    """List the tests, graphs and wrappers of the source that the result omits."""
    source, options, is_in_place = conversion.source, conversion.options, conversion.is_in_place
    if is_in_place and (source.file is None or conversion.format not in CONTAINERS.values()):
        if source.kind is FileFormat.ONNX and conversion.format == "onnx":
            return _list_omitted_onnx_content(conversion)
        return ["format"]
    if (file := source.file) is None:
        return []
    has_other_graphs = (source.graph is None or is_in_place) and file.graph_count > 1
    content = {
        "embedded tests" + " (see tests='drop')" * is_in_place: drops_tests and file.test_count,
        "additional graphs" + " (see graph=)" * (not is_in_place): (
            (drops_graphs or source.graph is not None) and has_other_graphs
        ),
        "Lite package" + " (see package=True)" * is_in_place: file.package and not options.package,
        "unreadable package info": file.info_warning,
        "encryption" + " (see encrypt=)" * is_in_place: file.cipher and not options.encrypt,
        "own key (see encrypt_key=)": (
            is_in_place
            and file.cipher
            and source.key
            and options.encrypt
            and not options.encrypt_key
        ),
        "bytes after the last graph": is_in_place and file.count_trailing_bytes(),
    }
    return [name for name, is_omitted in content.items() if is_omitted]


def _list_omitted_onnx_content(conversion: Conversion) -> list[str]:
    """An ONNX file is imported and exported again, which keeps only its computation."""
    import onnx

    imported = conversion.source.imported
    assert imported is not None
    runner = OnnxRunner.from_file(conversion.source.content)
    proto = onnx.ModelProto.FromString(runner.proto.SerializeToString())
    parts: list[Any] = [
        proto,
        proto.graph,
        *proto.graph.node,
        *proto.graph.input,
        *proto.graph.output,
    ]
    dims = [dim for shape in runner.input_shapes.values() for dim in shape]
    content = {
        "metadata": proto.model_version or any(x.doc_string or x.metadata_props for x in parts),
        "training info": proto.training_info,
        "unused inputs": imported.unused_inputs,
        "dtypes or ranks": imported.changes or imported.narrowed,
        "dynamic dimensions (see shapes=)": (
            not conversion.options.shapes and any(isinstance(dim, str) for dim in dims)
        ),
    }
    return [name for name, is_omitted in content.items() if is_omitted]


def list_omitted_weights_content(source_path: str, result_path: str) -> list[str]:
    """Compare a file of weights with its conversion, which stores a flat dict of arrays."""
    source, result = map(weights.read_weight_tree, (source_path, result_path))
    source_keys, result_keys = (
        {(x.name, x.as_dict().get("dtype")) for x in tree.children} for tree in (source, result)
    )
    is_flat = source.children and all(x.array is not None for x in source.children)
    source_metadata, result_metadata = map(_read_safetensors_metadata, (source_path, result_path))
    content = {
        "structure and non-array entries": not is_flat,
        "keys or dtypes": is_flat and source_keys != result_keys,
        "metadata": not source_metadata.items() <= result_metadata.items(),
    }
    return [name for name, is_omitted in content.items() if is_omitted]


def _read_safetensors_metadata(path: str) -> Mapping[str, str]:
    data = files.map_bytes(path)
    if detect_format(data) is not FileFormat.SAFETENSORS:
        return {}
    header = json.loads(bytes(data[8 : 8 + int.from_bytes(data[:8], "little")]))
    return header.get("__metadata__") or {}
