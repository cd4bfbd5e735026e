"""Evaluation of variables in eager mode, with a cache of compiled graphs.

Every iteration of a user's loop builds a new graph, so the cache cannot use identity. It has two
levels:

1. The structure key: the operators, their params and edges, and the dtype and rank of each leaf.
2. For each structure, up to `_MAX_SPECIALIZATIONS` executables, keyed by the leaves that are
   compiled in as constants. The other leaves are the inputs of the executable.

Data leaves start as inputs. Weights and constants start compiled in, so that the back end can fold
and prepack them. When a structure exceeds its specializations, each leaf that differed between
them (an iteration count, an image size, an updated weight) becomes an input permanently.

Training hides the values of its leaves from inference. A graph with a hidden leaf runs on the
`TrainingRuntime`, with every leaf but the builders' constants as an input. Its results stay on the
device, and the floating-point ones become hidden leaves in turn.

The cache is shared by all threads, and the back end is not part of either key. Small graphs bypass
the cache and run on NumPy.
"""

import functools
import math
import os
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mgekit.dtypes import INT32, Array, DType
from mgekit.graph.inference import is_small
from mgekit.graph.interpreter import Context, Runner, build_numpy_runner
from mgekit.graph.model import Model
from mgekit.graph.nodes import NO_CONFIG, Operator, Var, create_inferred_outputs, serials
from mgekit.graph.rewrite import rewrite_outputs, sort_topologically
from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.lazy.memory import track_allocation
from mgekit.megengine.lazy.structure import build_structure_key
from mgekit.operators.core import tensors

if TYPE_CHECKING:
    from mgekit.runtime.training import TrainingRuntime

#: The types of the leaves that store a value: a module's tensor, a builder's constant, other data.
WEIGHT, CONSTANT, DATA = "SharedDeviceTensor", "ImmutableTensor", "VolatileSharedDeviceTensor"
STORAGE_TYPES = frozenset([WEIGHT, CONSTANT, DATA])
#: A traced input stores its example as its default, so tensors that outlive a trace have values.
INPUT = "Host2DeviceCopy"
LEAF_TYPES = STORAGE_TYPES | {INPUT}

_MAX_STRUCTURES = 128
_MAX_SPECIALIZATIONS = 3
#: NumPy evaluates a graph of this many elements in less time than a back end takes to start.
_MAX_NUMPY_ELEMENTS = 200_000
#: The fixed cost of each operand on NumPy, in elements.
_OPERAND_COST = 1000


@dataclass
class _CacheEntry:
    """The executables for one graph structure."""

    #: The indices of the leaves that are inputs of the executables.
    input_indices: set[int]
    is_training: bool
    #: Keyed by the values of the other leaves.
    specializations: dict[tuple[Hashable, ...], Runner] = field(default_factory=dict)
    last_used: int = field(default_factory=serials.__next__)


_cache: dict[Hashable, _CacheEntry] = {}
_lock = threading.RLock()
_session_options = {"backend": "auto", "device": "cpu"}
#: The device copies of values that were created on the host, such as frozen weights.
_uploaded_values = weakref.WeakKeyDictionary[Stored, Any]()
#: Counts the reads of hidden values and the changes to tapes, which a cached call would skip.
side_effect_count = 0


def _replace_lock() -> None:
    """Another thread may hold the lock when a `DataLoader` forks its workers."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


class _DeviceValue:
    """The source of a leaf whose value is a result of `runtime`. A call returns it as an array."""

    def __init__(self, runtime: TrainingRuntime, value: Any) -> None:
        self.runtime, self.value = runtime, value
        self._array: Array | None = None

    def __call__(self) -> Array:
        if self._array is None:
            self._array = _make_read_only(self.runtime.download_value(self.value))
        return self._array


def select_backend(backend: str, device: str) -> None:
    """Evaluate on `backend` and `device` from now on. Raises if a `Session` would."""
    from mgekit.runtime.backends.registry import create_backends  # deferred to shorten start-up

    create_backends(backend, None, "float32", device)
    with _lock:
        _session_options.update(backend=backend, device=device)
        _cache.clear()
        _uploaded_values.clear()
        get_runtime.cache_clear()


def get_selected_backend() -> tuple[str, str]:
    """Return the arguments of the last `select_backend`."""
    return _session_options["backend"], _session_options["device"]


@functools.cache
def get_runtime() -> TrainingRuntime:
    from mgekit.runtime.training import create_training_runtime  # deferred to shorten start-up

    return create_training_runtime(*get_selected_backend())


def record_side_effect() -> None:
    global side_effect_count
    side_effect_count += 1


def create_hidden_leaf(stored: Stored, op_type: str = DATA) -> Var:
    """Return a leaf for `stored` whose value inference cannot see, and that is never a constant."""
    output_type = stored.dtype, stored.shape, None
    return create_inferred_outputs(op_type, (), (), (stored,), NO_CONFIG, (None,), [output_type])[0]


def create_leaf(value: Any, dtype: DType, is_hidden: bool) -> Var:
    """Return a leaf for an array or a value on the device, which must never be mutated."""
    is_array = isinstance(value, np.ndarray)
    source = _make_read_only(value) if is_array else _DeviceValue(get_runtime(), value)
    stored = Stored(dtype, tuple(value.shape), source)
    track_allocation(stored, value.nbytes)
    return create_hidden_leaf(stored) if is_hidden else Operator(DATA, data=(stored,)).output


def _make_read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def evaluate_vars(outputs: Sequence[Var]) -> Sequence[Array]:
    """Return the values of `outputs`. The caller must not mutate them."""
    return [get_known_value(leaf) for leaf in evaluate_to_leaves(outputs, {})]


def evaluate_to_leaves(outputs: Sequence[Var], saved: Mapping[Var, Var]) -> list[Var]:
    """Return a leaf for each of `outputs`. `saved` has the leaves of variables evaluated before."""
    leaves: dict[Var, Var] = {}
    unknown = []
    for var in dict.fromkeys(outputs):
        if var in saved or var.owner.type in STORAGE_TYPES:
            leaves[var] = saved.get(var, var)
        elif var.is_known or var.owner.type == INPUT:
            leaves[var] = create_leaf(get_known_value(var), var.dtype, is_hidden=False)
        else:
            unknown.append(var)
    if unknown:
        values, is_training = _run_graph(unknown, saved)
        for var, value in zip(unknown, values):
            leaves[var] = create_leaf(value, var.dtype, is_training and var.dtype.is_float)
    return [leaves[var] for var in outputs]


def get_known_value(var: Var) -> Array:
    """Return the value of `var`, which is a leaf or has a value from inference."""
    if not var.is_known:
        record_side_effect()
    return var.owner.tensors[0].array if var.owner.type in LEAF_TYPES else var.value  # type: ignore[return-value]


def get_device_value(leaf: Var) -> Any:
    """Return the value of `leaf` for `get_runtime()`. It is uploaded at most once."""
    stored, runtime = leaf.owner.tensors[0], get_runtime()
    if isinstance(stored.source, _DeviceValue) and stored.source.runtime is runtime:
        return stored.source.value
    value = _uploaded_values.get(stored)
    if value is None:
        value = _uploaded_values[stored] = runtime.upload_array(get_known_value(leaf))
    return value


def _is_hidden(leaf: Var) -> bool:
    return leaf._known is None and leaf.owner.type != INPUT


def _run_graph(outputs: list[Var], saved: Mapping[Var, Var]) -> tuple[Sequence[Any], bool]:
    """Return the values of `outputs`, and whether the graph is one of training."""
    operators = [op for op in sort_topologically(outputs, saved) if op.type not in LEAF_TYPES]
    inputs, structure_key = build_structure_key(operators, outputs, saved)
    leaves = [saved.get(var, var) for var in inputs]
    is_training = bool(saved) or any(map(_is_hidden, leaves))
    if _is_small_graph(operators) and not (is_training and _session_options["device"] != "cpu"):
        run = build_numpy_runner(inputs, outputs, Context())
        return run([get_known_value(leaf) for leaf in leaves]), is_training
    key = structure_key, is_training, *[(leaf.dtype, len(leaf.dims)) for leaf in leaves]
    with _lock:
        entry = _cache.get(key)
        if entry is None:
            data_indices = {i for i, leaf in enumerate(leaves) if _is_data(leaf, is_training)}
            entry = _cache[key] = _CacheEntry(data_indices, is_training)
            if len(_cache) > _MAX_STRUCTURES:
                del _cache[min(_cache.items(), key=lambda item: item[1].last_used)[0]]
        entry.last_used = next(serials)
        executable = _get_executable(entry, inputs, leaves, outputs)
        input_indices = sorted(entry.input_indices)
    get_value = get_device_value if is_training else get_known_value
    return executable([get_value(leaves[i]) for i in input_indices]), is_training


def _is_small_graph(operators: list[Operator]) -> bool:
    cost = 0
    for op in operators:
        for var in (*op.inputs, *op.outputs):
            cost += _OPERAND_COST + (math.prod(var.dims) if var.is_static else 0)  # type: ignore[assignment]
        if cost > _MAX_NUMPY_ELEMENTS:
            return False
    return True


def _is_data(leaf: Var, is_training: bool) -> bool:
    """Whether `leaf` starts as an input.

    A small int32 tensor is usually a shape in inference, and a batch of labels in training.
    """
    if is_training:
        return leaf.owner.type != CONSTANT
    return leaf.owner.type in (DATA, INPUT) and not (leaf.dtype == INT32 and is_small(leaf))


def _get_value_key(leaf: Var) -> Hashable:
    """Return a key that compares a small leaf by value, and a large one by identity."""
    return (leaf.dims, get_known_value(leaf).tobytes()) if is_small(leaf) else leaf.owner.tensors[0]


def _get_executable(
    entry: _CacheEntry, inputs: list[Var], leaves: list[Var], outputs: list[Var]
) -> Runner:
    """Return the specialization for `leaves`, which are the values of `inputs`."""
    input_indices, specializations = entry.input_indices, entry.specializations
    key = tuple([None if i in input_indices else _get_value_key(x) for i, x in enumerate(leaves)])
    if key in specializations:
        return specializations[key]
    if len(specializations) == _MAX_SPECIALIZATIONS:
        keys_by_leaf = enumerate(zip(key, *specializations))
        input_indices.update(i for i, value_keys in keys_by_leaf if len(set(value_keys)) > 1)
        specializations.clear()
        return _get_executable(entry, inputs, leaves, outputs)
    substitutions = {}
    for index, (var, leaf) in enumerate(zip(inputs, leaves)):
        if index in input_indices:
            leaf = tensors.input(str(index), leaf.dtype, leaf.dims)
        elif not leaf.is_known:
            leaf = Operator(WEIGHT, data=leaf.owner.data).output
        substitutions[var] = leaf
    model = Model(rewrite_outputs(outputs, substitutions))
    specializations[key] = _compile_model(model, sorted(input_indices), entry.is_training)
    return specializations[key]


def _compile_model(model: Model, input_indices: list[int], is_training: bool) -> Runner:
    """Return a runner for the leaves at `input_indices`. Each input is named after its index."""
    from mgekit.runtime.training import TrainingRuntime  # deferred to shorten start-up

    runtime = get_runtime() if is_training else TrainingRuntime(*get_selected_backend())
    run = runtime.compile_model(model)
    positions = {str(index): position for position, index in enumerate(input_indices)}
    used_positions = [positions[var.name or ""] for var in model.inputs]
    return lambda values: run([values[position] for position in used_positions])
