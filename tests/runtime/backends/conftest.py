import pytest

from mgekit.runtime.backends.onnxruntime import backend


@pytest.fixture
def record_graphs(monkeypatch):
    """A function that returns a list, to which ONNX Runtime's pass `name` appends each result."""

    def patch_pass(name):
        graphs, run_pass = [], getattr(backend, name)
        monkeypatch.setattr(
            backend, name, lambda *a, **k: graphs.append(run_pass(*a, **k)) or graphs[-1]
        )
        return graphs

    return patch_pass
