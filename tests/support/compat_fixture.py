"""A fixture that installs the compatibility layer for one test."""

import sys

import pytest

import mgekit.megengine


@pytest.fixture
def compat_layer(monkeypatch):
    for name in ("meta_path", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    for tensor_class in (mgekit.megengine.Tensor, mgekit.megengine.Parameter):
        monkeypatch.setattr(tensor_class, "__module__", tensor_class.__module__)
    original_modules = set(sys.modules)
    mgekit.megengine.install()
    yield mgekit.megengine
    for name in set(sys.modules) - original_modules:
        if name.split(".")[0] in ("megengine", "net", "repo_model", "repo_common"):
            del sys.modules[name]
