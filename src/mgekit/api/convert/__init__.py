"""Converts a model, and verifies the result before an atomic rename to the target path.

A conversion opens the source, extracts the requested subgraph, applies `shapes`, runs the enabled
steps of `conversion_steps`, and passes the model to an entry of `TARGET_FORMATS`. Each stage is
verified against the previous one.
"""

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from mgekit.api.convert import conversion_steps, mge_target, weights_target
from mgekit.api.convert.conversion_options import ConversionOptions
from mgekit.api.convert.conversion_state import Conversion
from mgekit.api.convert.export_driver import export_and_verify
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Message, Report
from mgekit.data.input_spec import DeferredInputs, InputsArgument, SamplesArgument, ShapesArgument
from mgekit.errors import InputError
from mgekit.formats import files, input_protection
from mgekit.formats import weights as checkpoint
from mgekit.formats.detection import CONTAINERS
from mgekit.graph.formatting import format_byte_size
from mgekit.transforms.edit import DeviceMapper
from mgekit.verification.conversion_check import VerificationRun


class TargetFormat(NamedTuple):
    """A format that `convert` writes."""

    write: Callable[[Conversion], None]
    #: The fields of `ConversionOptions` that apply to it.
    option_names: tuple[str, ...]


def _create_graph_format(write: Callable[[Conversion], None], *option_names: str) -> TargetFormat:
    common = ["shapes", "readings", "inputs", "tolerance", "integer", "dump_bugs"]
    return TargetFormat(write, (*common, *conversion_steps.OPTION_NAMES, *option_names))


def _create_export_format(writer_name: str, *option_names: str) -> TargetFormat:
    """The `ExportWriter` is imported when it is called, after the check has started."""

    def write_model(*arguments: Any) -> Any:
        return pkgutil.resolve_name(f"{__name__}.{writer_name}")(*arguments)

    return _create_graph_format(partial(export_and_verify, write_model), *option_names)


_MGE_FORMAT = _create_graph_format(mge_target.write_mge, *mge_target.OPTION_NAMES)
_WEIGHTS_FORMAT = TargetFormat(weights_target.write_weights, ("weight_shapes", "within"))
TARGET_FORMATS = {
    **dict.fromkeys(reversed(CONTAINERS.values()), _MGE_FORMAT),
    "onnx": _create_export_format("onnx_target:write_onnx", "opset", "exact", "runtime"),
    "tflite": _create_export_format(
        "tflite_target:write_tflite", "nhwc", "float16_weights", "int8_io", "runtime"
    ),
    "pytorch": _create_export_format("pytorch_target:write_pytorch"),
    **dict.fromkeys(checkpoint.SUFFIXES.values(), _WEIGHTS_FORMAT),
}
_FORMATS_BY_SUFFIX = {
    **dict.fromkeys([".mge", ".mgb", ".mdl", ".lite"], "v2"),
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".py": "pytorch",
    **checkpoint.SUFFIXES,
}
#: The suffixes that error messages list.
COMMON_SUFFIXES = ".mge, .onnx, .tflite, .py, .safetensors, .npz or .pkl"


class ConversionReport(Report):
    """The files that `convert` wrote, and the results of their verification.

    Attributes:
        target: The path of the result.
        format: The format of the result.
        bytes: The size of the result.
        files: Every file that was written, including separate weight files.
        checked: Whether the result was verified against the source.
        runs: Each verification run, with its inputs' `shapes` and its largest errors.
        notes: The messages about the conversion, one line each.
    """

    target: str
    format: str
    bytes: int
    files: tuple[str, ...]
    checked: bool
    runs: tuple[VerificationRun, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Always true, since a conversion that fails raises an error."""
        return True

    def _format_lines(self) -> Iterator[str]:
        yield from map(Message, self.notes)
        details = [
            self.format,
            format_byte_size(self.bytes),
            *([] if self.checked else ["unchecked"]),
        ]
        yield f"Wrote {files.get_display_name(self.target)} ({', '.join(details)})"


def infer_target_format(target: files.Path) -> str | None:
    return _FORMATS_BY_SUFFIX.get(os.path.splitext(os.fsdecode(target))[1].lower())


def _resolve_parent_directory(path: str) -> str:
    """Resolve the symlinks in the directory of `path`, but not in its last component."""
    directory, name = os.path.split(path)
    return os.path.normcase(os.path.join(os.path.realpath(directory), name))


@input_protection.protect_inputs()
def convert(
    source: SourceArgument,
    target: files.Path,
    *,
    shapes: ShapesArgument = None,
    inputs: InputsArgument = None,
    check: bool = True,
    format: str | None = None,
    tolerance: float | None = None,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
    readings: Mapping[str, str] | None = None,
    integer: bool = False,
    dump_bugs: str = "auto",
    weights: files.Source | Mapping[str, Any] | None = None,
    quantize: SamplesArgument | None = None,
    calibrator: str | None = None,
    keep_float: Sequence[str] = (),
    granularity: str | None = None,
    max_error: float | None = None,
    optimize: bool = False,
    precision: str | None = None,
    compute: str | None = None,
    layout: str | None = None,
    unfuse: bool = False,
    compatible: bool = False,
    compat_older_version: str | None = None,
    unroll: bool = False,
    keep_var_name: int = 2,
    strip: Sequence[str] = (),
    tests: str = "keep",
    package: bool | Mapping[str, Any] = False,
    encrypt: str | None = None,
    encrypt_key: bytes | None = None,
    map_device: DeviceMapper | None = None,
    opset: int | None = None,
    exact: bool = False,
    nhwc: bool = False,
    float16_weights: bool = False,
    int8_io: bool = False,
    runtime: str | None = None,
    weight_shapes: str | None = None,
    within: str | None = None,
) -> ConversionReport:
    """Write a model or its weights in another format, and verify the result against the source.

    Args:
        source: A path, bytes or a `Model`.
        target: The path to write. Its suffix selects the format.
        shapes: Input shapes, by name. Except in a `.mge`, a string names a dynamic dimension.
        inputs: The arrays to verify on, by input name. The default is the first embedded test, or
            else generated values.
        check: Whether to verify the result.
        format: Overrides the suffix: "v2", "v1" or "v0" for the containers of `.mge`, "onnx",
            "tflite", "pytorch", "safetensors", "npz" or "pickle".
        tolerance: The relative error to accept. The default depends on each output's precision.
        from_tensors: Extract the subgraph whose inputs are these tensors.
        to_tensors: Extract the subgraph whose outputs are these tensors.
        graph: The index of the graph, in a file that contains several.
        key: The key of an encrypted source.
        cipher: The cipher of an encrypted source that is not in a Lite package.
        progress: Called with the completed fraction of a slow cipher, or of calibration.
        readings: As for `with_shapes`.
        integer: As for `load`.
        dump_bugs: For a subgraph that MegEngine is known to dump wrongly, "auto" repairs it where
            the correct one is certain, and otherwise raises. "repair" also repairs the uncertain
            ones, and "keep" converts the graph as it is stored.
        weights: A file or a dict of weights that replace the model's.
        quantize: Quantize to int8, calibrating on these samples, as for `mgekit.quantize`.
        calibrator: As for `mgekit.quantize`. It requires `quantize`.
        keep_float: As for `mgekit.quantize`. It requires `quantize`.
        granularity: As for `mgekit.quantize`. The default is the finest that the format supports.
        max_error: As for `mgekit.quantize`. It requires `quantize`.
        optimize: Run `mgekit.optimize`. Each of the next four arguments implies it.
        precision: As for `mgekit.optimize`. The default is `compute`.
        compute: As for `mgekit.optimize`.
        layout: As for `mgekit.optimize`.
        unfuse: Optimize, but leave no fused float operator.
        compatible: `.mge` only. As for `save`.
        compat_older_version: `.mge` only. As for `save`.
        unroll: `.mge` only. As for `save`.
        keep_var_name: `.mge` only. As for `save`.
        strip: `.mge` only. What to omit, among "opr-name", "param-name" and "opr-priority".
        tests: `.mge` only. "keep" or "drop" the embedded tests, or "add" one for `inputs`.
        package: `.mge` only. As for `save`. True keeps the source's package info.
        encrypt: `.mge` only. Lite's name for the cipher to encrypt with.
        encrypt_key: `.mge` only. The key for `encrypt`, in place of Lite's default key.
        map_device: `.mge` only. A dict or a function from old devices to new ones.
        opset: ONNX only. As for `to_onnx`.
        exact: ONNX only. As for `to_onnx`.
        nhwc: TFLite only. Whether inputs and outputs of rank 4 are NHWC.
        float16_weights: TFLite only. Whether to store the weights as float16.
        int8_io: TFLite only. Whether the inputs and outputs of an int8 model are int8 too.
        runtime: Write only what this runtime accepts: "tensorrt" for ONNX, or "tflite-micro".
        weight_shapes: Weight files only. Reshape the arrays for "pytorch" or "megengine".
        within: Weight files only. As for `load_weights`.

    Returns:
        The files that were written, and the results of the verification.

    Raises:
        InputError: An option does not apply to the target's format, or the conversion would
            overwrite one of its inputs or an unrelated file, or lose content in place.
        RunError: The verification failed. After any error, the target is unchanged.
    """
    options = ConversionOptions.from_arguments(locals())
    if not isinstance(target, str | os.PathLike):
        raise InputError(f"target must be a path, got {type(target).__name__}")
    target, format = os.fsdecode(target), format or infer_target_format(target)
    if format not in TARGET_FORMATS:
        raise InputError(
            f"target must end in {COMMON_SUFFIXES}, or format= must be one of "
            f"{', '.join(TARGET_FORMATS)}; got {format or target!r}"
        )
    target_format = TARGET_FORMATS[format]
    if unsupported := [x for x in options.list_overrides() if x not in target_format.option_names]:
        raise InputError(f"{unsupported[0]}= does not apply to a target in {format} format")
    if os.path.exists(target) and not os.path.isfile(target) and not os.path.isdir(target):
        raise InputError(f"target must be a regular file, but {target!r} is a pipe or a device")

    # The source may be replaced only under its own name, and not through a link.
    is_in_place = isinstance(source, str | os.PathLike) and (
        _resolve_parent_directory(os.fsdecode(source)) == _resolve_parent_directory(target)
    )
    if is_in_place:
        input_protection.allow_replacement(target)
    model_source = ModelSource(
        source,
        key=key,
        cipher=cipher,
        graph=graph,
        integer=options.integer,
        warn=False,  # `dump_repair` and `content_loss` handle what `load` warns of
        progress=progress,
        from_tensors=from_tensors,
        to_tensors=to_tensors,
    )
    for argument in (inputs, options.quantize):
        if isinstance(argument, DeferredInputs):  # an unchecked conversion does not read them
            input_protection.register_inputs(*map(os.path.expanduser, argument.list_paths()))
    input_protection.register_inputs(options.weights)
    input_protection.check_outputs(target)
    conversion = Conversion(
        model_source,
        target,
        format,
        check,
        from_tensors,
        to_tensors,
        options,
        progress,
        is_in_place,
    )
    target_format.write(conversion)
    return ConversionReport(
        target,
        format,
        os.path.getsize(target),
        tuple(dict.fromkeys([target, *conversion.files])),
        check,
        tuple(conversion.runs),
        tuple(dict.fromkeys(conversion.notes)),
    )
