"""`megengine.autodiff`: `GradManager`, and `Function` for custom gradients."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from mgekit import ops
from mgekit.graph.nodes import Var
from mgekit.megengine.argument_errors import ArgumentAssertionError
from mgekit.megengine.lazy.lazy_tensor import materialize_if_idle, state
from mgekit.megengine.lazy.operands import to_var
from mgekit.megengine.lazy.tape import Tape, create_alias, define_gradient, stop_gradient
from mgekit.megengine.tensor import Tensor, wrap_var

type GradientCallback = Callable[[Tensor, Tensor], Tensor | None]

_backwarding_managers: list[GradManager] = []


def get_backwarding_grad_manager() -> GradManager | None:
    """Return the manager whose `backward` is in progress."""
    return _backwarding_managers[-1] if _backwarding_managers else None


def to_tensor_list(tensors: Any) -> list[Any]:
    """Convert None, one tensor or an iterable of tensors to a list."""
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)


class _DtypeError(ArgumentAssertionError, TypeError):
    """A tensor cannot have a gradient. MegEngine raises `AssertionError`."""


@dataclass
class _Attachment:
    reference: weakref.ref[Tensor]
    callbacks: list[GradientCallback] = field(default_factory=list)


class GradManager:
    """Computes the gradients of the attached tensors, and accumulates them in their `grad`."""

    def __init__(self) -> None:
        #: By the id of the tensor. Attaching does not keep a tensor alive.
        self._attachments: dict[int, _Attachment] = {}
        self._tape: Tape | None = None
        #: The variable that each attached tensor had when the recording started.
        self._recorded_vars: list[tuple[_Attachment, Var]] = []
        #: The managers that record together with this one, and so ignore its backward pass.
        self._group: Sequence[GradManager] = ()
        self._flush_callbacks: list[Callable[[], None]] = []

    def attached_tensors(self) -> list[Tensor]:
        tensors = [attachment.reference() for attachment in self._attachments.values()]
        return [tensor for tensor in tensors if tensor is not None]

    def attach(self, tensors: Tensor | Iterable[Tensor], callbacks: Any = None) -> Self:
        """Differentiate for `tensors`. Each `callback(tensor, grad)` returns a new gradient."""
        callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
        for tensor in to_tensor_list(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensors must contain only Tensors, got {type(tensor).__name__}")
            if not tensor._var.dtype.is_float:
                raise _DtypeError(
                    f"tensors must have a floating-point dtype, got {tensor._var.dtype}"
                )
            attachment = self._attachments.get(id(tensor))
            if attachment is None:
                remove = functools.partial(self._attachments.pop, id(tensor))
                attachment = _Attachment(weakref.ref(tensor, remove))
                self._attachments[id(tensor)] = attachment
                if self._tape is not None:
                    self._record_tensor(attachment)
            attachment.callbacks += callbacks
        return self

    def record(self) -> None:
        """Start to record operations."""
        if self._tape is not None:
            raise RuntimeError("this GradManager is already recording; call release() first")
        materialize_if_idle()  # so that no step's graph includes the previous step
        for attachment in list(self._attachments.values()):
            self._record_tensor(attachment)
        self._tape = Tape()
        state.tapes.append(self._tape)

    def _record_tensor(self, attachment: _Attachment) -> None:
        tensor = attachment.reference()
        if tensor is None:
            return
        state.step_operators[tensor._var.owner] = None
        alias = create_alias(tensor._var)
        if not alias.owner.inputs:
            for tape in state.tapes:
                tape.link_leaf(alias, tensor._var)
        tensor._set_var(alias, tensor._scalar)
        self._recorded_vars.append((attachment, alias))

    def release(self) -> None:
        """Stop recording, and discard the record."""
        if self._tape in state.tapes:
            state.tapes.remove(self._tape)
        self._tape, self._recorded_vars = None, []

    def backward(self, y: Any = None, dy: Any = None) -> None:
        """Backpropagate `dy`, by default ones, from `y`: a tensor or a list. Ends the recording."""
        tape, recorded_vars = self._tape, self._recorded_vars
        if tape is None:
            raise RuntimeError(
                "backward requires a recording, which each backward ends; call it once inside "
                "`with manager:`, or after record()"
            )
        # A manager that started later, or in the same group, ignores this backward pass.
        ignoring_tapes = state.tapes[state.tapes.index(tape) + 1 :]
        self.release()
        ys = to_tensor_list(y)
        dys = [None] * len(ys) if dy is None else dy if isinstance(dy, list | tuple) else [dy]
        if len(dys) != len(ys):
            raise ValueError(f"dy must have {len(ys)} entries, as y has, got {len(dys)}")
        xs = [var for _, var in recorded_vars]
        seeds = [seed for seed in map(_create_seed, ys, dys) if seed[0] not in xs]
        _backwarding_managers.append(self)
        try:
            ignoring_tapes += [manager._tape for manager in self._group if manager._tape]
            rows = [
                (tensor, attachment.callbacks, wrap_var(stop_gradient(dx, ignoring_tapes)))
                for (attachment, _), dx in zip(recorded_vars, tape.compute_gradients(seeds, xs))
                if dx is not None and (tensor := attachment.reference()) is not None
            ]
            self._accumulate_gradients(rows)
        finally:
            _backwarding_managers.pop()
            self._flush_callbacks = []

    def _accumulate_gradients(
        self, rows: list[tuple[Tensor, list[GradientCallback], Tensor]]
    ) -> None:
        """Run the callbacks in rounds, so that one that batches its work ends before the next."""
        tensors = [row[0] for row in rows]
        gradients: list[Any] = [row[2] for row in rows]
        for tensor, gradient in zip(tensors, gradients):
            gradient._scalar = tensor._scalar
        for callbacks in itertools.zip_longest(*(row[1] for row in rows)):
            for index, callback in enumerate(callbacks):
                if callback is not None and gradients[index] is not None:
                    gradients[index] = callback(tensors[index], gradients[index])
            while self._flush_callbacks:
                self._flush_callbacks.pop(0)()
        for tensor, gradient in zip(tensors, gradients):
            if tensor.grad is None:
                tensor.grad = gradient
            elif gradient is not None:
                tensor.grad += gradient

    def _defer_call(self, function: Callable[[], None]) -> None:
        """Call `function` once the current callback has been called for every tensor."""
        self._flush_callbacks.append(function)

    def __enter__(self) -> Self:
        self.record()
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def __or__(self, other: Any) -> Any:
        return GradManagerGroup([self]).merge_with(other)


class GradManagerGroup:
    """Managers that record the same forward pass, as in `with first | second:`."""

    def __init__(self, gms: Iterable[GradManager]) -> None:
        self._managers = list(gms)

    def merge_with(self, other: Any) -> Any:
        if isinstance(other, GradManager):
            return GradManagerGroup([*self._managers, other])
        if isinstance(other, GradManagerGroup):
            return GradManagerGroup([*self._managers, *other._managers])
        return NotImplemented

    __or__ = merge_with

    def __enter__(self) -> None:
        for manager in self._managers:
            manager.record()
            manager._group = self._managers

    def __exit__(self, *error: object) -> None:
        for manager in self._managers:
            manager.release()
            manager._group = ()


def _create_seed(y: Any, dy: Any) -> tuple[Var, Var]:
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a Tensor or a list of Tensors, got {type(y).__name__}")
    return y._var, ops.ones_like(y._var) if dy is None else _match_gradient("dy", dy, y._var)


def _match_gradient(name: str, gradient: Any, var: Var) -> Var:
    """Convert a user's `gradient` to the dtype and shape of `var`."""
    result = to_var(gradient, var.dtype)
    if result.shape == var.shape:
        return result
    if result.is_static and var.is_static:
        pairs = zip(result.dims[::-1], var.dims[::-1])
        if result.ndim > var.ndim or any(actual not in (1, dim) for actual, dim in pairs):
            raise ValueError(f"{name} must have the shape {var.shape}, got {result.shape}")
    return ops.broadcast_to(result, ops.shape_of(var))


class Function:
    """An operation with a custom gradient. A subclass defines `forward` and `backward`."""

    #: Whether `backward` must run even if no output has a gradient, as for a collective.
    _requires_backward = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return a tensor or a sequence of tensors. Its operations are not differentiated."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *output_grads: Any) -> Any:
        """Return the gradient of each input, or None. An unused output's gradient is None."""
        raise NotImplementedError(f"{type(self).__name__} must define backward")

    def __call__(self, *args: Tensor) -> Any:
        for index, argument in enumerate(args):
            if not isinstance(argument, Tensor):
                raise TypeError(
                    f"argument {index} of {type(self).__name__} must be a Tensor, got "
                    f"{type(argument).__name__}"
                )
        inputs = [argument._var for argument in args]
        result = self.forward(*args)
        if not state.tapes:
            return result
        outputs = to_tensor_list(result)
        scalar_flags = [y._scalar for y in outputs]

        def compute_gradients(dys: list[Var | None]) -> list[Var | None]:
            dxs = self.backward(
                *[None if dy is None else wrap_var(dy, flag) for dy, flag in zip(dys, scalar_flags)]
            )
            dxs = dxs if isinstance(dxs, list | tuple) else [dxs]
            name = f"the result of {type(self).__name__}.backward"
            if len(dxs) != len(inputs) and inputs:
                raise ValueError(f"{name} must have {len(inputs)} gradients, got {len(dxs)}")
            return [
                None if dx is None or not x.dtype.is_float else _match_gradient(name, dx, x)
                for dx, x in zip(dxs, inputs)
            ]

        variables = [y._var for y in outputs]
        aliases = define_gradient(inputs, variables, compute_gradients, self._requires_backward)
        tensors = tuple(map(wrap_var, aliases, scalar_flags))
        return tensors[0] if isinstance(result, Tensor) else tensors or result
