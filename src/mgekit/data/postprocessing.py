"""Postprocessing of a run's outputs: statistics, top-k classes, and output files."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit._frozen import Frozen
from mgekit.data.input_spec import InputSpec
from mgekit.data.preprocessing import compute_canvas_size, denormalize_pixels, infer_image_layout
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import arrays, images
from mgekit.graph.formatting import format_shape
from mgekit.operators.core.casts import dequantize

OUTPUT_SUFFIXES = (".npz", ".npy", *images.FORMATS)
#: The ways to render an output as an image.
RENDERING_MODES = ("image", "mask", "depth")
DEFAULT_TOP_K = 5
#: From the lowest depth to the highest. Luminance increases, so the map also works in grayscale.
_DEPTH_COLORMAP = [(10, 5, 40), (90, 20, 120), (200, 60, 90), (250, 150, 40), (255, 250, 180)]
_STATISTICS = ("min", "max", "mean")
_MAX_LISTED_VALUES = 8

_notes = logging.getLogger("mgekit.notes")


class OutputSummary(Frozen):
    """All the values of a small output, or else statistics of its finite values."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    values: list[Any] | None = None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    not_finite: int = 0

    def __str__(self) -> str:
        if self.values is not None:
            return " ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in self.values)
        parts = [f"{key} {x:.6g}" for key in _STATISTICS if (x := getattr(self, key)) is not None]
        if self.not_finite:
            parts.append(f"{self.not_finite:,} not finite")
        return "  ".join(parts)


def summarize_outputs(spec: InputSpec, outputs: Sequence[Array]) -> tuple[OutputSummary, ...]:
    model, outputs = spec.model, remove_padding(spec, outputs)
    return tuple(
        OutputSummary(name, str(var.dtype), array.shape, **_compute_statistics(array))
        for name, var, array in zip(model.output_names, model.outputs, outputs)
    )


def _compute_statistics(array: Array) -> dict[str, Any]:
    is_complex = array.dtype.kind == "c"
    if array.size <= _MAX_LISTED_VALUES:
        return {"values": [str(x) if is_complex else x for x in array.ravel().tolist()]}
    values = np.abs(array) if is_complex else array
    values = values.astype(np.float32) if values.dtype.name == "bfloat16" else values
    finite = values[np.isfinite(values)]
    statistics = (finite.min(), finite.max(), finite.mean(dtype=np.float64)) if finite.size else ()
    return dict(zip(_STATISTICS, map(float, statistics)), not_finite=array.size - finite.size)


class ClassScore(Frozen):
    index: int
    label: str | None
    score: float

    def __str__(self) -> str:
        return f"{self.label or self.index} ({self.score:.4g})"


class ClassRanker(Frozen):
    """Selects the `top_k` classes of a classifier's output."""

    top_k: int | None
    labels: Sequence[str] | None

    def rank_classes(self, array: Array, default_k: int, batch_size: int) -> list[list[ClassScore]]:
        """Return the top classes of each sample.

        Without `top_k` or `labels`, `default_k` applies if `array` has one row for each sample.
        """
        rows, labels = np.atleast_2d(array), self.labels
        is_scores = rows.shape[1] > 1 and rows.size == len(rows) * rows.shape[1] > 0
        implicit_k = default_k if is_scores and len(rows) == batch_size else 0
        k = self.top_k or (DEFAULT_TOP_K if labels else implicit_k)
        if not k:
            return []
        if not is_scores:
            raise InputError(
                "the first output must have one score per class, got the shape "
                f"{format_shape(array.shape)}"
            )
        if labels is not None and len(labels) != rows.shape[1]:
            raise InputError(
                f"labels= has {len(labels)} labels, but the model has {rows.shape[1]} classes"
            )
        return [
            [
                ClassScore(i, labels[i] if labels else None, float(row[i]))
                for i in np.argsort(-row, kind="stable")[:k].tolist()
            ]
            for row in rows.astype(np.float64).reshape(len(rows), -1)
        ]


def remove_padding(spec: InputSpec, outputs: Sequence[Array]) -> list[Array]:
    """Undo the input's padding in each output that has a value for every input pixel."""
    layouts = [_find_dense_layout(spec, array, min_scale=1) for array in outputs]
    return [
        spec.preparation.undo(array, spec.image_size, layout)
        if layout and spec.image_size
        else array
        for array, layout in zip(outputs, layouts)
    ]


def _find_dense_layout(spec: InputSpec, array: Array, min_scale: float) -> str | None:
    """Find the layout in which `array` has the aspect ratio of the padded input image."""
    preparation = spec.preparation
    if spec.image_size is None or not (preparation.letterbox or preparation.pad_multiple > 1):
        return None
    height, width = compute_canvas_size(preparation, spec.image_size)
    layouts = {4: ["NCHW", "NHWC"], 3: ["CHW", "HWC"], 2: ["HW"]}.get(array.ndim, [])
    for layout in layouts:
        rows, columns = (array.shape[layout.index(axis)] for axis in "HW")
        is_integer_scale = rows > 1 and max(rows, height) % min(rows, height) == 0
        if is_integer_scale and rows * width == columns * height and rows >= min_scale * height:
            return layout
    return None


def write_outputs(path: str, spec: InputSpec, outputs: Sequence[Array], mode: str) -> None:
    """Write in the format of the suffix of `path`. `mode` is one of `RENDERING_MODES`."""
    suffix = images.get_suffix(path)
    if suffix == ".npz":
        arrays.write_npz(path, dict(zip(spec.model.output_names, remove_padding(spec, outputs))))
        return
    if suffix == ".npy":
        arrays.write_npy(path, remove_padding(spec, outputs)[0])
        return
    values = _convert_to_hwc(spec, outputs[0], mode)
    if mode == "mask":
        indices = compute_class_indices(values)
        if indices.min() < 0 or indices.max() > 255:
            raise InputError(
                f"a mask image requires class indices from 0 to 255, got {indices.min():g} to "
                f"{indices.max():g}; use .npy"
            )
        images.write_image(path, indices.astype(np.uint8), _build_voc_palette())
    elif mode == "depth":
        images.write_image(path, _apply_depth_colormap(values))
    else:
        if nan_count := np.isnan(values).sum():
            raise InputError(
                f"an image cannot store the output's {nan_count:,} NaN values; use .npy"
            )
        is_mask, white = values.dtype == bool, get_white_level(spec)
        pixels = values * white if is_mask else denormalize_pixels(spec.preparation, values)
        images.write_image(path, np.rint(pixels.clip(0, white)).astype(np.min_scalar_type(white)))


def get_white_level(spec: InputSpec) -> int:
    """Return the largest pixel value of an output image, which has 16 bits for a uint16 model."""
    output, image_input = spec.model.outputs[0], next(iter(spec.model.inputs), None)
    is_16_bit = output.dtype.storage_name == "uint16" or (
        output.dtype.is_float
        and image_input is not None
        and image_input.dtype.storage_name == "uint16"
    )
    return 65535 if is_16_bit else 255


def _convert_to_hwc(spec: InputSpec, array: Array, mode: str) -> Array:
    """Convert the first output to (height, width, channels), without the input's padding."""
    dtype = spec.model.outputs[0].dtype
    array = dequantize(array, dtype) if dtype.is_quantized else array
    array = array if array.dtype.kind in "biu" else array.astype(np.float32)
    if (layout := _find_dense_layout(spec, array, min_scale=0)) and spec.image_size:
        array = spec.preparation.undo(array, spec.image_size, layout)
    if mode == "image":
        layout = infer_image_layout(array.shape, "the first output")
    elif layout is None and array.ndim == 4:  # any number of classes, in the input's layout
        canvas_size = compute_canvas_size(spec.preparation, spec.image_size or (1, 1))
        is_channels_last = array.shape[1:3] == canvas_size or array.shape[3] == 1 < array.shape[1]
        layout = "NHWC" if is_channels_last else "NCHW"
    elif (layout := layout or {2: "HW", 3: "CHW"}.get(array.ndim)) is None:
        raise InputError(
            f"picture={mode!r} requires an output of rank 2 to 4, got the shape "
            f"{format_shape(array.shape)}"
        )
    if layout[0] == "N" and len(array) != 1:
        raise InputError(f"an image file requires a batch size of 1, got {len(array)}; use .npz")
    dims = dict(zip(layout, array.shape))
    transposed = array.transpose([layout.index(axis) for axis in "NHWC" if axis in layout])
    return transposed.reshape(dims["H"], dims["W"], dims.get("C", 1))


def has_class_indices(values: Array) -> bool:
    return values.dtype.kind in "biu" or np.array_equal(values, np.rint(values))


def compute_class_indices(values: Array, quiet: bool = False) -> Array:
    """Return each pixel's class, from per-class scores, a class index, or one binary score."""
    if values.shape[2] > 1:
        return values.argmax(2, keepdims=True)
    if has_class_indices(values):
        return values.astype(np.int64)
    is_probability = values.min() >= 0 and values.max() <= 1
    threshold, score_type = (0.5, "probabilities") if is_probability else (0, "logits")
    if not quiet:
        _notes.info("Treating the mask's scores as %s, with threshold %g.", score_type, threshold)
    return (values > threshold).astype(np.int64)


def _build_voc_palette() -> Array:
    """PASCAL VOC's palette: the index's bits alternate among red, green and blue, MSB first."""
    bits = np.arange(256)[:, None] >> np.arange(9) & 1
    return (bits.reshape(256, 3, 3) << np.array([[7], [6], [5]])).sum(1).astype(np.uint8)


def _apply_depth_colormap(values: Array) -> Array:
    if values.shape[2] > 1:
        _notes.info("The image shows the first of the output's %d channels.", values.shape[2])
    depth = values[..., 0].astype(np.float64)
    is_finite = np.isfinite(depth)
    low, high = (depth[is_finite].min(), depth[is_finite].max()) if is_finite.any() else (0, 0)
    _notes.info("The colormap ranges from dark at %g to bright at %g.", low, high)
    stops = np.linspace(low, high if high > low else low + 1, len(_DEPTH_COLORMAP))
    colors = np.stack([np.interp(depth, stops, band) for band in zip(*_DEPTH_COLORMAP)], -1)
    return np.rint(np.where(is_finite[..., None], colors, 0)).astype(np.uint8)
