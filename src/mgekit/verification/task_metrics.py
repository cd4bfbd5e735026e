"""Scores predictions against targets: top-k accuracy, mean IoU and PSNR.

A metric maps each sample to additive statistics, so that samples can be scored on any thread or
machine in constant memory.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from mgekit.data import postprocessing
from mgekit.data.input_spec import InputSpec
from mgekit.data.preprocessing import (
    compute_canvas_size,
    compute_visible_window,
    decode_image,
    denormalize_pixels,
)
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import images
from mgekit.graph.formatting import format_shape

type Statistics = Mapping[Any, float]

#: The mask value of unlabeled pixels in PASCAL VOC and Cityscapes.
_IGNORE_INDEX = 255
#: An output that a stride has rounded still has the input's aspect ratio within this factor.
_MAX_ASPECT_ERROR = 1.25


@dataclass
class Prediction:
    """The dequantized outputs for one sample, without their batch axis, and its target."""

    outputs: Sequence[Array]
    #: A class index, an array, the path of an image, or a Pillow image.
    target: Any
    spec: InputSpec
    data_range: float | None = None

    @property
    def has_image_target(self) -> bool:
        return isinstance(self.target, str | os.PathLike) or images.is_pillow_image(self.target)

    @cached_property
    def target_array(self) -> Array:
        """For an image, the stored samples or palette indices as (height, width, channels)."""
        if self.has_image_target:
            return images.read_stored_samples(self.target, self.spec.preparation.frame)
        return np.asarray(self.target)

    def get_dense_output(self, size: Sequence[int]) -> Array:
        """Return the first output as (height, width, channels), for a target of `size`."""
        output = self.outputs[0]
        if self.spec.image_size:
            size = compute_canvas_size(self.spec.preparation, self.spec.image_size)
        if output.ndim not in (2, 3):
            raise InputError(
                "the first output must have a value for each pixel, "
                f"got the shape {format_shape(output.shape)} for one sample"
            )
        if output.ndim == 2:
            return output[..., None]
        candidates = [output.transpose(1, 2, 0), output]
        input_shape = self.spec.model.inputs[0].shape or ()
        if (
            len(input_shape) == 4
            and input_shape[1] not in images.MODES
            and input_shape[3] in images.MODES
        ):
            candidates.reverse()  # prefer the layout of the input

        def rank_layout(candidate: Array) -> tuple[bool, bool]:
            ratio = candidate.shape[0] * size[1] / (candidate.shape[1] * size[0])
            return candidate.shape[:2] != tuple(size), max(ratio, 1 / ratio) > _MAX_ASPECT_ERROR

        return min(candidates, key=rank_layout)

    def align_with_target(self, output: Array, target: Array) -> tuple[Array, Array]:
        """Undo the resize and the padding in `output`, and apply the crop to `target`."""
        if size := self.spec.image_size:
            preparation = self.spec.preparation
            output = preparation.undo(output, size, "HWC")
            window = [compute_visible_window(preparation, size, target.shape[i], i) for i in (0, 1)]
            target = target[tuple(window)]
        _check_same_shape(output.shape[:2], target.shape[:2])
        return output, target


def _check_same_shape(output_shape: Sequence[int], target_shape: Sequence[int]) -> None:
    if tuple(output_shape) != tuple(target_shape):
        raise InputError(
            f"the output has the shape {format_shape(tuple(output_shape))}, "
            f"but the target has {format_shape(tuple(target_shape))}"
        )


class Metric(NamedTuple):
    compute_statistics: Callable[[Prediction], Statistics]
    #: Receives the sums of the statistics over all samples.
    compute_value: Callable[[Statistics], float]
    is_builtin: bool = True


def _compute_mean(statistics: Statistics) -> float:
    return statistics["sum"] / statistics["count"]


def _count_top_k(k: int, prediction: Prediction) -> Statistics:
    scores, target = prediction.outputs[0].squeeze(), prediction.target_array
    if target.size != 1 or target.dtype.kind not in "biuf" or target.item() % 1:
        raise InputError(
            f"top-{k} accuracy requires a class index as the target, got {target.dtype} of the "
            f"shape {format_shape(target.shape)}"
        )
    label = int(target.item())
    if scores.ndim == 0 and scores.dtype.kind in "biu" and k == 1:  # the model ends in an argmax
        return {"sum": int(scores == label), "count": 1}
    if scores.ndim != 1:
        raise InputError(
            f"top-{k} accuracy requires one score per class in the first output, got the shape "
            f"{format_shape(prediction.outputs[0].shape)} for one sample"
        )
    if not 0 <= label < len(scores):
        raise InputError(f"the class must be from 0 to {len(scores) - 1}, got {label}")
    # Ties are broken as in scikit-learn's accuracy_score of argmax, and top_k_accuracy_score.
    top = [scores.argmax()] if k == 1 else np.argsort(scores, kind="stable")[-k:]
    return {"sum": int(label in top and not np.isnan(scores).any()), "count": 1}


def _get_mask(prediction: Prediction) -> Array:
    """Return the target as (height, width, 1)."""
    target = prediction.target_array
    if not prediction.has_image_target and target.ndim >= 2:
        target = target[..., 0] if target.ndim == 3 and target.shape[2] == 1 else target
        target = target.reshape(-1, *target.shape[-2:]).transpose(1, 2, 0)
    is_numeric = target.ndim == 3 and target.dtype.kind in "biuf"
    if not is_numeric or (target != target[..., :1]).any() or (target.astype(float) % 1).any():
        raise InputError(
            "a mask must have one class index per pixel, as a gray or palette image has; got "
            f"{prediction.target_array.dtype} of the shape "
            f"{format_shape(prediction.target_array.shape)}"
        )
    return target[..., :1].astype(np.int64)


def _count_confusion(prediction: Prediction) -> Statistics:
    """Count the pixels by (target, predicted class, whether the model has two classes)."""
    mask = _get_mask(prediction)
    output = prediction.get_dense_output(mask.shape[:2])
    is_index = output.shape[2] == 1 and postprocessing.has_class_indices(output)
    class_count = None if is_index else max(output.shape[2], 2)
    output, mask = prediction.align_with_target(
        output.astype(np.int64) if is_index else output, mask
    )
    predicted = output if is_index else postprocessing.compute_class_indices(output, quiet=True)
    if class_count is None or class_count <= _IGNORE_INDEX:
        mask = np.where(mask == _IGNORE_INDEX, -1, mask)
    if class_count and mask.max() >= class_count:
        raise InputError(
            f"the mask has the class {mask.max()}, but the model's indices are 0 to "
            f"{class_count - 1}; for a clean image, pass metrics='psnr'"
        )
    low, span = int(predicted.min()), int(predicted.max()) - int(predicted.min()) + 1
    codes, counts = np.unique(mask.clip(-1) * span + (predicted - low), return_counts=True)
    is_binary = class_count == 2 or (is_index and span + low <= 2)
    return {
        (code // span, code % span + low, is_binary): count
        for code, count in zip(codes.tolist(), counts.tolist())
    }


def _compute_mean_iou(confusion: Statistics) -> float:
    """Average over the classes that occur in a target or a prediction, as `jaccard_score` does."""
    # Binary masks that never contain a 1 are black and white, so 255 is their foreground.
    is_black_and_white = all(target < 1 and is_binary for target, _, is_binary in confusion)
    intersections, unions = Counter[int](), Counter[int]()
    for (target, predicted, _), count in confusion.items():
        if target < 0 and not is_black_and_white:
            continue
        unions.update(dict.fromkeys({abs(target), predicted}, int(count)))
        intersections[predicted] += int(count) * (abs(target) == predicted)
    ious = [intersections[index] / union for index, union in sorted(unions.items())]
    return float(np.mean(ious)) if ious else math.nan


def _compute_psnr(prediction: Prediction) -> Statistics:
    spec, output, data_range = prediction.spec, prediction.outputs[0], prediction.data_range
    target = prediction.target_array
    is_pixels = prediction.has_image_target or (spec.image_size and target.dtype == np.uint8)
    if is_pixels:
        output = prediction.get_dense_output(target.shape[:2])
        white = postprocessing.get_white_level(spec)
        if output.shape[2] not in images.MODES:
            raise InputError(f"PSNR requires 1, 3 or 4 output channels, got {output.shape[2]}")
        if prediction.has_image_target:
            target = decode_image(spec.preparation, prediction.target, output.shape[2], white > 255)
        target = np.atleast_3d(np.asarray(target))
        if spec.image_size:  # a smaller output is cropped, and stretching it would misalign it
            canvas_size = compute_canvas_size(spec.preparation, spec.image_size)
            if output.shape[0] < canvas_size[0] or output.shape[1] < canvas_size[1]:
                _check_same_shape(output.shape[:2], canvas_size)
        output = denormalize_pixels(spec.preparation, output.astype(np.float64))
        output, target = prediction.align_with_target(output, target)
        if prediction.target_array.dtype.kind == "u":
            output, data_range = output.clip(0, white), data_range or white
    _check_same_shape(output.squeeze().shape, target.squeeze().shape)
    difference = output.squeeze().astype(np.float64) - target.squeeze()
    squared_error = float(np.mean(np.square(difference)))
    peak = data_range or _infer_data_range(target)
    return {
        "sum": 10 * math.log10(peak**2) - 10 * math.log10(squared_error)
        if squared_error
        else math.inf,
        "count": 1,
    }


def _infer_data_range(target: Array) -> float:
    """Follow scikit-image, which takes the range from the dtype."""
    is_integer = target.dtype.kind in "iu"
    low, high = (np.iinfo(target.dtype).min, np.iinfo(target.dtype).max) if is_integer else (-1, 1)
    if target.min() < low or target.max() > high or (is_integer and target.itemsize > 2):
        raise InputError(
            f"PSNR requires data_range= for a {target.dtype} target with values from "
            f"{target.min():g} to {target.max():g}"
        )
    return high if target.min() >= 0 else high - low


METRICS = {
    "top1": Metric(partial(_count_top_k, 1), _compute_mean),
    "top5": Metric(partial(_count_top_k, 5), _compute_mean),
    "miou": Metric(_count_confusion, _compute_mean_iou),
    "psnr": Metric(_compute_psnr, _compute_mean),
}


def select_default_metrics(prediction: Prediction) -> list[str]:
    """Select the metrics that suit the target and the first output."""
    output, target = prediction.outputs[0], prediction.target_array
    if target.size == 1 and not prediction.has_image_target:
        return ["top1", "top5"] if output.size > 1 else ["top1"]
    if target.ndim < 2:
        raise InputError(
            f"no built-in metric applies to a target of the shape {format_shape(target.shape)}; "
            "pass a class index, or a function in metrics="
        )
    if prediction.has_image_target:
        is_one_channel = target.shape[2] == 1
        has_same_channels = prediction.get_dense_output(target.shape[:2]).shape[2] == 1
    else:
        is_one_channel = target.squeeze().ndim <= 2
        has_same_channels = output.squeeze().ndim <= 2
    if target.dtype.kind == "f" or not is_one_channel:
        return ["psnr"]
    is_index_output = output.dtype.kind == "b" or output.dtype == np.int32
    is_binary = np.isin(target, (0, 1, _IGNORE_INDEX)).all()
    return ["miou" if not has_same_channels or is_index_output or is_binary else "psnr"]


def wrap_user_metric(function: Callable[[Any, Any], float]) -> Metric:
    return Metric(partial(_call_user_metric, function), _compute_mean, is_builtin=False)


def _call_user_metric(function: Callable[[Any, Any], float], prediction: Prediction) -> Statistics:
    outputs, target = prediction.outputs, prediction.target
    if prediction.has_image_target:
        target = prediction.target_array
        target = target[..., 0] if target.shape[2] == 1 else target
    value = function(outputs[0] if len(outputs) == 1 else tuple(outputs), target)
    if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
        raise InputError(f"a function in metrics= must return one number, got {value!r}")
    return {"sum": float(np.asarray(value).item()), "count": 1}
