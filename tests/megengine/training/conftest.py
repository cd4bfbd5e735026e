import pytest

from mgekit.megengine.lazy import eager


def select_runtime(name, monkeypatch):
    backend, _, device = name.partition("-")
    if backend != "numpy":
        module = pytest.importorskip(backend)
        if device and not module.cuda.is_available():
            pytest.skip("no CUDA device")
        monkeypatch.setattr(eager, "_MAX_NUMPY_ELEMENTS", 0)  # so that small graphs compile too
    previous = eager.get_selected_backend()
    eager.select_backend(backend, device or "cpu")
    yield name
    eager.select_backend(*previous)


@pytest.fixture(params=["numpy", "onnxruntime", "torch", "torch-cuda"])
def runtime(request, monkeypatch, caplog):
    yield from select_runtime(request.param, monkeypatch)
    assert "NumPy runs" not in "".join(record.getMessage() for record in caplog.get_records("call"))


@pytest.fixture(params=["torch", "torch-cuda"])
def torch_runtime(request, monkeypatch, caplog):
    yield from select_runtime(request.param, monkeypatch)
    assert "NumPy runs" not in "".join(record.getMessage() for record in caplog.get_records("call"))
