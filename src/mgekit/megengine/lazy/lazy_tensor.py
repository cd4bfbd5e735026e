"""`LazyTensor`, the mutable handle to an immutable variable, and its materialization.

An in-place operation rebinds the handle to another variable. Several handles can share a variable
(`detach` and `Parameter(x)` create such handles), so a variable does not identify a tensor.

A handle is pending while its variable is not a leaf. Materialization evaluates all pending handles
of the thread in one graph, so that the back end optimizes whole networks. It then rebinds each to
a leaf that stores the value, which discards the graph that computed it. In eager mode it occurs:

- when Python reads a value, or a data-dependent shape (each random draw reads its value);
- when the outermost `Module` call returns, that is, when `state.call_depth` returns to 0;
- when more than `_MAX_PENDING_BYTES` of input data have accumulated outside any module call;
- on `megengine.config.sync`, and before a recording starts;
- when a training step starts, and when its gradients are cleared.

While a tape records, only a read materializes. The tape then links each new leaf to its variable,
so no gradient is lost, and `state.saved_leaves` limits what the backward pass computes again.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from mgekit.dtypes import Array, DType
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.lazy import eager, memory, placement
from mgekit.megengine.lazy.active_recordings import active_recordings, find_recording

if TYPE_CHECKING:
    from mgekit.megengine.lazy.recording import Recording
    from mgekit.megengine.lazy.tape import Tape


class _ThreadState(threading.local):
    def __init__(self) -> None:
        #: Keyed by id, because `==` on tensors is an element-wise operator.
        self.pending: weakref.WeakValueDictionary[int, LazyTensor] = weakref.WeakValueDictionary()
        #: The active recording, or None in eager mode.
        self.recording: Recording | None = None
        #: The nesting depth of module calls. Above 0, only a read triggers materialization.
        self.call_depth = 0
        #: The size of the tensors that were created from data since the last materialization.
        self.pending_bytes = 0
        #: The tapes that are recording, outermost first.
        self.tapes: list[Tape] = []
        #: For each backward pass in progress, the terms of the gradients that it still needs.
        self.partial_gradients: list[dict[Var, list[Var]]] = []
        #: The leaves of the variables that were evaluated in the middle of this training step.
        self.saved_leaves: dict[Var, Var] = {}
        #: The operators that tensors had during this training step. Empty outside of one.
        self.step_operators: dict[Operator, None] = {}
        #: By id, each weight that this step has changed, with the variable that it had before.
        self.undo_log: dict[int, tuple[LazyTensor, Var]] = {}
        #: The leaves that were still referenced after the previous step, such as its batch.
        self.surviving_leaves: dict[Operator, None] = {}
        #: The low and the high precision of `amp.autocast`, or None outside it.
        self.autocast_dtypes: tuple[DType, DType] | None = None


state = _ThreadState()
_MAX_PENDING_BYTES = 128 << 20
#: Each is called with a tensor after it is bound to another variable.
bind_hooks: list[Callable[[Any], None]] = []


class LazyTensor:
    """A handle to a variable. The graph has no rank 0: a scalar has shape (1,) and `_scalar`."""

    _var: Var
    _scalar: bool
    #: A weight is compiled into the graphs that use it. Other values become their inputs.
    _is_weight = False

    def _set_var(self, var: Var, scalar: bool = False) -> None:
        if self._is_weight and state.step_operators and "_var" in vars(self):
            state.undo_log.setdefault(id(self), (self, self._var))
        self._var, self._scalar = var, scalar
        if var.owner.type not in eager.LEAF_TYPES:
            state.pending[id(self)] = self
            if state.step_operators:
                state.step_operators[var.owner] = None
        elif self._is_weight and var.owner.type != eager.WEIGHT and var.is_known:
            self._var = Operator(eager.WEIGHT, data=var.owner.data).output
        for hook in bind_hooks:
            hook(self)

    def _store_value(
        self, source: Array | Callable[[], Array], shape: tuple[int, ...], dtype: DType
    ) -> None:
        """Bind to a leaf for `source`: an array that is never mutated, or a pure function."""
        if not callable(source):
            source = source.reshape(shape or (1,))
        op_type = eager.WEIGHT if self._is_weight else eager.DATA
        stored = Stored(dtype, shape or (1,), source)
        if not (callable(source) or self._is_weight):
            memory.track_allocation(stored, source.nbytes)
        self._var = Operator(op_type, data=(stored,)).output
        self._scalar = not shape

    def _mark_as_weight(self) -> None:
        if not self._is_weight and state.recording is None:
            self._is_weight = True
            self._set_var(self._var, self._scalar)

    def _read_value(self) -> Array:
        """Return the value as a read-only array, evaluating it if necessary."""
        if state.recording is not None:
            array = state.recording.read_value(self._var)
        else:
            if not self._var.is_known and self._var.owner.type not in eager.STORAGE_TYPES:
                materialize_tensors(self)
            array = eager.get_known_value(self._var)
        return array.reshape(()) if self._scalar else array


def track_pending_bytes(byte_count: int) -> None:
    """Account for `byte_count` bytes of new data, and materialize if too much is pending.

    Otherwise the graph of a loop that reads no value would retain the data of every iteration.
    """
    state.pending_bytes += byte_count
    if state.pending_bytes > _MAX_PENDING_BYTES:
        materialize_if_idle()


def materialize_if_idle() -> None:
    """Materialize, unless a module call, a trace or a differentiation is in progress."""
    if not (state.call_depth or state.tapes or state.partial_gradients or state.recording):
        materialize_tensors()


def materialize_tensors(*required: LazyTensor) -> None:
    """Evaluate `required` and this thread's pending tensors, and rebind each to a leaf."""
    ends_step = state.step_operators and not (state.tapes or state.partial_gradients)
    try:
        _rebind_tensors(required)
    except Exception:
        # After a label out of range, say, the weights would depend on a graph that cannot run.
        for tensor, var in list(state.undo_log.values()) if ends_step else ():
            tensor._set_var(var, tensor._scalar)
        raise
    finally:
        state.undo_log = {}
    if ends_step:
        operators, state.step_operators = state.step_operators, {}
        memory.release_operators(state.surviving_leaves)
        state.surviving_leaves = memory.release_operators(operators)


def _rebind_tensors(required: Iterable[LazyTensor]) -> None:
    tensors: list[Any] = list({id(x): x for x in (*required, *state.pending.values())}.values())
    state.pending.clear()
    state.pending_bytes = 0
    tensors = [tensor for tensor in tensors if tensor._var.owner.type not in eager.STORAGE_TYPES]
    if active_recordings:  # a tensor that another thread is tracing must keep its graph
        tensors = [tensor for tensor in tensors if find_recording(tensor._var) is None]
    variables = [tensor._var for tensor in tensors]
    if state.tapes or state.partial_gradients:
        leaves = _evaluate_within_step(variables)
    else:
        saved, state.saved_leaves = state.saved_leaves, {}
        leaves = eager.evaluate_to_leaves(variables, saved)
    placement.transfer_to_leaves(variables, leaves)
    for tensor, leaf in zip(tensors, leaves):
        tensor._set_var(leaf, tensor._scalar)


def _evaluate_within_step(variables: list[Var]) -> list[Var]:
    """Evaluate `variables`, and keep what the backward pass needs to continue through them."""
    saved = state.saved_leaves
    outputs = [*variables]
    for contributions in state.partial_gradients:
        outputs += [var for terms in contributions.values() for var in terms]
    # A mask that is computed again could round differently, and then select another count.
    for op in sort_topologically(outputs, saved):
        if not op.output.is_static:
            outputs += [var for var in op.inputs if not var.dtype.is_float and not var.is_known]
    outputs = [var for var in outputs if var.owner.type not in eager.STORAGE_TYPES]
    leaves = dict(zip(outputs, eager.evaluate_to_leaves(outputs, saved)))
    for var, leaf in leaves.items():
        if not var.is_known:
            saved[var] = leaf
            if var.dtype.is_float:
                leaves[var] = eager.create_hidden_leaf(leaf.owner.tensors[0])
                for tape in state.tapes:
                    tape.link_leaf(leaves[var], var)
    return [leaves[var] for var in variables]
