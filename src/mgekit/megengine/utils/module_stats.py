"""Counts of a module's parameters, activations and FLOPs, by MegEngine's conventions."""
# mypy: disable-error-code="attr-defined,name-defined"

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgekit.graph.rewrite import sort_topologically
from mgekit.megengine import module as M
from mgekit.megengine.bound_call import iterate_leaves, replace_leaves
from mgekit.megengine.functional.tensor import zeros
from mgekit.megengine.lazy.lazy_tensor import state
from mgekit.megengine.logger import get_logger
from mgekit.megengine.tensor import Tensor
from mgekit.megengine.utils.module_utils import set_module_mode_safe

type _Row = dict[str, Any]

_CONVOLUTIONS = M.Conv1d, M.Conv2d, M.Conv3d, M.LocalConv2d, M.DeformableConv2d
_NORMALIZATIONS = (
    M.BatchNorm1d, M.BatchNorm2d, M.SyncBatchNorm, M.GroupNorm, M.LayerNorm, M.InstanceNorm,
)  # fmt: skip
_POOLINGS, _ADAPTIVE_POOLINGS = (
    (M.AvgPool2d, M.MaxPool2d),
    (M.AdaptiveAvgPool2d, M.AdaptiveMaxPool2d),
)
#: The layers that are counted.
hook_modules: list[type] = [
    *_CONVOLUTIONS, *_NORMALIZATIONS, *_POOLINGS, *_ADAPTIVE_POOLINGS, M.ConvTranspose2d,
    M.ConvTranspose3d, M.RegionRestrictedConv, M.Linear, M.BatchMatMulActivation,
]  # fmt: skip
_flop_counters: dict[type, Callable[..., Any]] = {}


class TotalStats(NamedTuple):
    param_size: int
    param_dims: int
    flops: int
    act_size: int
    act_dims: int


class StatsDetails(NamedTuple):
    """A row for each tensor or layer. The last row of each list is the total."""

    params: list[_Row]
    flops: list[_Row]
    activations: list[_Row]


def register_hook_module(module: Any) -> None:
    """Count the layers of the class `module`, or of a sequence of classes, too."""
    for cls in module if isinstance(module, list | tuple) else [module]:
        if not (isinstance(cls, type) and issubclass(cls, M.Module)):
            raise TypeError(f"module must be a subclass of Module or a list of them, got {cls!r}")
        hook_modules.append(cls)


def register_flops(*modules: type) -> Callable[[Any], Any]:
    """Decorator for `function(module, inputs, outputs)`, the FLOPs of the classes `modules`."""

    def register_counter(function: Any) -> Any:
        _flop_counters.update(dict.fromkeys(modules, function))
        return function

    return register_counter


def register_receptive_field(*modules: type) -> Callable[[Any], Any]:
    """As in MegEngine, `module_stats` does not call the decorated function."""
    return lambda function: function


def _get_kernel_area(module: Any) -> int:
    size = module.kernel_size
    return (
        math.prod(size) if np.iterable(size) else size ** (1 if isinstance(module, M.Conv1d) else 2)
    )


@register_flops(*_CONVOLUTIONS)
def _count_convolution(module: Any, inputs: Any, outputs: Any) -> Any:
    fan_in = module.in_channels // module.groups * _get_kernel_area(module)
    return outputs[0]._element_count * (fan_in + (module.bias is not None))


@register_flops(M.ConvTranspose2d)
def _count_transposed_convolution(module: Any, inputs: Any, outputs: Any) -> Any:
    fan_out = module.out_channels // module.groups * _get_kernel_area(module)
    return inputs[0]._element_count * fan_out + outputs[0]._element_count * (
        module.bias is not None
    )


@register_flops(*_NORMALIZATIONS)
def _count_normalization(module: Any, inputs: Any, outputs: Any) -> Any:
    return 7 * inputs[0]._element_count


@register_flops(*_POOLINGS)
def _count_pooling(module: Any, inputs: Any, outputs: Any) -> Any:
    return outputs[0]._element_count * _get_kernel_area(module)


@register_flops(*_ADAPTIVE_POOLINGS)
def _count_adaptive_pooling(module: Any, inputs: Any, outputs: Any) -> Any:
    # MegEngine's window is 1 for any dimension above 2.
    return outputs[0]._element_count * all(dim != 2 for dim in inputs[0]._tuple_shape[2:])


@register_flops(M.Linear)
def _count_linear(module: Any, inputs: Any, outputs: Any) -> Any:
    return outputs[0]._element_count * module.in_features + module.out_features * (
        module.bias is not None
    )


@register_flops(M.BatchMatMulActivation)
def _count_batched_matmul(module: Any, inputs: Any, outputs: Any) -> Any:
    batch_size, row_count, depth = inputs[0]._tuple_shape
    return (
        batch_size * row_count * (depth + (module.bias is not None)) * module.weight._tuple_shape[2]
    )


def sizeof_fmt(num: float, suffix: str = "B") -> str:
    """Format `num` with a binary prefix if it counts bytes, and otherwise with a decimal one."""
    base, infix = (1024, "i") if suffix == "B" else (1000, "")
    exponent = next((i for i in range(8) if abs(num) < base ** (i + 1)), 8)
    prefix = "KMGTPEZY"[exponent - 1] + infix if exponent else ""
    return f"{num / base**exponent:.3f} {prefix}{suffix}"


def _describe_tensor(tensor: Tensor, count_key: str, has_values: bool) -> _Row:
    bits = np.dtype(tensor.dtype).itemsize * 8
    row = {
        "dtype": np.dtype(tensor.dtype),
        "shape": tensor._tuple_shape,
        count_key: tensor._element_count,
    }
    if has_values:
        values = tensor.astype("float32").numpy()
        row |= {"mean": f"{values.mean():.3g}", "std": f"{values.std():.3g}"}
    return row | {"nbits": bits, "size": tensor._element_count * bits // 8}


def _summarize_rows(rows: list[_Row], key: str, bar_length_max: int, **total_row: Any) -> int:
    """Add each row's share of the column `key` and a row of totals, and return the column's sum."""
    label, bar, unit = ("size", "size_bar", "B") if key == "size" else ("flops", "bar", "OPs")
    amounts, running_total = [int(row[key]) for row in rows], 0
    total, largest = sum(amounts), max(amounts, default=0)
    for row, amount in zip(rows, amounts):
        running_total += amount
        row |= {label: sizeof_fmt(amount, unit), f"{label}_cum": sizeof_fmt(running_total, unit)}
        row["ratio"] = amount / (total or 1)
        row["percentage"] = f"{row['ratio']:.2%}"
        row[bar] = "#" * (amount * bar_length_max // (largest or 1))
    rows.append({"name": "total", label: sizeof_fmt(total, unit), **total_row})
    return total


def _log_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = [key for key in rows[0] if key not in ("ratio", "flops_num")]
    cells = [columns, *([str(row.get(key, "")) for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    get_logger(__name__).info("%s:\n%s", title, "\n".join(lines))


def _run_model(model: M.Module, inputs: Sequence[Any]) -> tuple[list[Any], list[tuple[str, Any]]]:
    """Return the counted layers' calls, and the named weights of those layers that were used."""
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], tuple(hook_modules))]
    calls = []

    def record_call(name: str, module: Any, args: Any, result: Any) -> None:
        calls.append((name, module, args, result if isinstance(result, list | tuple) else [result]))

    with set_module_mode_safe(model), contextlib.ExitStack() as stack:
        for name, layer in layers:
            stack.callback(layer.register_forward_hook(functools.partial(record_call, name)).remove)
        state.call_depth += 1  # the graph is not evaluated, and shows which weights it uses
        try:
            result = model(*inputs)
        finally:
            state.call_depth -= 1
    outputs = [x._var for _, x in iterate_leaves(result) if isinstance(x, Tensor)]
    used_operators, called_layers = set(sort_topologically(outputs)), {id(x[1]) for x in calls}
    weights: dict[int, tuple[str, Any]] = {}
    for name, layer in [*(call[:2] for call in calls), *layers]:
        for attribute in ("weight", "bias"):
            if isinstance(weight := getattr(layer, attribute, None), Tensor) and (
                id(layer) in called_layers or weight._var.owner in used_operators
            ):
                weights.setdefault(id(weight), (f"{name}-{attribute[0]}", weight))
    return calls, list(weights.values())


def _create_inputs(inputs: Any, input_shapes: Any) -> Any:
    if inputs is None:
        shapes = input_shapes if np.iterable(input_shapes[0]) else [input_shapes]
        return [zeros(shape) for shape in shapes]
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    tensors = {
        path: Tensor(x, None if isinstance(x, np.ndarray | Tensor) else "float32")
        for path, x in iterate_leaves(inputs)
    }
    return replace_leaves(inputs, tensors)


def module_stats(
    model: M.Module,
    inputs: Any = None,
    input_shapes: Any = None,
    cal_params: bool = True,
    cal_flops: bool = True,
    cal_activations: bool = True,
    logging_to_stdout: bool = True,
    bar_length_max: int = 20,
) -> tuple[TotalStats, StatsDetails]:
    """Call `model` in evaluation mode on `inputs`, or on zeros of `input_shapes`, and count."""
    if inputs is None and not input_shapes:
        raise ValueError("module_stats requires inputs or input_shapes, got neither")
    calls, weights = _run_model(model, _create_inputs(inputs, input_shapes))
    params, flops, activations = details = StatsDetails([], [], [])
    for name, layer, args, outputs in calls:
        row = {"name": name, "class_name": type(layer).__name__}
        counter = next((f for cls, f in _flop_counters.items() if isinstance(layer, cls)), None)
        if cal_flops and counter:
            shapes = {"input_shapes": args, "output_shapes": outputs}
            flops.append(
                row | {key: [x._tuple_shape for x in value] for key, value in shapes.items()}
            )
            flops[-1]["flops_num"] = counter(layer, args, outputs)
        if cal_activations:
            activations.append(row | _describe_tensor(outputs[0], "act_dim", inputs is not None))
    if cal_params:
        params += [{"name": name} | _describe_tensor(x, "param_dim", True) for name, x in weights]
    param_dims = sum(row["param_dim"] for row in params)
    act_dims = sum(row["act_dim"] for row in activations)
    totals = TotalStats(
        _summarize_rows(params, "size", bar_length_max, param_dim=param_dims) if cal_params else 0,
        param_dims,
        _summarize_rows(flops, "flops_num", bar_length_max) if cal_flops else 0,
        _summarize_rows(activations, "size", bar_length_max, act_dim=act_dims)
        if cal_activations
        else 0,
        act_dims,
    )
    for title, rows in details._asdict().items():
        if rows and logging_to_stdout:
            _log_table(title, rows)
    _log_table("totals", [totals._asdict()])
    return totals, details
