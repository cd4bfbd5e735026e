"""The ONNX target."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mgekit.api.convert.export_driver import StagedFiles
from mgekit.dtypes import Array
from mgekit.export.onnx.exporter import export_onnx
from mgekit.export.onnx.protobuf import pb
from mgekit.export.onnx.serialize import ExternalDataStore
from mgekit.formats import files, input_protection
from mgekit.formats.mapped import borrow_views, check_files
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.verification.comparator import RunFunction
from mgekit.verification.onnx_runner import OnnxRunner

#: A protobuf must be smaller than 2 GiB, of which 64 MiB are reserved for the graph.
EXTERNAL_DATA_THRESHOLD = 2**31 - 2**26
#: Large tensors start at a multiple of the mmap granularity of every operating system.
_MMAP_ALIGNMENT = 2**16
_MIN_ALIGNMENT = 64


def write_onnx(model: Model, shapes: Shapes, staged: StagedFiles) -> RunFunction:
    conversion = staged.conversion
    file = staged.open_file(conversion.target)
    with borrow_views(check_files(model)):  # the proto or the weight file gets the only copy
        proto = _create_proto(model, shapes, staged)
    files.write_all(file, proto.SerializeToString())
    file.flush()
    # The runner reads the weights from the file, so their copies in `proto` can be freed.
    ports = pb.GraphProto(input=proto.graph.input, output=proto.graph.output)
    runner = OnnxRunner(pb.ModelProto(graph=ports), os.path.dirname(file.name))
    if conversion.check:
        with conversion.source.prefix_errors():
            runner.start_loading(file.name, staged.enter_context(ThreadPoolExecutor(1)))
    return runner.run_model


def _create_proto(model: Model, shapes: Shapes, staged: StagedFiles) -> pb.ModelProto:
    """Export `model`. If the proto would be too large, write its weights to a separate file."""
    conversion, options = staged.conversion, staged.conversion.options

    # Folding can create constants, so their total size is known only after the export.
    deferred: dict[str, Array] = {}

    def defer_tensor(name: str, array: Array) -> dict[str, str]:
        deferred[name] = array
        return {}

    with conversion.source.prefix_errors():
        proto = export_onnx(
            model, shapes, options.opset, defer_tensor, options.exact, options.runtime
        )
    store = None
    if sum(array.nbytes for array in deferred.values()) >= EXTERNAL_DATA_THRESHOLD:
        path, store = staged.cleanup.enter_context(create_external_data_file(conversion.target))
        conversion.files.append(path)
        conversion.notes.append(f"The weights are in {path}, which must stay beside the model.")
    for tensor in proto.graph.initializer:
        if (array := deferred.pop(tensor.name, None)) is None:
            continue
        if store is None:
            tensor.ClearField("data_location")
            tensor.raw_data = array.tobytes()
        else:
            for key, value in store(tensor.name, array).items():
                tensor.external_data.add(key=key, value=value)
    if store is not None:
        with open(path, "rb") as data_file:
            checksum = hashlib.file_digest(data_file, "sha1").hexdigest()  # as ONNX specifies
        for tensor in proto.graph.initializer:
            if tensor.external_data:
                tensor.external_data.add(key="checksum", value=checksum)
    return proto


@contextlib.contextmanager
def create_external_data_file(target: str) -> Iterator[tuple[str, ExternalDataStore]]:
    """Create a weight file beside `target`, which is removed if the block fails.

    Its name is one that no file has and that the old `target` does not refer to, so neither a
    crash nor a concurrent conversion can pair a model with another model's weights.
    """
    with input_protection.suspend_registration():
        old_model = files.map_bytes(target) if os.path.isfile(target) else b""
    for index in itertools.count():
        path = f"{os.path.realpath(target)}{f'.{index}' if index else ''}.data"
        if not re.search(re.escape(os.fsencode(os.path.basename(path))), old_model):
            with contextlib.suppress(FileExistsError), open(path, "xb"):
                break
    try:
        yield path, lambda name, array: _append_tensor(path, array)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _append_tensor(path: str, array: Array) -> dict[str, str]:
    # Closed each time: on Windows, ONNX Runtime cannot read a file that is open for writing.
    with open(path, "ab") as file:
        is_large = array.nbytes >= 16 * _MMAP_ALIGNMENT
        file.write(bytes(-file.tell() % (_MMAP_ALIGNMENT if is_large else _MIN_ALIGNMENT)))
        offset = file.tell()
        files.write_all(file, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        file.flush()
        os.fsync(file.fileno())
    return {"location": os.path.basename(path), "offset": str(offset), "length": str(array.nbytes)}
