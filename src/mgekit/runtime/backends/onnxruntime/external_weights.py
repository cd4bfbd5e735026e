"""Zero-copy transfer of weights to ONNX Runtime."""

import os
from typing import Any

import numpy as np

from mgekit.dtypes import Array, get_dtype_name
from mgekit.formats.files import is_utf8_path
from mgekit.formats.mapped import MappedFile, locate_array
from mgekit.runtime.backends.private_import import import_onnxruntime

_ONNX_BFLOAT16 = 16


class ExternalWeights:
    """Passes each weight as an offset into the model's file, or else as a buffer."""

    def __init__(self) -> None:
        self._file: MappedFile | None = None
        self._arrays: dict[str, Array] = {}

    def store_array(self, name: str, array: Array) -> dict[str, str]:
        """Return the `external_data` entries of the initializer `name`."""
        location = locate_array(array) if array.flags.aligned else None
        if location and self._file in (None, location[0]) and is_utf8_path(location[0].path):
            self._file, offset = location
            file_name = os.path.basename(self._file.path)
            return {"location": file_name, "offset": str(offset), "length": str(array.nbytes)}
        self._arrays[name] = np.require(array, None, ["C", "A"])
        return {"location": "memory"}

    def is_file_replaced(self) -> bool:
        """Whether ONNX Runtime, which opens the file by its path, may have read another file."""
        return self._file is not None and not self._file.is_at_path()

    def configure_session(self, options: Any) -> None:
        if self._file is not None:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, os.path.dirname(self._file.path))
        # By default ONNX Runtime would copy the buffers.
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        self._values = [_create_ort_value(array) for array in self._arrays.values()]
        options.add_external_initializers(list(self._arrays), self._values)


def _create_ort_value(array: Array) -> Any:
    ort_value = import_onnxruntime().OrtValue
    if get_dtype_name(array.dtype) == "bfloat16":
        return ort_value.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _ONNX_BFLOAT16)
    return ort_value.ortvalue_from_numpy(array)
