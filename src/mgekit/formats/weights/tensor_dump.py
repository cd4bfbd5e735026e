"""The file of one tensor that Lite's `io_bin_dump` and load_and_run's `--bin-io-dump` write.

It has three uint32 (the name's length, the dtype and 7), seven uint32 sizes of which the unused
are 0, the name, and the values. The name is a description: `var={id:3, name:y, slot:0}`.
"""

import re
import struct

from mgekit.dtypes import DType
from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.mge.wire.schema import RAW_DTYPE_CODES
from mgekit.formats.weights.entries import Entry, view_array

_HEADER = struct.Struct("<10I")
#: Only the first variable is the dumped one. Those after it are the inputs of its operator.
_VAR_NAME = re.compile(r"var=\{id:\d+,(?>.*? name:)(.*?), slot:\d+[,}]", re.DOTALL)


def read_tensor_dump(data: memoryview) -> Entry:
    """A quantized tensor is read as its stored integers, since the file does not store a scale."""
    if len(data) < _HEADER.size:
        raise FormatError(
            "the tensor dump is cut short: its header requires "
            f"{_HEADER.size} bytes, got {len(data)}"
        )
    name_length, code, _, *dims = _HEADER.unpack_from(data)
    type_name = next(
        (type_name for type_name, type_code in RAW_DTYPE_CODES.items() if type_code == code),
        "Unknown",
    )
    dtype = DType(type_name, 1.0 if type_name.startswith("Quantized") else None)
    if type_name == "Unknown" or dtype.bits < 8:
        raise UnsupportedError(f"mgekit cannot read a tensor dump of the dtype {dtype.name}")
    start = _HEADER.size + name_length
    while len(dims) > 1 and dims[-1] == 0:
        dims.pop()
    if len(data) == start and 0 not in dims and len(dims) < 7:
        raise FormatError("the tensor dump has no values: it is cut short, or its tensor was empty")
    name = str(data[_HEADER.size : start], "utf-8", "replace")
    if match := _VAR_NAME.match(name):
        name = match[1]
    array = view_array(data[start:], dtype.storage, dims)
    return Entry("", "tensor dump", children=[Entry(name, "array", array)])
