"""`mgekit convert`."""

from collections.abc import Sequence
from typing import Any

import click
from click.core import ParameterSource

from mgekit.api.convert import (
    COMMON_SUFFIXES,
    TARGET_FORMATS,
    convert,
    dump_repair,
    infer_target_format,
    mge_target,
)
from mgekit.cli import shared_options
from mgekit.cli.input_syntax import InputFlags
from mgekit.cli.terminal import create_progress_callback, print_report

_FLOAT_DTYPES = click.Choice(["float32", "float16"])


def _parse_device_map(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, str]:
    pairs = [value.partition("=")[::2] for value in values]
    if not all(old and new for old, new in pairs):
        raise click.BadParameter(f"expected OLD=NEW, such as gpu0=cpu0, got {' '.join(values)!r}")
    return dict(pairs)


@click.command("convert")
@click.argument("source")
@click.argument("target")
@click.option(
    "--format",
    type=click.Choice(list(TARGET_FORMATS)),
    help="The target's format. v2, v1 and v0 are .mge containers. [default: by TARGET's suffix]",
)
@shared_options.create_shape_option(
    "The shape of an input. Except for a .mge, a name is a dynamic dimension: data=N,3,H,W. "
    "[default: the model's example shape]"
)
@shared_options.reading_option
@shared_options.subgraph_options
@click.option(
    "--weights",
    metavar="FILE",
    help="Replace the model's weights, for example with those of its fine-tuned PyTorch source.",
)
@click.option(
    "--dump-bugs",
    type=click.Choice(dump_repair.CHOICES),
    help="For a subgraph that MegEngine dumps wrongly: repair it where the correct one is certain "
    "and otherwise fail, repair it also where it is uncertain, or keep it. [default: auto]",
)
@click.option("--opset", type=int, metavar="N", help="ONNX: the opset, from 11. [default: 20]")
@click.option("--exact", is_flag=True, help="ONNX: disable rewrites that change rounding.")
@click.option("--nhwc", is_flag=True, help="TFLite: use NHWC for inputs and outputs of rank 4.")
@click.option("--float16-weights", is_flag=True, help="TFLite: store the weights as float16.")
@click.option(
    "--within",
    metavar="KEY",
    help="Weights: convert only those under this key, such as state_dict.",
)
@click.option("--int8-io", is_flag=True, help="TFLite: make the inputs and outputs int8 too.")
@click.option(
    "--runtime",
    type=click.Choice(["tensorrt", "tflite-micro"]),
    help="ONNX or TFLite: write only what this runtime accepts.",
)
@click.option(
    "--weight-shapes",
    type=click.Choice(["pytorch", "megengine"]),
    help="Weights: reshape grouped filters, biases and norm statistics for that framework.",
)
@click.option(
    "--compatible", is_flag=True, help=".mge: rewrite newer operators for older MegEngine releases."
)
@click.option(
    "--compat-older-version",
    metavar="8.14",
    help=".mge: write the operators' params as that release of MegBrain reads them.",
)
@click.option(
    "--map-device",
    metavar="OLD=NEW",
    multiple=True,
    callback=_parse_device_map,
    help=".mge: move operators to another device, as in gpu0=cpu0. Repeat it for several.",
)
@click.option("--unroll", is_flag=True, help=".mge: unroll loops, which MegEngine cannot load.")
@click.option(
    "--keep-var-name",
    type=click.IntRange(0, 2),
    metavar="0|1|2",
    default=2,
    help=".mge: name no tensors, only the outputs, or all. [default: 2]",
)
@click.option(
    "--strip",
    type=click.Choice(mge_target.STRIP_CHOICES),
    multiple=True,
    help=".mge: omit this field. Repeat it for several.",
)
@click.option(
    "--tests",
    type=click.Choice(mge_target.TESTS_CHOICES),
    default="keep",
    help=".mge: keep embedded tests, drop them, or embed --input and its outputs. [default: keep]",
)
@click.option("--package", is_flag=True, help=".mge: write a MegEngine Lite package.")
@click.option(
    "--encrypt", type=shared_options.CIPHERS, help=".mge: encrypt the file, as Lite does."
)
@click.option(
    "--encrypt-key",
    metavar="KEY",
    callback=shared_options.parse_key,
    help="The key for --encrypt, in the form of --key. [default: Lite's own, which is public]",
)
@click.option(
    "--integer", is_flag=True, help="From a .tm: convert its QAT layers to integer layers."
)
@click.option("--optimize", is_flag=True, help="Fold and fuse, so that MegEngine Lite runs faster.")
@click.option(
    "--precision", type=_FLOAT_DTYPES, help="Optimize, and store the weights in this dtype."
)
@click.option(
    "--compute",
    type=_FLOAT_DTYPES,
    help="Optimize, and compute in this dtype. float16 is not for x86.",
)
@click.option(
    "--layout",
    type=click.Choice(["nchw", "nchw44", "nchw44-dot", "nchw88"]),
    help="Optimize, and pack the channels for Lite's CPU kernels; nchw unpacks them.",
)
@click.option("--unfuse", is_flag=True, help="Fold constants, but leave no fused float operator.")
@click.option(
    "--quantize",
    metavar="DIRECTORY",
    multiple=True,
    help="Quantize to int8, calibrating on these images or arrays, in the form of --input.",
)
@click.option(
    "--calibrator",
    type=click.Choice(["mse", "minmax"]),
    help="For --quantize: clip outliers, or cover the whole range. [default: mse]",
)
@click.option(
    "--keep-float", metavar="LAYER", multiple=True, help="For --quantize: a layer not to quantize."
)
@click.option(
    "--granularity",
    type=click.Choice(["per_tensor", "per_channel"]),
    help="For --quantize: the scales of a weight. [default: the finest that the format supports]",
)
@click.option(
    "--max-error",
    type=click.FloatRange(0, min_open=True),
    help="For --quantize: the largest relative L2 error of any output.",
)
@shared_options.add_input_options
@shared_options.tolerance_option
@click.option("--no-check", is_flag=True, help="Do not check the result against the source.")
@shared_options.source_options
@shared_options.json_option
@click.pass_context
def convert_model(
    ctx: click.Context,
    /,
    format: str | None,
    inputs: InputFlags,
    no_check: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Convert between .mge, ONNX, TFLite, PyTorch source and weight files.

    \b
      mgekit convert net.mge net.onnx --shape data=N,3,H,W
      mgekit convert net.mge net.tflite --nhwc
      mgekit convert net.mge net.py
      mgekit convert net.mge tuned.mge --weights tuned.safetensors
      mgekit convert net.onnx net.mge
      mgekit convert net.onnx small.mge --quantize photos --resize 224x224
      mgekit convert net.mge old.mge --format v1
      mgekit convert checkpoint.pkl weights.safetensors --weight-shapes pytorch

    The result is checked against the source, on --input or on generated values. After any
    failure, TARGET is unchanged.
    """
    format = format or infer_target_format(options["target"])
    if format is None:
        raise click.UsageError(f"TARGET must end in {COMMON_SUFFIXES}, unless --format is set")
    if options["encrypt_key"] and not options["encrypt"]:
        raise click.UsageError("--encrypt-key requires --encrypt")
    supported_names = TARGET_FORMATS[format].option_names
    format_specific_names = {name for x in TARGET_FORMATS.values() for name in x.option_names}
    for param in ctx.command.params:
        name = str(param.name)
        if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
            options.pop(name, None)
        elif name in format_specific_names and name not in supported_names:
            raise click.UsageError(
                f"{param.opts[-1]} does not apply to a target in {format} format"
            )
    # Without --input, the preprocessing options are only for the calibration samples.
    if "quantize" in options:
        options["quantize"] = InputFlags(options["quantize"], inputs.preparation)
    if inputs.values or (inputs != InputFlags() and "quantize" not in options):
        if "inputs" not in supported_names:
            raise click.UsageError(f"--input does not apply to a target in {format} format")
        options["inputs"] = inputs
    if "quantize" in options:
        options["progress"] = create_progress_callback("Calibrating")
    else:
        options["progress"] = create_progress_callback()
    return print_report(convert(format=format, check=not no_check, **options), as_json)
