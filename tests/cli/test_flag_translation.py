import ast
import re
from pathlib import Path

import click
import pytest

import mgekit
from mgekit import ops
from mgekit.cli import COMMANDS, group
from mgekit.cli.flag_translation import _FLAGS, translate_arguments


def translate_for_command(name, message, arguments=()):
    with click.Context(group, obj=arguments) as context:
        group.get_command(context, name)
        context.invoked_subcommand = name
        return translate_arguments(message)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass inputs= or check=False", "pass --input or --no-check"),
        (
            "the model's key= and the file's (see graph=).",
            "the model's --key and the file's (see --graph).",
        ),
        ("choose readings={'#10': READING}", "choose --reading '#10=READING'"),
        ("pass shapes={'x': ['N', 3]}; or opset=17", "pass --shape 'x=N,3'; or --opset 17"),
        ("use layout='nchw44', or unroll=True.", "use --layout nchw44, or --unroll."),
    ],
)
def test_python_arguments_become_flags(message, expected):
    assert translate_for_command("convert", message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "input 'shapes=' and input 'see check=False here' differ",
        "Checked at shapes= [2,3]",
        "shapes=.mge and runs/key= and my key= file.mge",
        "qint8(scale=0.5) with format='NHWC' and size=3",
        "convert has no flag for resume=True",
    ],
)
def test_names_attributes_and_unknown_arguments_are_unchanged(message):
    assert translate_for_command("convert", message, ["my key= file.mge"]) == message


def test_every_flag_in_the_table_exists():
    context = click.Context(group)
    commands = [group.get_command(context, name) for name in COMMANDS]
    assert set(_FLAGS.values()) <= {flag for x in commands for p in x.params for flag in p.opts}


def test_python_names_the_argument_and_the_command_names_the_flag(cli):
    mgekit.save(mgekit.Model({"inputs=": -ops.input("shapes=", "float32", (2,))}), "m.mge")
    assert "only shapes= [2]; shapes= can" in str(mgekit.convert("m.mge", "m.onnx"))
    assert "only shapes= [2]; --shape can" in cli("convert m.mge m.onnx").out
    assert cli("info m.mge").out == f"{mgekit.summary('m.mge')}\n"


@pytest.mark.parametrize("package", ["api", "data", "verification"])
def test_library_strings_name_no_flag(package):
    for path in (Path(mgekit.__file__).parent / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not re.search(r"(?<![\w-])--[a-z]", node.value), (path, node.lineno)
