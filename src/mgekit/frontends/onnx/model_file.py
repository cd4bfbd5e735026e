"""Reading an ONNX file and its tensors."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from mgekit import limits
from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError
from mgekit.formats import input_protection
from mgekit.graph.inference import RULE_FAILURES

type OnnxSource = str | os.PathLike[str] | bytes | onnx.ModelProto


class OnnxFile:
    """A model's proto, and the only directory from which its external data may be read."""

    def __init__(self, source: OnnxSource) -> None:
        self._directory: Path | None = None
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            self._directory = path.absolute().parent.resolve()
            # In a download cache, the model and its data are symlinks into one blob directory.
            self._blob_directory = path.resolve().parent
            try:
                source = path.read_bytes()
            except OSError as error:
                raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from None
        if isinstance(source, bytes):
            try:
                source = onnx.ModelProto.FromString(source)
            except DecodeError:
                raise FormatError(
                    "source is not an ONNX model, or its protobuf is corrupt"
                ) from None
        if not isinstance(source, onnx.ModelProto):
            actual = type(source).__name__
            raise InputError(f"source must be a path, bytes or an onnx.ModelProto, got {actual}")
        if not source.graph.output:
            raise FormatError("source is not an ONNX model, or its graph has no outputs")
        self.proto = source
        #: Whether any tensor that was read is in float16.
        self.has_float16 = False
        self._checksums: dict[Path, str] = {}

    def read_tensor(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        """Return the value of `tensor`, in its ONNX dtype and rank."""
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError(f"dims must be non-negative, got {list(tensor.dims)}")
            if isinstance(tensor, onnx.SparseTensorProto):
                return self._read_sparse_tensor(tensor)
            self.has_float16 |= tensor.data_type == onnx.TensorProto.FLOAT16
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._read_external_data(tensor)
                tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type)
                tensor.raw_data = data
            return numpy_helper.to_array(tensor)
        except RULE_FAILURES as error:
            raise FormatError(f"the tensor {name!r} is corrupt: {error}") from None

    def _read_sparse_tensor(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.read_tensor(tensor.values), self.read_tensor(tensor.indices)
        limits.FOLDED_BYTES.check(math.prod(tensor.dims) * values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense

    def _read_external_data(self, tensor: onnx.TensorProto) -> bytes:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        context = f"the tensor {tensor.name!r} is stored in {location!r}"
        if self._directory is None:
            raise InputError(f"{context}; pass the model's path, so that its directory is known")
        relative = Path(location)
        # The anchor is tested first: merely resolving a Windows share would reach the network.
        resolved_path = None if relative.anchor else (self._directory / relative).resolve()
        is_blob = (
            resolved_path
            and resolved_path.parent == self._blob_directory
            and ".." not in relative.parts
        )
        if not resolved_path or not (resolved_path.is_relative_to(self._directory) or is_blob):
            raise FormatError(f"{context}, which resolves to a path outside the model's directory")
        path = self._directory / relative
        try:
            if not path.is_file():
                raise FormatError(f"{context}, which is not a file in the model's directory")
            size, offset = path.stat().st_size, int(fields.get("offset", 0))
            length = int(fields.get("length", size - offset))
            if offset < 0 or length < 0 or offset + length > size:
                raise FormatError(
                    f"{context}, which is too short: {size} bytes, for offset {offset} and "
                    f"length {length}"
                )
            input_protection.register_inputs(path)
            with path.open("rb") as file:
                # Other producers do not agree on what the checksum covers.
                if "checksum" in fields and self.proto.producer_name == "mgekit":
                    if path not in self._checksums:
                        self._checksums[path] = hashlib.file_digest(file, "sha1").hexdigest()
                    if self._checksums[path] != fields["checksum"]:
                        raise FormatError(f"{context}, whose checksum is not this model's")
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise FormatError(f"{context}, which cannot be read: {error.strerror}") from None
