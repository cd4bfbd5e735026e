"""`mgekit trace`."""

from collections.abc import Sequence
from typing import Any

import click

from mgekit.cli import shared_options
from mgekit.cli.input_syntax import InputFlags
from mgekit.cli.terminal import print_report


def _parse_arguments(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, str]:
    arguments = {}
    for value in values:
        name, separator, expression = value.partition("=")
        if not separator:
            raise click.BadParameter(f"expected NAME=EXPRESSION, such as iters=10, got {value!r}")
        arguments[name.strip()] = expression
    return arguments


@click.command("trace")
@click.argument("source", metavar="FILE.py:EXPRESSION")
@click.argument("target")
@click.option("--weights", metavar="FILE", help="The checkpoint. Its key prefix is detected.")
@click.option("--within", metavar="KEY", help="The key of the state dict in the checkpoint.")
@click.option("--allow-missing", is_flag=True, help="Continue if the checkpoint lacks weights.")
@shared_options.add_input_options
@shared_options.create_shape_option(
    "The shape of an input, where a name is a dynamic dimension: x=N,3,H,W. An input without "
    "--input is generated."
)
@click.option(
    "--arg",
    "arguments",
    metavar="NAME=EXPRESSION",
    multiple=True,
    callback=_parse_arguments,
    help="Another argument of forward, such as iters=10. Repeat it for several.",
)
@click.option(
    "--path",
    "import_paths",
    metavar="DIRECTORY",
    multiple=True,
    help="Add a directory to the import path. The repository's root is added automatically.",
)
@click.option(
    "--allow-frozen",
    is_flag=True,
    help="Let Python branch on input values. The graph keeps the example's control flow.",
)
@click.option("--opset", type=int, metavar="N", help="ONNX: the opset.")
@click.option("--no-check", is_flag=True, help="Do not check the result against the source.")
@shared_options.json_option
def trace_model(
    source: str, inputs: InputFlags, no_check: bool, as_json: bool, **options: Any
) -> int:
    """Trace a graph from a model's Python source. This RUNS the code in FILE.py.

    \b
      mgekit trace net.py:Network net.onnx --weights net.pkl --input raw.npy --shape 1,4,H,W
      mgekit trace 'net.py:UNet(depth=5)' net.mge --weights net.pkl --shape x=1,3,256,256

    It is the only command that runs code, so use it only on source that you trust. MegEngine is
    not needed. EXPRESSION is evaluated in the file, to a module, one of its methods, or a class or
    function that builds one. TARGET may have any format that `convert` writes. An input within a
    dict or a list has a dotted name, such as batch.image.
    """
    from mgekit.api.trace_source import trace_source
    from mgekit.megengine.numpy_aliases import install_numpy_aliases

    install_numpy_aliases()
    stem, _, expression = source.partition(".py:")
    if not expression.strip():
        raise click.UsageError(f"expected FILE.py:EXPRESSION, such as net.py:Net, got {source!r}")
    report = trace_source(
        f"{stem}.py",
        expression.strip(),
        input_paths=inputs.split_named_paths(),
        preparation=inputs.preparation,
        check=not no_check,
        **options,
    )
    return print_report(report, as_json)
