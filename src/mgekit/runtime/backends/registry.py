"""The back ends by name, and the choice among them for the arguments of a `Session`."""

import pkgutil
from importlib.util import find_spec

from mgekit.errors import InputError
from mgekit.runtime.backends.private_import import import_onnxruntime
from mgekit.runtime.backends.protocol import Backend, BackendOptions, logger
from mgekit.runtime.cpu_limit import get_cpu_limit

#: The class of each back end, which is imported only when a session uses it.
_BACKEND_CLASSES = {
    "onnxruntime": "mgekit.runtime.backends.onnxruntime.backend:OnnxRuntime",
    "openvino": "mgekit.runtime.backends.openvino:OpenVino",
    "torch": "mgekit.runtime.backends.torch.backend:Torch",
}
BACKENDS = ("auto", *_BACKEND_CLASSES, "numpy")
PRECISIONS = ("float32", "float16", "bfloat16")


def create_backends(
    name: str, threads: int | None, precision: str, device: str, is_single_run: bool = False
) -> list[Backend]:
    """Return the back ends to try, in order. NumPy runs what none of them supports."""
    if name not in BACKENDS:
        raise InputError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if threads is not None and (not hasattr(threads, "__index__") or threads < 1):
        raise InputError(f"threads must be a positive integer, got {threads!r}")
    thread_count = int(threads) if threads else get_cpu_limit()
    options = BackendOptions(thread_count, precision, *_parse_device(device), is_single_run)
    if name == "auto":
        name = _choose_backend(options)
    if name == "numpy":
        options.check_supported(name, ["cpu"], ["float32"])
        return []
    backends: list[Backend] = [pkgutil.resolve_name(_BACKEND_CLASSES[name])(options)]
    if fallback := backends[0].fallback:
        backends += create_backends(fallback, threads, "float32", device, is_single_run)
    return backends


def _choose_backend(options: BackendOptions) -> str:
    if options.device_type == "cuda" and options.precision == "float32":
        return "torch" if find_spec("torch") or not _has_onnxruntime_gpu() else "onnxruntime"
    if options.device_type != "cpu" or options.precision == "float16":
        return "torch"
    if options.precision == "bfloat16":
        return "openvino"
    if all(map(find_spec, ("onnxruntime", "onnx"))):
        return "onnxruntime"
    logger.warning("ONNX Runtime is not installed, so NumPy runs the model, which is slow")
    return "numpy"


def _has_onnxruntime_gpu() -> bool:
    if not find_spec("onnxruntime"):
        return False
    return "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()


def _parse_device(device: str) -> tuple[str, int]:
    device_type, _, index = str(device).partition(":")
    if device not in ("cpu", "mps") and (device_type != "cuda" or not (index or "0").isdecimal()):
        raise InputError(f"device must be 'cpu', 'cuda', 'cuda:<index>' or 'mps', got {device!r}")
    return device_type, int(index or 0)
