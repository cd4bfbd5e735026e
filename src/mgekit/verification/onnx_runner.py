"""Runs an ONNX model on ONNX Runtime as an application would, without mgekit's own passes."""

import os
import pathlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgekit.dtypes import Array, get_numpy_dtype
from mgekit.errors import FormatError, RunError, UnsupportedError
from mgekit.export.onnx.protobuf import pb
from mgekit.export.onnx.serialize import ELEMENT_TYPES
from mgekit.formats import files
from mgekit.runtime.backends.onnxruntime.sessions import open_session
from mgekit.runtime.backends.private_import import import_onnxruntime

_DTYPES = {element_type: name for name, element_type in ELEMENT_TYPES.items()}
_LOG_FATAL_ONLY = 4


@dataclass(frozen=True)
class OnnxTensorSpec:
    """The declared type of a graph input or output."""

    name: str
    dtype: str
    shape: list[int | str] | None  # a string names a dynamic dimension

    @classmethod
    def from_value_info(cls, info: pb.ValueInfoProto) -> OnnxTensorSpec:
        tensor_type = info.type.tensor_type
        shape: list[int | str] = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or f"{info.name}[{axis}]"
            for axis, dim in enumerate(tensor_type.shape.dim)
        ]
        dtype = _DTYPES.get(tensor_type.elem_type, f"type {tensor_type.elem_type}")
        return cls(info.name, dtype, shape if tensor_type.HasField("shape") else None)


class OnnxRunner:
    """An ONNX model whose external data is stored in `data_directory`."""

    def __init__(self, proto: pb.ModelProto, data_directory: str, optimize: bool = True) -> None:
        self.proto, self.data_directory, self._optimize = proto, data_directory, optimize
        # Before IR version 4, initializers are listed as inputs too.
        initializers = {tensor.name for tensor in proto.graph.initializer}
        self.inputs = {
            info.name: OnnxTensorSpec.from_value_info(info)
            for info in proto.graph.input
            if info.name not in initializers
        }
        self.outputs = [OnnxTensorSpec.from_value_info(info) for info in proto.graph.output]
        #: A file that contains `proto`. Loading it saves two copies of the weights.
        self._path: str | None = None
        self._session: Any = None
        self._loading: Future[Any] | None = None

    @classmethod
    def from_file(cls, source: str | bytes) -> OnnxRunner:
        from google.protobuf.message import DecodeError

        try:
            proto = pb.ModelProto.FromString(bytes(files.read_bytes(source)))
        except DecodeError:
            raise FormatError("the ONNX model is corrupt or truncated") from None
        if not isinstance(source, str):
            return cls(proto, "")
        runner = cls(proto, _resolve_data_directory(proto, source))
        if files.is_utf8_path(source) and not os.path.islink(source):
            runner._path = source
        return runner

    @property
    def input_shapes(self) -> dict[str, list[int | str]]:
        return {name: spec.shape for name, spec in self.inputs.items() if spec.shape}

    @property
    def tensor_names(self) -> set[str]:
        return {name for node in self.proto.graph.node for name in node.output}

    def expose_tensors(self, names: Sequence[str]) -> OnnxRunner:
        """Return a copy that has the tensors `names` as additional outputs."""
        proto = pb.ModelProto()
        proto.CopyFrom(self.proto)
        for name in names:
            proto.graph.output.add(name=name)
        return OnnxRunner(proto, self.data_directory)

    def start_loading(self, path: str, executor: Executor) -> None:
        """Load the file `path` in place of `proto`, on `executor`. `run_model` reports a failure.

        ONNX Runtime releases the GIL meanwhile, so the caller can run the reference.
        """
        # On Windows, it cannot read a file that is open for writing.
        can_open = os.name == "posix" and files.is_utf8_path(path)
        content = path if can_open else pathlib.Path(path).read_bytes()
        self._loading = executor.submit(self._create_session_opener(), content)

    def _create_session_opener(self) -> Callable[[str | bytes], Any]:
        try:
            onnxruntime = import_onnxruntime()
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cannot check the ONNX model: {error}; check=False skips the check"
            ) from None

        def open_content(content: str | bytes) -> Any:
            options = onnxruntime.SessionOptions()
            options.log_severity_level = _LOG_FATAL_ONLY
            if not self._optimize:
                options.graph_optimization_level = (
                    onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                )
            # Its idle threads would take cores from the reference.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            # Otherwise the suffix of a path selects the format.
            options.add_session_config_entry("session.load_model_format", "ONNX")
            # Otherwise products with int8 weights overflow on x86 without VNNI.
            options.add_session_config_entry("session.x64quantprecision", "1")
            directory = os.path.abspath(self.data_directory)
            if files.is_utf8_path(directory):  # otherwise only external data fails to load
                key = "session.model_external_initializers_file_folder_path"
                options.add_session_config_entry(key, directory)
            return open_session(content, options, "CPUExecutionProvider")

        return open_content

    def run_model(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Cast each array to its input's dtype, and to rank 0 for a scalar input, and run."""
        open_content = self._create_session_opener()
        try:
            if self._loading is not None:
                self._session = self._loading.result()
            elif self._session is None:
                self._session = open_content(self._path or self.proto.SerializeToString())
            inputs = {name: _to_ort_value(feeds.get(name), x) for name, x in self.inputs.items()}
            names = [spec.name for spec in self.outputs]
            return [_to_array(value) for value in self._session.run_with_ort_values(names, inputs)]
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise RunError(f"ONNX Runtime failed: {' '.join(str(error).split())[:400]}") from error


def _resolve_data_directory(proto: pb.ModelProto, path: str) -> str:
    """Return the directory of the external data. ONNX Runtime follows no symlink out of it.

    In a download cache, the model and its data are symlinks into one directory of blobs. The
    locations in `proto` are then rewritten to name the blobs.
    """
    directory, blob_directory = os.path.dirname(path), os.path.dirname(os.path.realpath(path))
    entries = [x for t in proto.graph.initializer for x in t.external_data if x.key == "location"]
    if not os.path.islink(path) or any(pathlib.Path(entry.value).anchor for entry in entries):
        return directory
    targets = [os.path.split(os.path.realpath(os.path.join(directory, x.value))) for x in entries]
    if any(parent != blob_directory for parent, _ in targets):
        return directory
    for entry, (_, name) in zip(entries, targets):
        entry.value = name
    return blob_directory


def _to_ort_value(array: Array | None, spec: OnnxTensorSpec) -> Any:
    OrtValue = import_onnxruntime().OrtValue
    if array is None:  # an unused input
        array = np.zeros([dim if isinstance(dim, int) else 1 for dim in spec.shape or ()], "i1")
    array = np.array(array, get_numpy_dtype(spec.dtype), order="C")
    array = array.reshape(()) if spec.shape == [] else array
    if spec.dtype == "bfloat16":
        return OrtValue.ortvalue_from_numpy_with_onnx_type(array, ELEMENT_TYPES[spec.dtype])
    return OrtValue.ortvalue_from_numpy(array)


def _to_array(value: Any) -> Array:
    if value.data_type() != "tensor(bfloat16)":
        return np.array(value.numpy())
    import ctypes  # OrtValue.numpy() does not support bfloat16

    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, get_numpy_dtype("bfloat16")).reshape(value.shape())
