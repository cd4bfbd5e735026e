"""`LiteNetwork`, implemented with a `Session`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mgekit.api.load_save import save
from mgekit.dtypes import DType
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.package.options import parse_package_options
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.lite import run_dumps
from mgekit.lite.errors import (
    LiteError,
    ignore_call,
    make_unsupported_method,
    require,
    translate_errors,
)
from mgekit.lite.global_setting import open_model_file, select_device
from mgekit.lite.input_order import sort_in_lite_order
from mgekit.lite.structs import (
    LiteConfig,
    LiteDeviceType,
    LiteExtraConfig,
    LiteIO,
    LiteLayout,
    LiteNetworkIO,
    LiteTensorPhase,
    decode_name,
)
from mgekit.lite.tensor import LiteTensor, LiteTensorConcat
from mgekit.runtime.session import Session

_Callback = Callable[[dict[LiteIO, LiteTensor]], Any]


class LiteNetwork:
    """A model with its tensors. `config` is a `LiteConfig`, and `io` a `LiteNetworkIO`."""

    def __init__(self, config: LiteConfig | None = None, io: LiteNetworkIO | None = None) -> None:
        self.config = config or LiteConfig()
        self.network_io = io or LiteNetworkIO()
        self.stream_id = 0
        self._device_id = self.config.device_id
        self._threads: int | None = None
        self._is_inplace = False
        self._uses_package_info = True
        self._session: Session | None = None
        self._inputs: dict[str, LiteTensor] = {}
        self._outputs: dict[str, LiteTensor] = {}
        self._on_start: _Callback | None = None
        self._on_finish: _Callback | None = None
        self._on_done: Callable[[], Any] | None = None
        self._notifier: threading.Thread | None = None
        #: The samples of the input that `config.discrete_input_name` names.
        self._samples: list[LiteTensor] = []
        #: The output path for each enabled function of `run_dumps`.
        self._reports: dict[Callable[..., None], str] = {}

    def load(self, file: Any) -> None:
        """Read the model from `file`, which is a path, a binary file or bytes."""
        self._require_unloaded("load")
        with translate_errors():
            source = _open_configured_file(file, self.config)
            shapes = self._apply_package_info(source) if self._uses_package_info else {}
            self._create_session(source.model, shapes)

    def _apply_package_info(self, source: ModelFile) -> dict[str, list[int]]:
        """Apply the settings in a package's JSON, and return the input shapes that it sets."""
        options, info = parse_package_options(source), source.package and source.package.info
        if info and info.get("valid"):
            _reject_compression(info.get("has_compression"))
            device = info.get("device", {})
            device_types = LiteDeviceType.__members__
            self.config.device_type = device_types.get(
                f"LITE_{device.get('type')}", self.config.device_type
            )
            self._device_id = device.get("device_id", self._device_id)
            self._is_inplace |= bool(device.get("enable_inplace_model"))
            require(
                isinstance(self._device_id, int),
                f"the package's device_id must be an integer, got {self._device_id!r}",
            )
        self._threads = options.threads or self._threads
        return options.shapes

    def share_weights_with(self, src_network: LiteNetwork) -> None:
        """Load the model of `src_network`."""
        self._require_unloaded("share_weights_with")
        with translate_errors():
            self._create_session(src_network._get_session().model, {})

    def _create_session(self, model: Model, package_shapes: Mapping[str, list[int]]) -> None:
        device_type = self.config.device_type
        device = select_device(device_type, self._device_id)
        # Lite defaults to one thread. When the CPU replaces another device, use all of its cores.
        threads = self._threads or (1 if device_type == LiteDeviceType.LITE_CPU else None)
        session = Session(model, threads=threads, device=device)
        configured_layouts = {io.name: io.config_layout for io in self.network_io.inputs}
        layouts = _get_input_layouts(model)
        configured_layouts |= {
            n: LiteLayout(package_shapes[n], x.dtype)
            for n, x in layouts.items()
            if n in package_shapes
        }
        layouts |= {
            name: configured_layouts[name]
            for name in layouts
            if name in configured_layouts and configured_layouts[name].ndim
        }
        self._inputs = {name: self._create_tensor(layout) for name, layout in layouts.items()}
        for name, var in zip(layouts, _sort_inputs(model)):
            default = var.owner.tensors[0].array
            if default is not None and list(default.shape) == layouts[name].shapes:
                self._inputs[name].set_data_by_copy(default.astype(layouts[name].dtype))
        self._outputs = {
            name: self._create_tensor(x) for name, x in _get_output_layouts(model).items()
        }
        if discrete_name := decode_name(self.config.discrete_input_name):
            require(
                discrete_name in layouts,
                f"discrete_input_name must be one of {list(layouts)}; the model has no input "
                f"{discrete_name!r}",
            )
            sample_count, *sample_shape = layouts[discrete_name].shapes or [0]
            sample = LiteLayout([1, *sample_shape], layouts[discrete_name].dtype)
            self._samples = [self._create_tensor(sample) for _ in range(sample_count)]
        self._session = session

    def _create_tensor(self, layout: LiteLayout) -> LiteTensor:
        device_type = self.config.device_type
        return LiteTensor(
            layout, device_type, self._device_id, device_type == LiteDeviceType.LITE_CUDA
        )

    def _get_session(self) -> Session:
        if self._session is None:
            raise LiteError("the network has no model; call load first")
        return self._session

    def _require_unloaded(self, operation: str) -> None:
        require(self._session is None, f"{operation} is not allowed after a model is loaded")

    def forward(self) -> None:
        """Run on the current values of the input tensors. The outputs are ready on return."""
        session = self._get_session()
        if self._on_start:
            self._on_start(_index_by_io(self._inputs, self.network_io.inputs))
        if self._samples:
            batch = self._inputs[decode_name(self.config.discrete_input_name)]
            batch.share_memory_with(LiteTensorConcat(self._samples, 0))
        feeds = {}
        for var in session.model.inputs:
            array = self._inputs[var.name or ""].get_data_by_share()
            has_exposed_dtype = array.dtype == _to_exposed_dtype(var.dtype)
            feeds[var.name or ""] = (
                array.astype(var.dtype.storage, copy=False) if has_exposed_dtype else array
            )
        with translate_errors():
            results = session.run(feeds)
            for write, path in self._reports.items():
                write(path, session, feeds)
        for var, tensor, result in zip(session.model.outputs, self._outputs.values(), results):
            tensor.set_data_by_copy(result.astype(_to_exposed_dtype(var.dtype), copy=False))
        if self._on_done:
            # On another thread, as in Lite: the caller may hold a lock that the callback takes.
            # The delay lets `forward` return first.
            self._notifier = threading.Timer(0.001, self._run_finish_callbacks)
            self._notifier.start()

    def wait(self) -> None:
        """Return once the last `forward` and its callbacks have ended."""
        self._get_session()
        if not self._on_done:
            self._run_finish_callbacks()
        elif self._notifier not in (None, threading.current_thread()):
            self._notifier.join()

    def _run_finish_callbacks(self) -> None:
        if self._on_done:
            self._on_done()
        if self._on_finish:
            self._on_finish(_index_by_io(self._outputs, self.network_io.outputs))

    def async_with_callback(self, async_callback: Callable[[], Any]) -> None:
        """Have `async_callback()` called, on another thread, after each `forward`."""
        self._on_done = async_callback

    def set_start_callback(self, start_callback: _Callback) -> None:
        """Have `start_callback` called before each run, with the input tensors by `LiteIO`."""
        self._on_start = start_callback

    def set_finish_callback(self, finish_callback: _Callback) -> None:
        """Have `finish_callback` called after each run, with the output tensors by `LiteIO`."""
        self._on_finish = finish_callback

    def get_io_tensor(self, name: str | bytes, phase: int = LiteTensorPhase.LITE_IO) -> LiteTensor:
        """Return the tensor `name`. `phase` selects an input or an output of the same name."""
        self._get_session()
        tensors = {} if phase == LiteTensorPhase.LITE_INPUT else dict(self._outputs)
        tensors |= {} if phase == LiteTensorPhase.LITE_OUTPUT else self._inputs
        name = decode_name(name)
        require(name in tensors, f"name must be one of the tensors {list(tensors)}, got {name!r}")
        is_discrete = self._samples and name == decode_name(self.config.discrete_input_name)
        require(not is_discrete, f"the input {name!r} is discrete; use get_discrete_tensor")
        return tensors[name]

    def get_discrete_tensor(
        self, name: str | bytes, n_idx: int, phase: int = LiteTensorPhase.LITE_INPUT
    ) -> LiteTensor:
        """Sample `n_idx` of the input `name`, which `config.discrete_input_name` must name.

        `phase` must not be that of the outputs.
        """
        self._get_session()
        is_discrete = decode_name(name) == decode_name(self.config.discrete_input_name)
        require(
            is_discrete,
            f"name must equal config.discrete_input_name, {self.config.discrete_input_name!r}, "
            f"got {name!r}",
        )
        require(
            phase != LiteTensorPhase.LITE_OUTPUT,
            "phase must be LITE_INPUT or LITE_IO for a discrete tensor, got LITE_OUTPUT",
        )
        return _get_checked_item(self._samples, n_idx, "sample")

    def get_all_input_name(self) -> list[str]:
        """The names of the inputs, in Lite's order."""
        self._get_session()
        return list(self._inputs)

    def get_all_output_name(self) -> list[str]:
        """As in Lite, those in the `LiteNetworkIO` come first."""
        names = self._get_session().model.output_names
        configured_names = [io.name for io in self.network_io.outputs if io.name in names]
        return list(dict.fromkeys([*configured_names, *names]))

    def get_input_name(self, index: int) -> str:
        """The name of the input at `index` in Lite's order."""
        return _get_checked_item(self.get_all_input_name(), index, "input")

    def get_output_name(self, index: int) -> str:
        """The name of the output at `index`."""
        return _get_checked_item(self._get_session().model.output_names, index, "output")

    @property
    def device_id(self) -> int:
        return self._device_id

    @device_id.setter
    def device_id(self, device_id: int) -> None:
        self._require_unloaded("setting device_id")
        self._device_id = device_id

    @property
    def threads_number(self) -> int:
        return self._threads or 1

    @threads_number.setter
    def threads_number(self, nr_threads: int) -> None:
        self._require_unloaded("setting threads_number")
        self._threads = max(nr_threads, 1)

    def enable_cpu_inplace_mode(self) -> None:
        """Set the flag that `is_cpu_inplace_mode` returns. It has no other effect."""
        self._is_inplace = True

    def is_cpu_inplace_mode(self) -> bool:
        """Whether the program or the package asked for in-place mode."""
        return self._is_inplace

    def extra_configure(self, extra_config: LiteExtraConfig) -> None:
        """Apply `extra_config` to the next `load`."""
        self._uses_package_info = not extra_config.disable_configure_by_model_info

    def enable_profile_performance(self, profile_file: str) -> None:
        """Have each `forward` write its operators' times to `profile_file`, as JSON."""
        self._reports[run_dumps.write_profile] = profile_file

    def io_txt_dump(self, txt_file: str) -> None:
        """Have each `forward` describe every tensor that it computes in `txt_file`."""
        self._reports[run_dumps.write_text_dump] = txt_file

    def io_bin_dump(self, bin_dir: str) -> None:
        """Have each `forward` write every tensor that it computes to the directory `bin_dir`."""
        self._reports[run_dumps.write_binary_dump] = bin_dir

    def dump_layout_transform_model(self, model_file: str) -> None:
        """Save the graph unchanged to `model_file`. The back end selects layouts at each load."""
        with translate_errors():
            save(self._get_session().model, model_file)

    use_tensorrt = enable_global_layout_transform = ignore_call
    share_runtime_memroy = share_runtime_memory = ignore_call  # the first is Lite's spelling
    set_network_algo_policy = set_network_algo_workspace_limit = ignore_call
    get_static_memory_alloc_info = make_unsupported_method(
        "get_static_memory_alloc_info", "`mgekit info` reports the sizes of tensors"
    )

    def __repr__(self) -> str:
        return repr({"config": self.config, "IOs": self.network_io})


def get_model_io_info(model_path: Any, config: LiteConfig | None = None) -> LiteNetworkIO:
    """The names and layouts of the inputs and outputs in `model_path`, opened as `config` says."""
    with translate_errors():
        model = _open_configured_file(model_path, config or LiteConfig()).model
    layout_groups = _get_input_layouts(model), _get_output_layouts(model)
    return LiteNetworkIO(
        *([LiteIO(name, layout=x) for name, x in layouts.items()] for layouts in layout_groups)
    )


def _open_configured_file(source: Any, config: LiteConfig) -> ModelFile:
    _reject_compression(config.has_compression)
    return open_model_file(source, decode_name(config.bare_model_cryption_name))


def _reject_compression(is_compressed: Any) -> None:
    require(not is_compressed, "mgekit.lite does not support compressed weights (has_compression)")


def _to_exposed_dtype(dtype: DType) -> np.dtype[Any]:
    """Return the dtype that Lite exposes for `dtype`: it has neither bool nor bfloat16."""
    name = dtype.storage_name
    return np.dtype({"bool": "uint8", "bfloat16": "float32"}.get(name, name))


def _get_layout(var: Var) -> LiteLayout:
    dims = [dim for dim in var.shape or () if dim is not None]
    return LiteLayout(
        dims if len(dims) == len(var.shape or ()) else None, _to_exposed_dtype(var.dtype)
    )


def _sort_inputs(model: Model) -> list[Var]:
    by_name = {var.name or "": var for var in model.inputs}
    return [by_name[name] for name in sort_in_lite_order(list(by_name))]


def _get_input_layouts(model: Model) -> dict[str, LiteLayout]:
    return {var.name or "": _get_layout(var) for var in _sort_inputs(model)}


def _get_output_layouts(model: Model) -> dict[str, LiteLayout]:
    return {name: _get_layout(var) for name, var in zip(model.output_names, model.outputs)}


def _index_by_io(
    tensors: Mapping[str, LiteTensor], descriptions: Sequence[LiteIO]
) -> dict[LiteIO, LiteTensor]:
    by_name = {io.name: io for io in descriptions}
    return {by_name.get(name) or LiteIO(name): tensor for name, tensor in tensors.items()}


def _get_checked_item[Item](items: Sequence[Item], index: int, description: str) -> Item:
    require(
        0 <= index < len(items),
        f"the {description} index must be in [0, {len(items)}), got {index}",
    )
    return items[index]
