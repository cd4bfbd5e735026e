"""`Session`, which runs a model."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats.mapped import borrow_views, check_files
from mgekit.graph.model import Model
from mgekit.graph.pickling import picklable
from mgekit.graph.registry import Opaque
from mgekit.graph.rewrite import walk_operators
from mgekit.graph.shapes import Shape
from mgekit.graph.validation import create_unsupported_error
from mgekit.runtime.backends.protocol import OwnedArrays
from mgekit.runtime.backends.registry import create_backends
from mgekit.runtime.compiler import Compiler
from mgekit.runtime.input_validation import InputValidator
from mgekit.runtime.shape_cache import ShapeCache
from mgekit.transforms.legalize import legalize_model


@picklable
class Results(tuple[Array, ...]):
    """The outputs of one run, in order. They can also be indexed by name."""

    names: Sequence[str]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            if key not in self.names:
                raise KeyError(
                    f"the model has no output {key!r}; its outputs are {list(self.names)}"
                )
            key = self.names.index(key)
        return super().__getitem__(key)


@picklable
class Session:
    """Runs a model, compiling it for the shapes of its inputs. Threads may share a session.

    Args:
        model: The model to run.
        backend: "onnxruntime", "torch", "openvino" or "numpy". "auto" is ONNX Runtime on the CPU,
            and PyTorch on a GPU if it is installed.
        threads: The thread count of the back end. By default, one for each usable core.
        precision: "float32", "float16" (PyTorch) or "bfloat16" (PyTorch or OpenVINO). It changes
            no input or output dtype.
        device: "cpu", "cuda", "cuda:<index>" or "mps".
        shapes: Shapes to compile for ahead of time, by input name. A string names a dynamic
            dimension.
        exact: Skip every rewrite that changes rounding, such as folding a BatchNorm into the
            layer before it. This is slower.
    """

    _is_single_run: ClassVar[bool] = False

    def __init__(
        self,
        model: Model,
        *,
        backend: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
        device: str = "cpu",
        shapes: Mapping[str, Sequence[int | str]] | None = None,
        exact: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model must be a Model, got {type(model).__name__}; see mgekit.load")
        if exact and precision != "float32":
            raise InputError(f"exact=True requires precision='float32', got {precision!r}")
        self.model = model
        self._options: dict[str, Any] = {"backend": backend, "threads": threads, "shapes": shapes}
        self._options |= {"precision": precision, "device": device, "exact": exact}
        _check_runnable(model)
        self._files = check_files(model)
        backends = create_backends(backend, threads, precision, device, self._is_single_run)
        self._compiler = Compiler(backends=backends, exact=exact)
        self._tensor_backend = backends[0] if backends and backends[0].has_tensors else None
        self._has_run = False
        with borrow_views(self._files):
            dims = None
            if shapes is not None:
                model, dims = _respecialize_model(model, shapes)
            self._input_validator = InputValidator(model.inputs, self._tensor_backend)
            self._run = self._compiler.compile_model(model.inputs, legalize_model(model))
            # With host operators, the shapes depend on what the callbacks return.
            if dims is not None and isinstance(self._run, ShapeCache):
                self._run.precompile(dims)

    @property
    def fallbacks(self) -> set[str]:
        """The operator types that any run so far has fallen back to NumPy for."""
        return set(self._compiler.fallbacks)

    @property
    def engines(self) -> set[str]:
        """The back ends that have run part of the model so far, such as `{"onnxruntime"}`."""
        return set(self._compiler.used_backends)

    def __call__(self, /, *arrays: Any, **named: Any) -> Results:
        """Run the model on arrays that are passed by position, or by name.

        Args:
            *arrays: The first inputs, in the order of `model.inputs`.
            **named: Other inputs, by name.
        """
        return self.run(self._input_validator.bind_arguments(arrays, named))

    def run(self, inputs: Mapping[str, Any] | None = None) -> Results:
        """Run the model. Quantized tensors are passed and returned as their stored integers.

        Args:
            inputs: An array for each input's name. With the back end "torch", one or more PyTorch
                tensors make every result a tensor on the session's device.
        """
        if not self._files:
            return self._compute_results(inputs)
        if self._has_run:  # hashing the file would delay the first result
            for file in self._files:
                file.record_digest()
        self._has_run = True
        with borrow_views(self._files):
            return self._compute_results(inputs)

    def _compute_results(self, inputs: Mapping[str, Any] | None) -> Results:
        inputs, backend = {} if inputs is None else inputs, self._tensor_backend
        values = self._input_validator.validate_inputs(inputs)
        arrays = self._run(values)
        # The caller may change the results, so they must not be views of an input or a weight.
        if backend and any(map(backend.is_tensor, inputs.values())):
            arrays = backend.export_tensors(arrays, values)
        elif type(arrays := self._compiler.to_numpy(arrays)) is not OwnedArrays:
            arrays = [np.array(x, order="C") for x in arrays]
        results = Results(arrays)
        results.names = self.model.output_names
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy compiles again, and starts with the state of a new session."""
        return functools.partial(Session, **self._options), (self.model,)


class SingleRunSession(Session):
    """A session for one run, which skips the optimizations that only further runs pay for."""

    _is_single_run = True


def _respecialize_model(
    model: Model, shapes: Mapping[str, Sequence[int | str]]
) -> tuple[Model, tuple[Shape, ...]]:
    from mgekit.graph.input_shapes import resolve_input_dims
    from mgekit.transforms.respecialize import respecialize_if_required

    model = respecialize_if_required(model, shapes)
    return model, tuple(resolve_input_dims(model, shapes))


def _check_runnable(model: Model) -> None:
    operators = walk_operators(model.operators)
    unknown = [
        (op.type, op.rules.describe_requirement(op))
        for op in operators
        if isinstance(op.rules, Opaque)
    ]
    if unknown:
        raise create_unsupported_error("cannot run", unknown)
