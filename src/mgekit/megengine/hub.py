"""`megengine.hub`, without downloads: an error names what to fetch and where to store it."""

import builtins
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mgekit.errors import InputError
from mgekit.megengine import serialization


def _get_cache_directory() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return Path(os.environ.get("MGE_HOME", f"{cache}/megengine")).expanduser()


def load_serialized_obj_from_url(url: str, model_dir: str | None = None) -> Any:
    """Load the file for `url` from `model_dir`, or from MegEngine's download cache."""
    directory = model_dir or _get_cache_directory() / "serialized"
    name = url.partition("?")[0].rpartition("/")[2]
    path = Path(directory, f"{hashlib.sha256(url.encode()).hexdigest()[:6]}_{name}").expanduser()
    if not path.is_file():
        raise InputError(
            f"mgekit does not download files. Fetch {url} and save it as {path}. Or build the "
            "model without pretrained=True, and call load_state_dict(megengine.load(FILE))"
        )
    return serialization.load(path)


class pretrained:
    """Adds the argument `pretrained` to a function that builds a model."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(func)
        def build_model(pretrained: bool = False, **kwargs: Any) -> Any:
            model = func(**kwargs)
            if pretrained:
                model.load_state_dict(load_serialized_obj_from_url(self.url))
            return model

        return build_model


def _find_checkout(repo_info: str, git_host: str, use_cache: bool, commit: str | None) -> Path:
    """Return `repo_info` if it is a directory, or else its checkout in MegEngine's cache."""
    if Path(repo_info, "hubconf.py").is_file():
        if commit:
            raise InputError(f"commit must be None for the directory {repo_info}, got {commit!r}")
        return Path(repo_info).resolve()
    repository, _, branch = str(repo_info).partition(":")
    parts = [repository.replace("/", "_"), (branch or "master").replace("/", "_"), commit]
    digest = hashlib.sha1("_".join(filter(None, parts)).encode()).hexdigest()[:16]
    directory = _get_cache_directory() / "hub" / f"1_13_0_{digest}"
    if not (use_cache and (directory / "hubconf.py").is_file()):
        raise InputError(
            f"mgekit does not download repositories. Clone {git_host}/{repository} and pass its "
            f"directory as repo_info, or clone it to {directory} and pass use_cache=True"
        )
    return directory


def import_module(
    repo_info: str,
    git_host: str = "github.com",
    use_cache: bool = True,
    commit: str | None = None,
    protocol: str = "HTTPS",
) -> ModuleType:
    """Run the `hubconf.py` of a local checkout, and return it."""
    if protocol not in ("HTTPS", "SSH"):
        raise InputError(f"protocol must be 'HTTPS' or 'SSH', got {protocol!r}")
    directory = _find_checkout(repo_info, git_host, use_cache, commit)
    spec: Any = importlib.util.spec_from_file_location("hubconf", directory / "hubconf.py")
    module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(directory))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(directory))
    return module


def _get_entry(module: ModuleType, entry: str) -> Any:
    if not callable(function := getattr(module, entry, None)):
        raise RuntimeError(f"entry must be a callable of {module.__file__}, got {entry!r}")
    return function


def load(repo_info: str, entry: str, *args: Any, **kwargs: Any) -> Any:
    """Call `entry` of a checkout. It receives the arguments that `import_module` does not take."""
    option_names = kwargs.keys() & {"git_host", "use_cache", "commit", "protocol"}
    module = import_module(repo_info, **{name: kwargs.pop(name) for name in option_names})
    dependencies = getattr(module, "dependencies", None) or ()
    if missing := [name for name in dependencies if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"{module.__file__} requires the missing packages {missing}")
    return _get_entry(module, entry)(*args, **kwargs)


def list(repo_info: str, *args: Any, **kwargs: Any) -> builtins.list[str]:
    """Return the names of a checkout's entries. The arguments are those of `import_module`."""
    members = vars(import_module(repo_info, *args, **kwargs))
    return sorted(name for name, x in members.items() if callable(x) and not name.startswith("__"))


def help(repo_info: str, entry: str, *args: Any, **kwargs: Any) -> str | None:
    """Return the docstring of `entry`. The other arguments are those of `import_module`."""
    return _get_entry(import_module(repo_info, *args, **kwargs), entry).__doc__
