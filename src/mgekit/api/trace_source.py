"""Implements `mgekit trace`: builds a model from source, loads a checkpoint, and converts it."""

import contextlib
import importlib.util
import inspect
import os
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mgekit.api import convert
from mgekit.api.trace import Tracer, describe_user_error
from mgekit.data import input_generation
from mgekit.data.input_spec import (
    DeferredShapes,
    get_input_names,
    get_only_input,
    quote_names,
    resolve_shapes,
)
from mgekit.data.preprocessing import ImagePreparation
from mgekit.dtypes import FLOAT32, Array
from mgekit.errors import InputError, MgekitError
from mgekit.export.pytorch.state_dict_keys import AUXILIARY_KEYS, escape_key
from mgekit.formats import arrays, files, input_protection
from mgekit.formats.detection import FileFormat, detect_format
from mgekit.formats.weights import load_weights
from mgekit.formats.weights.pytorch import convert_shapes, unwrap_state_dict
from mgekit.megengine.bound_call import BoundCall
from mgekit.megengine.installation import install
from mgekit.megengine.module.module import Module

_MAX_LISTED_KEYS = 40


@input_protection.protect_inputs()
def trace_source(
    path: str,
    expression: str,
    target: str,
    *,
    weights: str | None,
    within: str | None,
    allow_missing: bool,
    input_paths: Sequence[tuple[str, str]],
    preparation: ImagePreparation,
    shapes: DeferredShapes | None,
    arguments: Mapping[str, str],
    import_paths: Sequence[str],
    allow_frozen: bool,
    check: bool,
    opset: int | None,
) -> convert.ConversionReport:
    """Trace the value of `expression` in the file `path`, and convert it. This runs user code.

    `input_paths` has pairs of an input name, which may be empty, and a path. `arguments` maps the
    model's other parameters to Python expressions.
    """
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    source_file = Path(path).resolve()
    if (format := convert.infer_target_format(target)) is None:
        raise InputError(f"target must end in {convert.COMMON_SUFFIXES}, got {target!r}")
    input_protection.register_inputs(source_file, weights)
    input_protection.check_outputs(target)
    install()
    notes: list[str] = []
    with _register_opened_files(), _isolate_user_code():
        namespace = {"np": np, "SimpleNamespace": SimpleNamespace}
        namespace |= _import_file(source_file, import_paths)
        network = _build_network(expression, namespace, source_file)
        if isinstance(network, Module):
            network.eval()
        notes += _load_checkpoint(network, weights, within, allow_missing)
        argument_values = {name: eval(code, namespace) for name, code in arguments.items()}
        call, input_shapes = _create_call(
            network, argument_values, input_paths, preparation, shapes, notes
        )
        tracer = Tracer(call, input_shapes, allow_frozen)
        model = tracer.trace_model(check)
    used = get_input_names(model)
    if unused := [name for name in tracer.arrays if name not in used]:
        notes.append(f"Removed inputs that no output depends on: {quote_names(unused)}.")
    option_names = convert.TARGET_FORMATS[format].option_names
    examples = {name: np.atleast_1d(tracer.arrays[name]) for name in used}
    used_shapes = {name: shape for name, shape in tracer.shapes.items() if name in used}
    # A .mge has only example shapes, and so needs no dynamic dimensions.
    is_export = "shapes" in option_names and "package" not in option_names
    report = convert.convert(
        model,
        target,
        inputs=examples if "inputs" in option_names else None,
        shapes=used_shapes if is_export else None,
        check=check,
        opset=opset,
        dump_bugs="keep" if "dump_bugs" in option_names else "auto",  # the source is not a dump
    )
    return replace(report, notes=(*notes, *tracer.notes, *tracer.warnings, *report.notes))


@contextlib.contextmanager
def _register_opened_files() -> Iterator[None]:
    """Protect the modules that the user's code imports, and the files that it opens for reading."""
    paths: set[object] = set()
    is_recording = True

    def record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
        if is_recording and event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            path, _, flags = arguments
            if not flags & os.O_WRONLY:
                paths.add(os.path.abspath(os.fsdecode(path)))

    sys.addaudithook(record_open_event)  # it cannot be removed
    try:
        yield
    finally:
        is_recording = False
    # A module that has cached bytecode is imported without opening its source.
    modules = [x for x in list(sys.modules.values()) if isinstance(x, ModuleType)]
    input_protection.register_inputs(*paths, *(vars(x).get("__file__") for x in modules))


@contextlib.contextmanager
def _isolate_user_code() -> Iterator[None]:
    """Report exceptions as errors of the user's code, and redirect its output to stderr."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except MgekitError as error:
        error.args = (describe_user_error(error),)
        raise
    except (Exception, SystemExit) as error:
        message = describe_user_error(error)
        if isinstance(error, ModuleNotFoundError):
            message += "; install the module, or add its directory with import_paths="
        raise InputError(message) from error


def _import_file(file: Path, import_paths: Sequence[str]) -> dict[str, Any]:
    """Import `file` as its repository would, so that its relative and absolute imports work."""
    parents = list(file.parents)
    root = next((parent for parent in parents if (parent / ".git").exists()), None)
    root = root or (Path.cwd() if Path.cwd() in parents else None)
    # Without a repository, the root is usually the parent of the outermost package.
    package_depth = next(i for i, x in enumerate(parents) if not (x / "__init__.py").exists())
    directories = parents[: max(parents.index(root) if root else 1, package_depth) + 1][::-1]
    sys.path[:0] = [*(os.path.abspath(path) for path in import_paths), *map(str, directories)]
    argv, sys.argv = sys.argv, [str(file)]  # some files parse their arguments when imported
    try:
        for directory in directories if root or package_depth else directories[::-1]:
            parts = file.relative_to(directory).with_suffix("").parts
            if all("." not in part for part in parts) and _is_imported_from(parts[0], directory):
                name = ".".join(parts).removesuffix(".__init__")
                try:
                    return vars(importlib.import_module(name))
                except ImportError as error:
                    if "relative import" not in str(error) or directory == directories[0]:
                        raise
        return runpy.run_path(str(file))
    finally:
        sys.argv = argv


def _is_imported_from(name: str, directory: Path) -> bool:
    """Whether `import name` resolves within `directory`, and not to a library of that name."""
    spec = importlib.util.find_spec(name)
    locations = [] if spec is None else [spec.origin, *(spec.submodule_search_locations or ())]
    return any(location and Path(location).parent == directory for location in locations)


def _build_network(expression: str, namespace: dict[str, Any], file: Path) -> Any:
    if expression.isidentifier() and expression not in namespace:
        classes = [k for k, x in namespace.items() if isinstance(x, type) and issubclass(x, Module)]
        raise InputError(
            f"{file.name} does not define {expression!r}; its Module classes are "
            f"{quote_names(classes)}"
        )
    network = eval(expression, namespace)
    # A class, or a function without required parameters, is a factory for the model.
    is_factory = inspect.isfunction(network) and not _list_required_parameters(network)
    if isinstance(network, type) or is_factory:
        network = network()
    if not callable(network):
        raise InputError(f"{expression} must evaluate to a callable, got {type(network).__name__}")
    return network


def _list_required_parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in named if p.default is p.empty]


def _load_checkpoint(
    network: Any, path: str | None, within: str | None, allow_missing: bool
) -> list[str]:
    """Load the weights at `path` into `network`, and return notes for the report."""
    module = getattr(network, "__self__", network)  # as in `Net().inference`
    if not isinstance(module, Module):
        if path:
            raise InputError(
                f"weights= requires a Module or one of its methods, got {type(network).__name__}"
            )
        return []
    module.eval()
    expected_shapes = {key: tensor._tuple_shape for key, tensor, _ in module._iterate_state()}
    keys = list(expected_shapes)
    if path is None:
        has_random_weights = any(
            callable(x._var.owner.tensors[0].source)
            for x in module.parameters()
            if x._var.owner.tensors
        )
        return ["Without weights=, the weights are random."] if has_random_weights else []
    prefix, state_dict = unwrap_state_dict(load_weights(path, within=within), keys)
    state_dict = _convert_pytorch_weights(state_dict, expected_shapes)
    notes = [f"The weights are those under {prefix[:-1]!r}."] if prefix else []
    problems = []
    if missing := [key for key in keys if key not in state_dict]:
        problems.append(f"Missing from the checkpoint: {_format_keys(missing)}.")
    if unexpected := sorted(state_dict.keys() - set(keys)):
        problems.append(f"In the checkpoint but not in the model: {_format_keys(unexpected)}.")
    try:
        module.load_state_dict(lambda key, tensor: state_dict.get(key, tensor))
    except ValueError as error:
        raise InputError(" ".join([f"{error}.", *problems])) from None
    if missing and not allow_missing:
        hint = "With allow_missing=True, the missing weights keep their random initial values"
        raise InputError(" ".join([*problems, hint]))
    return notes + problems


def _convert_pytorch_weights(
    state_dict: Mapping[str, Array], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Array]:
    """Restore the keys and the `shapes` that the export to PyTorch changes."""
    original_keys = {escape_key(key): key for key in shapes if key not in state_dict}
    converted = {}
    for stored_key, array in state_dict.items():
        key = original_keys.get(stored_key, stored_key)
        if key in shapes and np.ndim(array) < len(shapes[key]):
            with contextlib.suppress(InputError):  # `load_state_dict` lists every mismatch
                array = convert_shapes({key: array}, {key: shapes[key]})[key]
        if key in shapes or not AUXILIARY_KEYS.fullmatch(key):
            converted[key] = array
    return converted


def _format_keys(keys: Sequence[str]) -> str:
    remaining = keys[_MAX_LISTED_KEYS:]
    suffix = f" and {len(remaining):,} more" if remaining else ""
    return ", ".join(keys[:_MAX_LISTED_KEYS]) + suffix


def _create_call(
    network: Any,
    argument_values: dict[str, Any],
    input_paths: Sequence[tuple[str, str]],
    preparation: ImagePreparation,
    shapes: DeferredShapes | None,
    notes: list[str],
) -> tuple[BoundCall, dict[str, list[Any]]]:
    """Return the call with its example arrays, and the resolved `shapes`."""
    forward = network.forward if isinstance(network, Module) else network
    parameters = inspect.signature(forward).parameters
    required = [name for name in _list_required_parameters(forward) if name not in argument_values]
    examples = _read_examples(input_paths, preparation, required)
    names = list(dict.fromkeys([*examples, *(shapes.list_named_inputs() if shapes else [])]))
    input_shapes = resolve_shapes(names or required, shapes, allow_dynamic=True)
    rng = np.random.default_rng(0)
    for name in [name for name in input_shapes if name not in examples]:
        shape = input_generation.make_default_shape(input_shapes[name])
        examples[name] = input_generation.generate_array(rng, FLOAT32, shape)
        notes.append(f"The example of {name!r} is generated, at {'x'.join(map(str, shape))}.")
    if not examples:
        raise InputError(f"{quote_names(required)} needs an example; pass inputs= or shapes=")

    # Names that are not parameters of `forward` are the keys of its only argument, a dict.
    is_dict = len(required) == 1 and not any(name.split(".")[0] in parameters for name in examples)
    if is_dict:
        notes.append(f"{required[0]!r} is passed as a dict of {quote_names(examples)}.")
    elif missing := [name for name in required if name not in _unflatten_names(examples)]:
        raise InputError(
            f"the model also requires {quote_names(missing)}; pass inputs= or arguments="
        )

    def call_network(**flat_inputs: Any) -> Any:
        nested = _unflatten_names(flat_inputs)
        return network(**({required[0]: nested} if is_dict else nested), **argument_values)

    return BoundCall(call_network, examples), input_shapes


def _read_examples(
    input_paths: Sequence[tuple[str, str]], preparation: ImagePreparation, required: Sequence[str]
) -> dict[str, Array]:
    """Read the example arrays. An unnamed one is for the next of the `required` parameters."""
    examples: dict[str, Array] = {}
    for name, path in input_paths:
        data = files.read_bytes(path)
        with files.prefix_errors(path):
            is_image = detect_format(data) is FileFormat.IMAGE
            value = preparation(bytes(data)) if is_image else arrays.read_arrays(data)
        if isinstance(value, Mapping) and (len(value) > 1 or not (name or "arr_0" in value)):
            examples |= {f"{name}.{key}".lstrip("."): x for key, x in value.items()}
        else:
            array = next(iter(value.values())) if isinstance(value, Mapping) else value
            unassigned = [x for x in required if x not in examples]
            examples[name or get_only_input(unassigned[:1], repr(path))] = array
    return examples


def _unflatten_names(flat: Mapping[str, Any]) -> Any:
    """Convert dotted names to nested dicts, or to lists where the components are indices."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, _, tail = name.partition(".")
        groups.setdefault(head, {})[tail] = value
    nested = {key: x[""] if "" in x else _unflatten_names(x) for key, x in groups.items()}
    if all(map(str.isdecimal, nested)):
        return [nested[key] for key in sorted(nested, key=int)]
    return nested
