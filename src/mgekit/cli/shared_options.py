"""The options that several commands share, and their parsers."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import click

from mgekit.cli.input_syntax import InputFlags, ShapeFlags
from mgekit.data.preprocessing import ImagePreparation
from mgekit.errors import FormatError
from mgekit.formats import files
from mgekit.formats.arrays import read_text
from mgekit.formats.mge.package.ciphers import AES, DEFAULT_KEYS, FAST_RC4, RC4
from mgekit.runtime.backends.registry import BACKENDS, PRECISIONS

CIPHERS = click.Choice([AES, RC4, FAST_RC4])
_KEY_LENGTHS = {len(DEFAULT_KEYS[name]) for name in (AES, RC4)}


def _combine_options[Command: Callable[..., Any]](*options: Any) -> Callable[[Command], Command]:
    def apply_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def parse_key(ctx: click.Context, param: click.Parameter, value: str | None) -> bytes | None:
    """Parse hexadecimal digits, or a file that contains them or the raw key."""
    if value is None:
        return None
    if os.path.exists(value):
        stored = bytes(files.read_bytes(value))
        for raw in (stored, stored.removesuffix(b"\n").removesuffix(b"\r")):
            if len(raw) in _KEY_LENGTHS:
                return raw  # if these are 32 digits, the cipher's own length decides
    try:
        digits = read_text(value) if os.path.exists(value) else value
        return bytes.fromhex(re.sub(r"(?i)0x|[\s,:]", "", digits))
    except FormatError, ValueError:
        reason = "the file contains no key" if os.path.exists(value) else "no such file"
        raise click.BadParameter(
            f"{reason}; expected a key of 16 or 32 bytes, raw or in hexadecimal"
        ) from None


decryption_options = _combine_options(
    click.option(
        "--key",
        metavar="KEY",
        callback=parse_key,
        help="The key of an encrypted model: hexadecimal digits, or a file that contains it.",
    ),
    click.option("--cipher", type=CIPHERS, help="The cipher, if the model is not in a package."),
)
source_options = _combine_options(
    decryption_options,
    click.option(
        "--graph",
        type=click.IntRange(0),
        metavar="N",
        help="The zero-based index of the graph, in a file that contains several.",
    ),
)
subgraph_options = _combine_options(
    click.option(
        "--from-tensor",
        "from_tensors",
        metavar="NAME",
        multiple=True,
        help="Extract a subgraph with this tensor as an input. Repeat it for several.",
    ),
    click.option(
        "--to-tensor",
        "to_tensors",
        metavar="NAME",
        multiple=True,
        help="Extract a subgraph with this tensor as an output. `info --operators` lists the "
        "names, and IDs such as '#7' that work too.",
    ),
)


def _parse_image_size(
    ctx: click.Context, param: click.Parameter, value: str | None
) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"([1-9]\d{0,4})(?:([x,])([1-9]\d{0,4}))?", value.replace(" ", ""))
    if not match:
        raise click.BadParameter(
            f"expected WIDTHxHEIGHT, such as 640x480, or HEIGHT,WIDTH; got {value!r}"
        )
    first, second = int(match[1]), int(match[3] or match[1])
    return (second, first) if match[2] == "x" else (first, second)


def _parse_channel_values(
    ctx: click.Context, param: click.Parameter, value: str
) -> tuple[float, ...]:
    try:
        pairs = (term.partition("/") for term in value.split(","))
        numbers = tuple(
            float(numerator) / float(denominator or 1) for numerator, _, denominator in pairs
        )
    except ValueError, ZeroDivisionError:
        raise click.BadParameter(
            f"expected one number or one per channel, such as 1/255, got {value!r}"
        ) from None
    if param.name == "scale" and 0 in numbers:
        raise click.BadParameter(f"each scale must be nonzero, got {value!r}")
    return numbers


_IMAGE_OPTIONS = _combine_options(
    click.option(
        "--resize",
        "size",
        metavar="WxH",
        callback=_parse_image_size,
        help="Resize images to this size.",
    ),
    click.option(
        "--resize-shorter",
        type=click.IntRange(1, 99999),
        metavar="N",
        help="Resize the shorter side of images to N, keeping the aspect ratio.",
    ),
    click.option(
        "--crop",
        metavar="N|WxH",
        callback=_parse_image_size,
        help="After resizing, keep the center of images at this size.",
    ),
    click.option(
        "--letterbox",
        type=click.Choice(["corner", "center"]),
        help="With --resize: keep the aspect ratio, align the image there, and pad it.",
    ),
    click.option(
        "--pad-multiple",
        type=click.IntRange(1, 99999),
        metavar="N",
        default=1,
        help="Pad images at the bottom and the right, to a multiple of N.",
    ),
    click.option(
        "--fill",
        metavar="PIXEL|edge",
        default="0",
        callback=lambda ctx, param, value: (
            value if value == "edge" else click.FLOAT(value, param, ctx)
        ),
        help="The padding: a pixel value such as 114, or the image's edge. [default: 0]",
    ),
    click.option(
        "--resize-like",
        type=click.Choice(["pillow", "opencv"]),
        default="pillow",
        help="The bilinear resize to match. Most MegEngine models were trained with OpenCV's. "
        "[default: pillow]",
    ),
    click.option(
        "--channels",
        type=click.Choice(["rgb", "bgr"], case_sensitive=False),
        default="rgb",
        help="The model's channel order. Most MegEngine models use bgr. [default: rgb]",
    ),
    click.option(
        "--mean",
        metavar="M[,M,M]",
        default="0",
        callback=_parse_channel_values,
        help="The input is (pixel - mean) * scale / std, where a pixel is 0 to 255. [default: 0]",
    ),
    click.option(
        "--scale",
        metavar="S[,S,S]",
        default="1",
        callback=_parse_channel_values,
        help="The factor after --mean, such as 1/255. [default: 1]",
    ),
    click.option(
        "--std",
        metavar="S[,S,S]",
        default="1",
        callback=_parse_channel_values,
        help="The divisor after --scale. [default: 1]",
    ),
    click.option(
        "--frame",
        type=click.IntRange(0),
        metavar="N",
        help="The zero-based page or frame to read, from an image that has several.",
    ),
    click.option(
        "--background",
        metavar="PIXEL|ignore",
        callback=lambda ctx, param, value: (
            value if value in (None, "ignore") else click.FLOAT(value, param, ctx)
        ),
        help="The pixel value behind transparent pixels, such as 255, or ignore to discard alpha.",
    ),
)
_INPUT_OPTION = click.option(
    "-i",
    "--input",
    "input_values",
    metavar="[NAME=]PATH",
    multiple=True,
    help="An .npy, .npz or .json file, an image, or a directory of them. Repeat it for several "
    "inputs. [default: generated values]",
)


def add_input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--input` and the preprocessing options, which the command receives as `inputs`."""

    @functools.wraps(command)
    def call_command(*arguments: Any, input_values: Sequence[str], **options: Any) -> Any:
        settings = {field.name: options.pop(field.name) for field in fields(ImagePreparation)}
        inputs = InputFlags(input_values, ImagePreparation(**settings))
        return command(*arguments, inputs=inputs, **options)

    return _INPUT_OPTION(_IMAGE_OPTIONS(call_command))


backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    default="auto",
    help="The back end that runs the model. numpy is the slow reference. [default: auto]",
)
device_option = click.option(
    "--device",
    metavar="cpu|cuda[:N]|mps",
    default="cpu",
    help="The device to run on. [default: cpu]",
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="X",
    help="The relative error to accept. [default: 0.001; more for 16-bit and 8-bit models]",
)
session_options = _combine_options(
    backend_option,
    click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="The number of threads. [default: one per core]",
    ),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        default="float32",
        help="The dtype of the arithmetic. 16 bits are faster on a GPU, and less accurate.",
    ),
    click.option(
        "--exact", is_flag=True, help="Disable every rewrite that changes rounding. This is slower."
    ),
    device_option,
)
batch_options = _combine_options(
    click.option(
        "--batch-size",
        type=click.IntRange(1),
        metavar="N",
        help="For a directory: the files in each run, if the model provably keeps them apart. "
        "[default: 32 for small images or on a GPU, otherwise 1]",
    ),
    click.option(
        "--executor",
        type=click.Choice(["local", "ray"]),
        default="local",
        help="ray distributes a directory over a running Ray cluster. [default: local]",
    ),
)
timing_options = _combine_options(
    click.option("--iter", "runs", type=click.IntRange(1), metavar="N", help="Time N runs."),
    click.option(
        "--warmup-iter",
        "warmups",
        type=click.IntRange(0),
        metavar="N",
        default=1,
        help="Untimed runs after the first, which compiles. [default: 1]",
    ),
    click.option(
        "--profile",
        "profile_path",
        metavar="[FILE]",
        is_flag=False,
        flag_value="",
        help="Show the slowest operators, and write the time of each to FILE as JSON.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")


def create_shape_option[Command: Callable[..., Any]](help: str) -> Callable[[Command], Command]:
    return click.option(
        "--shape",
        "shapes",
        metavar="[NAME=]SHAPE",
        multiple=True,
        callback=lambda ctx, param, values: ShapeFlags(values) if values else None,
        help=help,
    )


def _parse_readings(
    ctx: click.Context, param: click.Parameter, values: Sequence[str]
) -> dict[str, str]:
    """A reading without a tensor name applies to every tensor."""
    pairs = (value.rpartition("=") for value in values)
    return {name or "*": reading for name, _, reading in pairs}


reading_option = click.option(
    "--reading",
    "readings",
    metavar="[TENSOR=]READING",
    multiple=True,
    callback=_parse_readings,
    help="How --shape resizes a tensor whose hard-coded dimension is ambiguous.",
)
