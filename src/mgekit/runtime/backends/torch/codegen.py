"""Generation of the two Python functions that compute a partition.

The static function has every statement that a CUDA graph can capture. The dynamic one has those
that read a tensor on the host or draw random numbers, and all that depends on them. No text of the
model reaches the source: variables and constants are numbered.
"""

import functools
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import resources
from typing import Any, NamedTuple

import torch

from mgekit.errors import UnsupportedError
from mgekit.export.pytorch.operator_table import check_nodes
from mgekit.export.pytorch.translator import VARIABLE, Statement
from mgekit.onnx_ir.nodes import Graph
from mgekit.onnx_ir.rewrite import find_live_nodes, walk_nodes
from mgekit.runtime.backends.torch import kernels, training_kernels
from mgekit.runtime.backends.torch.cuda_graphs import Function
from mgekit.runtime.backends.torch.translators import SessionTranslator
from mgekit.runtime.backends.torch.weight_cache import WeightCache

_UNCAPTURABLE = re.compile(r"\.(item|tolist|nonzero)\(|\bnms\(|linalg\.|generators\[|\bbreak\b")
_CONSTANT = re.compile(r"\$c\d+")
#: By device type, the node types that are decomposed or left to NumPy. cuDNN's recurrent layers
#: have no argument against TF32, and MPS has no float64 for the integer layers.
_UNSUPPORTED_TYPES = {"cuda": {"LSTM", "RNN"}, "mps": {"ConvInteger", "MatMulInteger"}}


class CodegenOptions(NamedTuple):
    device: torch.device
    #: Whether cuDNN times its algorithms, which it repeats for each new shape.
    benchmarks_convolutions: bool
    #: For profiling, a context manager around each statement. It takes the node's name.
    time_statement: Callable[[str], AbstractContextManager[None]] | None = None


def check_graph(graph: Graph, device_type: str) -> None:
    """Raise `UnsupportedError` for a node that PyTorch cannot run on `device_type`."""
    check_nodes(find_live_nodes(graph))
    for node in walk_nodes(graph):
        if node.op_type in _UNSUPPORTED_TYPES.get(device_type, ()):
            raise UnsupportedError(f"{node.op_type} is not supported on {device_type}")
        dtypes = {x.dtype for x in (*node.inputs, *node.outputs) if x}
        is_integer_product = node.op_type == "MatMul" and "int32" in dtypes
        if device_type == "mps" and ("float64" in dtypes or is_integer_product):
            raise UnsupportedError(f"{node.op_type} requires float64, which mps does not have")


def prefers_channels_last(device_type: str, dtype: str) -> bool:
    """oneDNN and the tensor cores are faster in NHWC. cuDNN's float32 kernels are not."""
    return device_type == "cpu" or (device_type == "cuda" and dtype != "float32")


def generate_functions(
    graph: Graph, options: CodegenOptions, weights: WeightCache
) -> tuple[Function, Function]:
    """Return the static and the dynamic function, as `TorchExecutable` calls them."""
    device = options.device
    translator = SessionTranslator(
        "benchmark" if options.benchmarks_convolutions else "heuristic",
        functools.partial(prefers_channels_last, device.type),
    )
    inputs = translator.define_variables(graph.inputs)
    statements, outputs = translator.translate_block(graph)
    static, dynamic = _split_statements(statements)
    dynamic_uses = {name for line in dynamic for name in line.uses}
    dynamic_uses.update(VARIABLE.findall(" ".join(outputs)))
    intermediates = [name for line in static for name in line.targets if name in dynamic_uses]
    node_names: list[str] | None = [] if options.time_statement else None
    source = _format_function("run_static", inputs, static, intermediates, node_names)
    source += _format_function("run_dynamic", inputs + intermediates, dynamic, outputs, node_names)

    namespace: dict[str, Any] = _create_base_namespace() | {
        "device": device,
        "generators": [torch.Generator(device).manual_seed(seed) for seed in translator.seeds],
        "time_statement": options.time_statement,
        "node_names": node_names,
    }
    for name in set(_CONSTANT.findall(source)):
        array = translator.result.constants[int(name[2:])]
        namespace[name[1:]] = weights.get_tensor(array, name in translator.channels_last_constants)
    source = source.replace("$", "").replace("torch.tensor(", "create_tensor(")
    exec(compile(source, "<mgekit partition>", "exec"), namespace)
    # Without the functions, the namespace is in no reference cycle and frees its weights at once.
    return namespace.pop("run_static"), namespace.pop("run_dynamic")


def _split_statements(statements: Sequence[Statement]) -> tuple[list[Statement], list[Statement]]:
    static, dynamic = [], []
    dynamic_variables: set[str] = set()
    for line in statements:
        if _UNCAPTURABLE.search(line.expression) or not dynamic_variables.isdisjoint(line.uses):
            dynamic.append(line)
            dynamic_variables.update(line.targets)
        else:
            static.append(line)
    return static, dynamic


def _format_function(
    name: str,
    parameters: Sequence[str],
    statements: Sequence[Statement],
    results: Sequence[str],
    node_names: list[str] | None,
) -> str:
    """Each variable is released after its last use. Timed statements add to `node_names`."""
    last_uses = {
        variable: index
        for index, line in enumerate(statements)
        for variable in (*line.uses, *line.targets)
    }
    for variable in VARIABLE.findall(" ".join(results)):
        last_uses.pop(variable, None)
    released: list[list[str]] = [[] for _ in statements]
    for variable, index in last_uses.items():
        released[index].append(variable)
    body = []
    for line, variables in zip(statements, released):
        if node_names is None:
            body.append(line.text)
        else:
            body.append(f"with time_statement(node_names[{len(node_names)}]):")
            body.append(textwrap.indent(line.text, "    "))
            node_names.append(line.origin)
        if variables:
            body.append(" = ".join([*variables, "None"]))
    body.append(f"return [{', '.join(results)}]\n")
    head = f"def {name}({', '.join(['require', *parameters])}):\n"
    return head + textwrap.indent("\n".join(body), "    ")


@functools.cache
def _create_base_namespace() -> dict[str, Any]:
    """The exporter's helper functions, and `kernels`."""
    namespace: dict[str, Any] = {"itertools": itertools, "math": math, **vars(kernels)}
    namespace["training"] = training_kernels
    helpers = resources.files("mgekit.export.pytorch").joinpath("helpers.txt").read_text("utf-8")
    exec(compile(helpers, "<mgekit helpers>", "exec"), namespace)
    run_recurrent = namespace["run_recurrent"]
    namespace["run_recurrent"] = lambda function, *operands: kernels.call_in_full_precision(
        functools.partial(run_recurrent, function), *operands
    )
    return namespace
