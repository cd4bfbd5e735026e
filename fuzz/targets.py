"""The fuzz targets. Any exception other than an `MgekitError` is a finding."""

import contextlib
import io
import json
import pickle
import warnings
from pathlib import Path

import numpy as np

import mgekit
from mgekit import cli, params
from mgekit.data import input_generation
from mgekit.extend import RawDumpContext, RawLoadContext
from mgekit.formats import weights as checkpoint
from mgekit.formats.detection import CONTAINERS, detect_format
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.wire import schema
from mgekit.operators.control.loop import infer_trip_count
from mgekit.verification import embedded_tests

TESTS = Path(__file__).parent.parent / "tests"
RAW_PARAMS = [schema.get_param_class(table) for table in schema.PODS] + [params.NMSKeep]
WEIGHT_FORMATS = ("pickle", "safetensors", "npz")
MAX_TRIP_COUNT = 50
#: A valid model may require any amount of work, so the limits keep the fuzzed ones small.
SMALL_TENSORS = dict.fromkeys(["MGEKIT_MAX_TENSOR_BYTES", "MGEKIT_MAX_TRIAL_BYTES"], str(2**22))


def fuzz_containers(data, **options):
    """Load and validate. A loaded model must be saved or rejected, and a saved one must load."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        saved = io.BytesIO()
        try:
            file = ModelFile(data, **options)
            mgekit.save(file.model, saved, format=("v0", "v1", "v2")[len(data) // 4 % 3])
        except mgekit.MgekitError:
            return
        assert ModelFile(saved.getvalue()).model.output_names == file.model.output_names
        with contextlib.suppress(mgekit.MgekitError):
            file.find_problems()


def fuzz_wrappers(data):
    """The last byte selects the cipher of a file without a header."""
    names = [None, ciphers.AES, ciphers.RC4, ciphers.FAST_RC4]
    fuzz_containers(data[:-1], cipher=names[data[-1] % 4 if data else 0])


def fuzz_raw_stream(data):
    """The first byte selects the type to read, and whether it has a tag. It must round-trip."""
    choice, has_tags = divmod(data[0] if data else 0, 2)
    context = RawLoadContext(io.BytesIO(data[1:]), bool(has_tags))
    others = [context.read_dtype, context.read_buffer, context.read_tensor]
    try:
        if choice >= len(RAW_PARAMS):
            others[choice % 3]()
            return
        param = context.read_param(RAW_PARAMS[choice])
    except mgekit.FormatError:
        return
    stream = io.BytesIO()
    RawDumpContext(stream).write_param(param)
    assert repr(RawLoadContext(stream.getvalue()).read_param(type(param))) == repr(param)


def fuzz_checkpoints(data):
    """Describe and read. Weights must be written or rejected, and written ones must be readable."""
    saved = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            json.dumps(checkpoint.read_weight_tree(data).as_dict(), allow_nan=False)
            weights = mgekit.load_weights(
                data, shapes=(None, "pytorch", "megengine")[len(data) % 3]
            )
        mgekit.save_weights(weights, saved, format=WEIGHT_FORMATS[len(data) // 3 % 3])
    except mgekit.MgekitError:
        return False
    shapes = {key: array.shape for key, array in mgekit.load_weights(saved.getvalue()).items()}
    assert shapes == {key: array.shape for key, array in weights.items()}
    return True


def _has_small_trip_counts(operators):
    """A valid Loop may never terminate, so only those with a small constant trip count are run."""
    bodies = [op.data for op in operators if op.type == "Loop"]
    return all(
        0 < (infer_trip_count(b) or 0) <= MAX_TRIP_COUNT and _has_small_trip_counts(b.operators)
        for b in bodies
    )


def fuzz_sessions(data):
    """Run on both back ends, and export. Return the stages that succeeded."""
    passed = []
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(mgekit.MgekitError):
        model = embedded_tests.remove_side_effects(mgekit.load(data))
        passed.append("load")
        with contextlib.suppress(mgekit.MgekitError):
            mgekit.to_onnx(model).SerializeToString()
            passed.append("to_onnx")
        if _has_small_trip_counts(model.operators):
            feeds = input_generation.generate_inputs(model)
            passed.append("generated inputs")
            for backend in ("numpy", "onnxruntime"):
                with contextlib.suppress(mgekit.MgekitError):
                    mgekit.Session(model, backend=backend, threads=1).run(feeds)
                    passed.append(f"Session on {backend}")
    return passed


def fuzz_commands(data, directory, suffix):
    """Run `info`, `check` and `convert` to a file with `suffix`. Return those that succeeded."""
    source, passed = Path(directory, "source"), []
    source.write_bytes(data)
    for command, *target in (
        ["info"],
        ["check"],
        ["convert", str(Path(directory, "out" + suffix))],
    ):
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(mgekit.MgekitError),
        ):
            # `main` would catch every exception.
            cli._dispatch_command([command, str(source), *target])
            passed.append(f"convert to {suffix}" if target else command)
    return passed


def _generate_checkpoint_seeds():
    yield from (path.read_bytes() for path in sorted((TESTS / "fixtures/checkpoints").iterdir()))
    arrays = {"a.weight": np.ones((2, 1, 1, 1, 2), ">f2").T, "a.bias": np.ones((1, 2, 1, 1), "i1")}
    nested = {**arrays, 1: [np.float32(2), {3}, (b"", 2**70, "x")], "o": np.array([1, None])}
    yield from (pickle.dumps(nested, protocol) for protocol in range(6))
    for format in WEIGHT_FORMATS:
        stream = io.BytesIO()
        mgekit.save_weights(arrays, stream, format=format)
        yield stream.getvalue()
    stream = io.BytesIO()
    np.save(stream, arrays["a.weight"])
    yield stream.getvalue()


def load_seeds(target, directories=(TESTS,)):
    if target is fuzz_checkpoints:
        return list(_generate_checkpoint_seeds())
    if target is fuzz_raw_stream:
        return list(_generate_raw_seeds())
    files = [
        p.read_bytes() for directory in directories for p in sorted(Path(directory).rglob("*.mge"))
    ]
    files = [
        data
        for data in files
        if (detect_format(data) in CONTAINERS) == (target is not fuzz_wrappers)
    ]
    if target is not fuzz_wrappers:
        return files
    return [data + bytes([cipher]) for data in files for cipher in range(4)]


def _generate_raw_seeds():
    for first in range(256):
        stream = io.BytesIO()
        context = RawDumpContext(stream, bool(first % 2))
        if first // 2 < len(RAW_PARAMS):
            context.write_param(RAW_PARAMS[first // 2]())
        else:
            context.write_tensor([[1, 2, 3]], mgekit.ops.quantized_dtype("quint4", 0.5, 1))
        yield bytes([first]) + stream.getvalue()


TARGETS = {
    "containers": fuzz_containers,
    "wrappers": fuzz_wrappers,
    "raw": fuzz_raw_stream,
    "checkpoints": fuzz_checkpoints,
    "sessions": fuzz_sessions,
}
