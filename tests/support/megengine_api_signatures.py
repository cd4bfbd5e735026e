"""Compares the signatures of all of MegEngine's public callables with the compatibility layer's.

python tests/support/megengine_api_signatures.py FILE  (under MegEngine) writes the signatures.
python -m mgekit.megengine tests/support/megengine_api_signatures.py FILE  prints the differences.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import megengine

#: The modules that `import megengine` does not import.
OPTIONAL_MODULES = "network module_stats comp_graph_tools bn_fusion module_utils"


def describe_parameters(function):
    """Return the kind, the name and the default of each parameter. "?" is any other default."""
    rows = []
    for parameter in inspect.signature(function).parameters.values():
        default = float(x) if type(x := parameter.default) is int else x
        is_literal = default is None or type(default) in (str, bool, float, tuple)
        text = "" if default is parameter.empty else repr(default) if is_literal else "?"
        rows.append((parameter.kind.name, parameter.name, text))
    return [row for row in rows if row[1] not in ("self", "cls")]


def iterate_callables(module):
    for name, member in list(vars(module).items()):
        if name.startswith("_") or getattr(member, "__module__", None) != module.__name__:
            continue
        if inspect.isfunction(member):
            yield name, member
        elif inspect.isclass(member):
            for key, method in inspect.getmembers(member, inspect.isfunction):
                if key == "__init__" or not key.startswith("_"):
                    yield f"{name}.{key}", method


def collect_signatures():
    for name in OPTIONAL_MODULES.split():
        importlib.import_module(f"megengine.utils.{name}")
    return {
        f"{module_name}:{name}": describe_parameters(function)
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("megengine.") and "xla" not in module_name
        for name, function in iterate_callables(module)
    }


def is_compatible(actual, expected):
    """Whether `actual` has each expected parameter, at its index and with its default."""
    defaults = {name: default for _, name, default in actual}
    has_variadic = any(kind.startswith("VAR_") for kind, _, _ in actual)
    for index, (kind, name, default) in enumerate(expected):
        if kind.startswith("VAR_") or (has_variadic and name not in defaults):
            continue
        if name not in defaults or (default not in ("", "?") and default != defaults[name]):
            return False
        if default and not defaults[name]:
            return False
        if kind != "KEYWORD_ONLY" and [row[1] for row in actual[index : index + 1]] != [name]:
            return False
    return True


def find_differences(signatures):
    """Return the qualified name of each incompatible callable. Missing names are skipped."""
    names = set()
    for key, expected in signatures.items():
        module_name, path = key.split(":")
        try:
            member = importlib.import_module(module_name)
            for name in path.split("."):
                member = getattr(member, name)
        except (ImportError, AttributeError):  # fmt: skip
            continue
        if inspect.isfunction(member) and not is_compatible(describe_parameters(member), expected):
            names.add(member.__qualname__)
    return sorted(names)


if __name__ == "__main__":
    if megengine.__name__ == "megengine":
        Path(sys.argv[1]).write_text(json.dumps(collect_signatures()))
    else:
        print(json.dumps(find_differences(json.loads(Path(sys.argv[1]).read_text()))))
