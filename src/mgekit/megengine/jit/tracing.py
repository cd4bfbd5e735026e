"""`trace`. Every call runs the function, whose graph the lazy evaluator compiles and caches."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from mgekit.errors import UnsupportedError
from mgekit.megengine.config import set_symbolic_shape as set_symbolic_shape
from mgekit.megengine.jit.capture import CapturedCall
from mgekit.megengine.lazy.lazy_tensor import state

exclude_from_trace = contextlib.nullcontext


class TraceError(Exception):
    """Never raised: unlike in MegEngine, the calls of a traced function may differ."""


def is_tracing() -> bool:
    return state.recording is not None


def _to_name_list(names: Any, count: int, parameter: str) -> list[Any]:
    names = [names] if isinstance(names, str) else list(names)
    if len(names) != count:
        raise ValueError(f"{parameter} must have {count} names, got {names}")
    return names


class trace:
    """Decorates a function. With `capture_as_const`, its first call is recorded for `dump`.

    `symbolic_shape` declares the inputs' dimensions dynamic. The other options tune MegEngine's
    compiler, and have no effect here.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        has_no_function = not args and "function" not in kwargs
        return functools.partial(cls, **kwargs) if has_no_function else super().__new__(cls)

    def __init__(
        self,
        function: Callable[..., Any],
        symbolic: bool = False,
        capture_as_const: bool = False,
        record_only: bool = False,
        sublinear_memory_config: Any = None,
        dtr_config: Any = None,
        profiling: bool = False,
        opt_level: int = 2,
        graph_opt_config: Any = None,
        symbolic_shape: bool = True,
        without_host: bool = False,
    ) -> None:
        self.__wrapped__ = function
        self._is_capturing, self._symbolic_shape = capture_as_const or record_only, symbolic_shape
        self._call: CapturedCall | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_capturing or self._call is not None or is_tracing():
            return self.__wrapped__(*args, **kwargs)
        self._call = CapturedCall(self.__wrapped__, args, kwargs, self._symbolic_shape)
        return self._call.result

    def trace(self, *args: Any, **kwargs: Any) -> trace:
        """Record a call for `dump`, as in MegEngine 0.x."""
        self._is_capturing, self._call = True, None
        self(*args, **kwargs)
        return self

    def get_profile(self) -> NoReturn:
        raise UnsupportedError("a trace records no profile; dump it, and use mgekit.profile")

    def _build_model(self, arg_names: Any, output_names: Any) -> Any:
        if not self._is_capturing:
            raise ValueError("dump requires a trace with capture_as_const=True")
        if (call := self._call) is None or not call.outputs:
            raise ValueError("dump requires a call of the traced function that returned tensors")
        default_names = list(call.positional_names.values())
        arg_names = _to_name_list(arg_names or default_names, len(default_names), "arg_names")
        if not output_names:
            has_keys = isinstance(call.result, Mapping)
            output_names = [path if has_keys else None for path, _, _ in call.outputs]
        return call.build_model(
            [name or default for name, default in zip(arg_names, default_names)],
            _to_name_list(output_names, len(call.outputs), "output_names"),
        )

    def dump(
        self,
        file: Any,
        *,
        arg_names: Sequence[str] | str | None = None,
        output_names: Sequence[str] | str | None = None,
        append: bool = False,
        keep_var_name: int = 1,
        keep_opr_name: bool = False,
        keep_param_name: bool = False,
        keep_opr_priority: bool = False,
        no_change_graph: bool = False,
        strip_info_file: Any = None,
        append_json: bool = False,
        optimize_for_inference: bool = True,
        user_info: Any = None,
        enable_metadata: bool = True,
        input_data: Sequence[str] | None = None,
        repeat: int = 1,
        silent: bool = False,
        no_assert: bool = False,
        maxerr: float = 1e-4,
        resize_input: bool = False,
        input_transform: str | None = None,
        dump_format: str | None = None,
        model_version: int = 2,
        **kwargs: Any,
    ) -> Any:
        """Write the recorded call. `kwargs` are the options of `optimize_for_inference`."""
        # These are deferred to shorten start-up.
        from mgekit.megengine.core.tensor import graph_files
        from mgekit.megengine.jit import embedded_tests

        source = self._build_model(arg_names, output_names)
        model, encoded_options = graph_files.optimize_if_enabled(
            source, optimize_for_inference, kwargs
        )
        cases = None
        if input_data is not None:
            reader = embedded_tests.InputReader(repeat, resize_input, input_transform)
            cases = reader.read_cases(source, input_data)
            if not no_assert:
                embedded_tests.add_expected_outputs(source, cases)
                model = embedded_tests.add_assertions(model, cases[0], maxerr, not silent)
        content, result = graph_files.serialize_model(
            model,
            cases,
            keep_var_name=keep_var_name,
            keep_opr_name=keep_opr_name,
            keep_param_name=keep_param_name,
            keep_opr_priority=keep_opr_priority,
            no_change_graph=no_change_graph,
            strip_info_file=strip_info_file,
            append_json=append_json,
            metadata=graph_files.create_metadata(
                enable_metadata, user_info, False, encoded_options
            ),
            dump_format=dump_format,
            model_version=model_version,
        )
        graph_files.write_content(file, content, append)
        return result


def partial_trace(
    func: Any = None, *, backend: str = "default", without_host: bool = True, **options: Any
) -> Any:
    """Decorator for a part of a training step. That part is already in the step's graph."""
    if backend != "default":
        raise UnsupportedError(f"backend must be 'default', got {backend!r}")
    trace(func, without_host=without_host, **options)  # validates the options
    return (lambda function: function) if func is None else func
