"""Lite's value types: enumerations, layouts and options."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from mgekit.graph.shapes import MAX_RANK
from mgekit.lite.errors import LiteError, require


class LiteBackend(IntEnum):
    """Lite has only one back end."""

    LITE_DEFAULT = 0


class LiteDeviceType(IntEnum):
    """The device types. All but CUDA run on the CPU here."""

    LITE_CPU = 0
    LITE_CUDA = 1
    LITE_ATLAS = 3
    LITE_NPU = 4
    LITE_CAMBRICON = 5
    LITE_DEVICE_DEFAULT = 7


class LiteDataType(IntEnum):
    """The element types that Lite has."""

    LITE_FLOAT = 0
    LITE_HALF = 1
    LITE_INT = 2
    LITE_INT16 = 3
    LITE_INT8 = 4
    LITE_UINT8 = 5
    LITE_UINT16 = 6


class LiteTensorPhase(IntEnum):
    """Whether a name is looked up among the inputs, the outputs or both."""

    LITE_IO = 0
    LITE_INPUT = 1
    LITE_OUTPUT = 2


class LiteIOType(IntEnum):
    """Whether a program requests a tensor's values or only its shape. Both are always provided."""

    LITE_IO_VALUE = 0
    LITE_IO_SHAPE = 1


class LiteAlgoSelectStrategy(IntEnum):
    """How MegEngine chooses its kernels. It has no effect here."""

    LITE_ALGO_HEURISTIC = 1
    LITE_ALGO_PROFILE = 2
    LITE_ALGO_REPRODUCIBLE = 4
    LITE_ALGO_OPTIMIZED = 8


class LiteLogLevel(IntEnum):
    """The levels of `set_log_level`."""

    DEBUG = 0
    INFO = 1
    WARN = 2
    ERROR = 3


#: In the order of `LiteDataType`.
_NUMPY_TYPES = (np.float32, np.float16, np.int32, np.int16, np.int8, np.uint8, np.uint16)


def lite_dtype_2_numpy(dtype: LiteDataType) -> type[np.generic]:
    """The NumPy type for `dtype`."""
    return _NUMPY_TYPES[dtype]


def _to_data_type(dtype: Any) -> LiteDataType:
    if dtype is None or isinstance(dtype, int):
        return LiteDataType(dtype or 0)
    try:
        if np.dtype(dtype) == np.uint32:  # Lite has no such type, and reads its bits as int32
            return LiteDataType.LITE_INT
        return LiteDataType(_NUMPY_TYPES.index(np.dtype(dtype).type))
    except TypeError, ValueError:
        raise LiteError(
            f"Lite has no dtype {dtype}; convert the array, for example with .astype('float32')"
        ) from None


def decode_name(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


class _FieldReprMixin:
    def __repr__(self) -> str:
        return repr({key.lstrip("_"): value for key, value in vars(self).items()})


class LiteLayout:
    """A `shape`, and a `dtype` that is NumPy's or a `LiteDataType`, by default float32."""

    def __init__(self, shape: Iterable[int] | None = None, dtype: Any = None) -> None:
        self.shapes = [] if shape is None else list(shape)
        self.data_type = _to_data_type(dtype)

    @property
    def shapes(self) -> list[int]:
        return self._shapes

    @shapes.setter
    def shapes(self, shape: Iterable[int]) -> None:
        dims = [int(dim) for dim in shape]
        require(
            len(dims) <= MAX_RANK and min(dims, default=0) >= 0,
            f"shape must have at most {MAX_RANK} dimensions, all non-negative, got {dims}",
        )
        self._shapes = dims

    @property
    def ndim(self) -> int:
        return len(self._shapes)

    @ndim.setter
    def ndim(self, rank: int) -> None:
        self.shapes = (self._shapes + [0] * MAX_RANK)[:rank]

    @property
    def dtype(self) -> type[np.generic]:
        return lite_dtype_2_numpy(self.data_type)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiteLayout) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((*self.shapes, self.data_type))

    def __repr__(self) -> str:
        return repr({"shapes": self.shapes, "ndim": self.ndim, "data_type": self.dtype})


@dataclass
class LiteOptions:
    """Options for MegEngine's kernels and memory. They are stored, and have no effect."""

    weight_preprocess: int = 0
    fuse_preprocess: int = 0
    fake_next_exec: int = 0
    var_sanity_check_first_run: int = 1
    const_shape: int = 0
    force_dynamic_alloc: int = 0
    force_output_dynamic_alloc: int = 0
    force_output_use_user_specified_memory: int = 0
    no_profiling_on_shape_change: int = 0
    jit_level: int = 0
    comp_node_seq_record_level: int = 0
    graph_opt_level: int = 2
    async_exec_level: int = 1
    enable_nchw44: int = 0
    enable_nchw44_dot: int = 0
    enable_nchw88: int = 0
    enable_nhwcd4: int = 0
    enable_nchw4: int = 0
    enable_nchw32: int = 0
    enable_nchw64: int = 0


class LiteConfig(_FieldReprMixin):
    """How to load a network: on which `device_type`, and with which `option`, a `LiteOptions`."""

    def __init__(
        self, device_type: int = LiteDeviceType.LITE_CPU, option: LiteOptions | None = None
    ) -> None:
        self.has_compression = 0
        self.device_id = 0
        self.device_type = device_type
        self.backend = LiteBackend.LITE_DEFAULT
        self.bare_model_cryption_name: str | bytes = ""
        self.options = option or LiteOptions()
        self.auto_optimize_inference = 0
        self.discrete_input_name: str | bytes = b""


class LiteExtraConfig(_FieldReprMixin):
    """With `disable_model_config`, the settings in a package are ignored."""

    def __init__(self, disable_model_config: bool = False) -> None:
        self.disable_configure_by_model_info = disable_model_config


class LiteIO(_FieldReprMixin):
    """The input or output called `name`. An input starts with `layout`, if one is given.

    `is_host` and `io_type` are stored, and have no effect.
    """

    def __init__(
        self,
        name: str | bytes,
        is_host: bool = True,
        io_type: LiteIOType = LiteIOType.LITE_IO_VALUE,
        layout: LiteLayout | None = None,
    ) -> None:
        self.name = decode_name(name)
        self.is_host = is_host
        self.io_type = io_type
        self.config_layout = layout or LiteLayout()


class LiteNetworkIO(_FieldReprMixin):
    """Descriptions of `inputs` and `outputs`. Each is a `LiteIO`, or a list of its arguments."""

    def __init__(
        self, inputs: Iterable[Any] | None = None, outputs: Iterable[Any] | None = None
    ) -> None:
        self.inputs, self.outputs = (
            [io if isinstance(io, LiteIO) else LiteIO(*io) for io in descriptions or ()]
            for descriptions in (inputs, outputs)
        )

    def add_input(self, obj: LiteIO | str, *arguments: Any, **options: Any) -> None:
        """Add `obj`, which is a `LiteIO`, or a name followed by the other arguments of one."""
        self.inputs.append(obj if isinstance(obj, LiteIO) else LiteIO(obj, *arguments, **options))

    def add_output(self, obj: LiteIO | str, *arguments: Any, **options: Any) -> None:
        """Add `obj`, as for `add_input`."""
        self.outputs.append(obj if isinstance(obj, LiteIO) else LiteIO(obj, *arguments, **options))
