"""Backward compatibility: public names, arguments, result fields and flags may only be added.

After adding one, run `python tests/test_public_api.py` to record it. Never remove a recorded line.
"""

import dataclasses
import enum
import functools
import inspect
import io
import re
import tempfile
from pathlib import Path

import click

import mgekit
from mgekit import cli, extend, lite, ops, params
from mgekit.dtypes import DType
from mgekit.graph.model import Metadata
from mgekit.operators.control.loop import LoopBuilder

GOLDEN_PATH = Path(__file__).parent / "golden" / "public_api.txt"
#: The public members of the classes that also have internal ones.
MEMBERS = {
    "Model": "inputs outputs output_names operators metadata var with_metadata",
    "Operator": "type params param inputs outputs output name data",
    "Var": "name dtype shape dims ndim owner value astype reshape transpose",
    "Session": "model run fallbacks engines",
    "Rules": "pure dtypes shapes kernel decompose gradient",
    "DType": "name scale zero_point storage",
}
#: Users receive instances of these, but never call their constructors.
NEVER_CONSTRUCTED = ("Var", "Operator", "DType", "LoopBuilder")
#: The documented fields of the result of each public call. `[0]` selects an item of a sequence.
RESULT_FIELDS = {
    "check": "ok to_dict",
    "convert": "ok to_dict runs runs[0].relative",
    "diff": "ok first to_dict",
    "draw": "to_dict",
    "profile": "median_ms operators operators[0].ms operators[0].name to_dict",
    "save": "operators total_bytes tensor_bytes content_hash inputs outputs params to_dict",
    "summary": "parameters inputs inputs[0].shape to_dict",
}


def get_public_members(cls):
    members = MEMBERS.get(cls.__name__)
    return members.split() if members else [name for name in dir(cls) if name[0] != "_"]


def describe_arguments(label, function):
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and (label, p.name) != (
            "mgekit.Model",
            "names",
        ):
            slot = "keyword" if p.kind == p.KEYWORD_ONLY else index
            is_literal = isinstance(p.default, bool | int | float | str | tuple | None)
            default = (
                "" if p.default is p.empty else f" = {p.default!r}" if is_literal else " = ..."
            )
            yield f"{label}({slot}: {p.name}{default})"


def describe_object(label, obj):
    yield label
    name = label.rpartition(".")[2]
    if inspect.isfunction(obj):
        yield from describe_arguments(label, obj)
    elif isinstance(obj, enum.EnumMeta):
        yield from (f"{label}.{key} = {item.value}" for key, item in obj.__members__.items())
    elif label.startswith("mgekit.params."):
        fields = enumerate(dataclasses.fields(obj))
        yield from (f"{label}({i}: {field.name} = {field.default!r})" for i, field in fields)
    elif inspect.isclass(obj) and issubclass(obj, Exception):
        yield f"{label} is a {obj.__base__.__name__}"
    elif inspect.isclass(obj):
        if inspect.isfunction(obj.__init__) and name not in NEVER_CONSTRUCTED:
            yield from describe_arguments(label, obj)
        for member in get_public_members(obj):
            yield from describe_object(f"{label}.{member}", getattr(obj, member, None))


@functools.cache
def compute_results():
    """Call each function of `RESULT_FIELDS` on a small model."""
    model = mgekit.Model({"y": ops.relu(ops.input("x", "float32", (2,)) * 2)})
    with tempfile.TemporaryDirectory() as directory:
        return {
            "check": mgekit.check(model),
            "convert": mgekit.convert(model, Path(directory) / "model.onnx"),
            "diff": mgekit.diff(model, model),
            "draw": mgekit.draw(model, Path(directory) / "model.svg"),
            "profile": mgekit.profile(model, runs=1),
            "save": mgekit.save(model, io.BytesIO()),
            "summary": mgekit.summary(model),
        }


def has_field(result, path):
    field, _, item_field = path.partition("[0].")
    return hasattr(result, field) and (
        not item_field or hasattr(getattr(result, field)[0], item_field)
    )


def describe_result_fields():
    for name, result in compute_results().items():
        for path in RESULT_FIELDS[name].split():
            if has_field(result, path):
                yield f"mgekit.{name}().{path}"


def describe_public_api():
    for module in (mgekit, ops, params, extend, lite):
        for name in module.__all__:
            yield from describe_object(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe_result_fields()
    for cls in (DType, LoopBuilder, Metadata):  # users receive these, but never import them
        yield from describe_object(cls.__name__, cls)
    context = click.Context(cli.group)
    for name in cli.group.list_commands(context):
        yield f"mgekit {name}"
        for option in cli.group.get_command(context, name).params:
            choices = getattr(option.type, "choices", None) or [""]
            for flag in (*option.opts, *option.secondary_opts):
                yield from (f"mgekit {name} {flag} {choice}".rstrip() for choice in choices)


def read_golden_lines():
    return set(GOLDEN_PATH.read_text("utf-8").splitlines())


def test_no_public_name_is_removed():
    assert not read_golden_lines() - set(describe_public_api())


def test_every_public_name_is_recorded():
    assert not set(describe_public_api()) - read_golden_lines()


def find_undocumented_names(label, obj):
    is_class = inspect.isclass(obj)
    docstring = (obj.__doc__ if is_class else inspect.getdoc(obj)) or ""
    if not docstring or (
        is_class and docstring.startswith(f"{obj.__name__}(")
    ):  # a dataclass's default
        yield label
    function = obj.__init__ if is_class else obj
    if inspect.isfunction(function) and obj.__name__ not in (*NEVER_CONSTRUCTED, "LiteOptions"):
        words = re.findall(r"\w+", docstring + (function.__doc__ or ""))
        for line in describe_arguments(label, function):
            if (name := re.search(r": (\w+)", line)[1]) not in ("self", *words):
                yield f"{label}({name})"
    if is_class and not issubclass(obj, Exception | enum.Enum):
        for member in get_public_members(obj):
            if inspect.isfunction(method := getattr(obj, member, None)):
                yield from find_undocumented_names(f"{label}.{member}", method)


def test_every_public_name_has_a_docstring_with_its_arguments():
    missing = []
    for module in (mgekit, ops, extend, lite):
        for name in module.__all__:
            if callable(obj := getattr(module, name)):
                missing += find_undocumented_names(f"{module.__name__}.{name}", obj)
    assert not missing, " ".join(missing)


def test_listed_members_exist():
    model = mgekit.Model([-ops.input("x", "float32", (1,))])
    (var,), session = model.outputs, mgekit.Session(model)
    for obj in (model, var, var.owner, var.dtype, session, extend.Rules()):
        assert all(hasattr(obj, member) for member in MEMBERS[type(obj).__name__].split())


if __name__ == "__main__":
    GOLDEN_PATH.touch()
    GOLDEN_PATH.write_text(
        "\n".join(sorted(read_golden_lines() | set(describe_public_api()))) + "\n",
        "utf-8",
        newline="\n",
    )
