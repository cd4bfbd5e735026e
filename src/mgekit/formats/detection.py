"""Detection of a file's format from its contents, never from its name."""

import re
from enum import Enum

from mgekit.errors import FormatError, MgekitError, UnsupportedError


class FileFormat(Enum):
    """Each value is a noun phrase for error messages."""

    V0 = "a MegEngine graph (v0, MGBS)"
    V1 = "a MegEngine graph (v1, MGBC)"
    V2 = "a MegEngine graph (v2)"
    TESTS = "a MegEngine graph with embedded tests"
    PACKAGE = "a MegEngine Lite package"
    MEGBRAIN = "a graph in MegBrain's closed format (mgb0001)"
    PICKLE = "a Python pickle, such as a checkpoint"
    ONNX = "an ONNX model"
    SAFETENSORS = "a safetensors file"
    NPZ = "a NumPy .npz archive"
    NPY = "a NumPy .npy array"
    TENSOR_DUMP = "a tensor that MegEngine Lite dumped"
    IMAGE = "an image"
    VIDEO = "a video"
    AUDIO = "an audio file"
    PDF = "a PDF document"
    DICOM = "a DICOM file"
    HDF5 = "an HDF5 file"
    TFLITE = "a TFLite model"
    PYTORCH = "a PyTorch archive"
    ARCHIVE = "a compressed archive"
    LFS_POINTER = "a Git LFS pointer"
    HTML = "an HTML page"
    TEXT = "a text file"
    EMPTY = "an empty file"
    UNKNOWN = "no kind of file that mgekit knows"


#: The formats that are one unwrapped graph, with the names of their containers.
CONTAINERS = {FileFormat.V0: "v0", FileFormat.V1: "v1", FileFormat.V2: "v2"}
#: The formats that `mgekit.load` reads.
GRAPHS = (*CONTAINERS, FileFormat.TESTS, FileFormat.PACKAGE)
#: The formats that contain arrays and no graph.
WEIGHTS = (
    FileFormat.PICKLE,
    FileFormat.SAFETENSORS,
    FileFormat.NPZ,
    FileFormat.NPY,
    FileFormat.TENSOR_DUMP,
)

_PREFIXES = {
    b"mgbtest0": FileFormat.TESTS,
    b"packed_model": FileFormat.PACKAGE,
    b"MGBS\0\0\0\0": FileFormat.V0,
    b"MGBC\0\0\0\0": FileFormat.V1,
    b"mgb0001": FileFormat.MEGBRAIN,
    b"mgb0000a": FileFormat.MEGBRAIN,
    b"\x93NUMPY": FileFormat.NPY,
    b"%PDF-": FileFormat.PDF,
    b"\x89HDF\r\n": FileFormat.HDF5,
    b"version https://git-lfs": FileFormat.LFS_POINTER,
}
_COMPRESSED = (b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!", b"BZh9")
_IMAGE = (
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|BM....\0{4}|P[1-6f]\s+[#\d]|II[*+]\0|MM\0[*+]"
    rb"|RIFF....WEBP|\0\0..ftyp(avi[fs]|hei[cx]|m[is]f1)"
    rb"|\0\0\0\x0c(jP  |JXL )|v/1\x01|#\?RADIANCE|8BPS\0|PF\s+\d|P7\s+[A-Z]{5}"
)
#: The signatures of other files that are common in a dataset.
_MEDIA_PATTERNS = {
    FileFormat.AUDIO: rb"(?s)RIFF....WAVE|ID3[\x02-\x04]|fLaC\0|OggS\0|\0\0..ftypM4A",
    FileFormat.VIDEO: (
        rb"(?s)\0\0..(ftyp|moov|mdat)|RIFF....AVI |\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01\xba|0&\xb2u"
        rb"|YUV4MPEG2"
    ),
    FileFormat.DICOM: rb"(?s).{128}DICM\x02\0",
}
_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # its magic number, pickled
_READ_WEIGHTS = (
    "the file has no graph; read its weights with mgekit.load_weights or `mgekit convert`"
)
_REMEDIES = {
    FileFormat.MEGBRAIN: (
        "no open release reads it; ask its author for a dump in the FlatBuffers format"
    ),
    FileFormat.PICKLE: (
        f"{_READ_WEIGHTS}, or build a graph from the model's source with `mgekit trace`"
    ),
    FileFormat.SAFETENSORS: _READ_WEIGHTS,
    FileFormat.NPZ: "the file has no graph; pass it as an input, or read it with numpy.load",
    FileFormat.NPY: "the file has no graph; pass it as an input, or read it with numpy.load",
    FileFormat.TENSOR_DUMP: "pass it as an input, or read it with mgekit.load_weights",
    FileFormat.IMAGE: "pass it as an input to a model",
    FileFormat.VIDEO: "extract its frames to a directory of images, for example with ffmpeg",
    **dict.fromkeys(
        (FileFormat.AUDIO, FileFormat.PDF, FileFormat.DICOM, FileFormat.HDF5),
        "convert its content to .npy files or images",
    ),
    FileFormat.TFLITE: "only `mgekit run`, `eval`, `diff`, `bench` and `info` read it",
    FileFormat.ONNX: "import it with mgekit.from_onnx or `mgekit convert`",
    FileFormat.PYTORCH: "export it to ONNX with PyTorch, then use `mgekit convert`",
    FileFormat.ARCHIVE: "unpack it first",
    FileFormat.LFS_POINTER: "fetch the real file with `git lfs pull`",
    FileFormat.HTML: "the download returned a web page; download the raw file again",
    FileFormat.TEXT: "check the path, or download the model again",
    FileFormat.EMPTY: "download or dump the model again",
    FileFormat.UNKNOWN: (
        "if it is an encrypted model, pass its cipher and key; otherwise it is damaged"
    ),
}


def detect_format(data: bytes | memoryview) -> FileFormat:
    head = bytes(data[:1024])
    if not head:
        return FileFormat.EMPTY
    if head[8:12] == b"mgv2":  # first, since its size word can look like anything
        return FileFormat.V2
    if head[4:8] == b"TFL3":
        return FileFormat.TFLITE
    for prefix, file_format in _PREFIXES.items():
        if head.startswith(prefix):
            return file_format
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") < 2**32:
        return FileFormat.SAFETENSORS
    if re.match(rb"\x80[\x02-\x05]", head):
        return FileFormat.PYTORCH if _OLD_TORCH in head[:32] else FileFormat.PICKLE
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _detect_zip_format(head, bytes(data[-(2**16) :]))
    if head.startswith(_COMPRESSED) or head[257:262] == b"ustar":
        return FileFormat.ARCHIVE
    if re.match(_IMAGE, head):
        return FileFormat.IMAGE
    for file_format, pattern in _MEDIA_PATTERNS.items():
        if re.match(pattern, head):
            return file_format
    # The name length, the dtype code, and the maximum rank.
    if re.match(rb"(?s)...\0(.\0\0|.\x86\x01)\0\x07\0\0\0", head):
        return FileFormat.TENSOR_DUMP
    # ir_version, then the key of another field of ModelProto.
    if re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42\x72]", head):
        return FileFormat.ONNX
    if re.match(rb"(\(dp\d+\n|\(lp\d+\n|\}q[\0\1]|\]q[\0\1]|c[\w.]+\n\w+\n[pq])", head):
        return FileFormat.PICKLE  # protocols 0 and 1
    if re.match(rb"(?is)(\xef\xbb\xbf)?\s*(?=<).*<(!doctype html|html|head|body)", head):
        return FileFormat.HTML
    return FileFormat.UNKNOWN if re.search(rb"[\0-\x08\x0e-\x1f]", head) else FileFormat.TEXT


def _detect_zip_format(head: bytes, tail: bytes) -> FileFormat:
    if head.startswith(b"PK\x05\x06"):  # an empty archive, as NumPy writes it for no arrays
        return FileFormat.NPZ
    first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if first_name.endswith(b".npy"):
        return FileFormat.NPZ
    return (
        FileFormat.PYTORCH
        if b"data.pkl" in first_name or b"data.pkl" in tail
        else FileFormat.ARCHIVE
    )


def is_traced_module_pickle(data: bytes | memoryview) -> bool:
    """Whether `data` is a pickle that references TracedModule in its first kilobyte."""
    head = bytes(data[:1024])
    return (
        b"megengine.traced_module.traced_module" in head
        and detect_format(head) is FileFormat.PICKLE
    )


def create_wrong_format_error(
    file_format: FileFormat, expected: str = "a MegEngine graph"
) -> MgekitError:
    """Create the error for an unexpected format, which names the format and the remedy."""
    if file_format is FileFormat.MEGBRAIN:
        return UnsupportedError(f"this is {file_format.value}: {_REMEDIES[file_format]}")
    description = (
        f"not {expected}"
        if file_format is FileFormat.UNKNOWN
        else f"{file_format.value}, not {expected}"
    )
    return FormatError(
        f"this is {description}: {_REMEDIES.get(file_format, 'read it with mgekit.load')}"
    )
