"""The API of `megenginelite`, so that a program for it runs with only its import changed."""

from mgekit.lite.batch_collector import TensorBatchCollector
from mgekit.lite.global_setting import LiteGlobal, decryption_func, get_log_level, set_log_level
from mgekit.lite.network import LiteNetwork, get_model_io_info
from mgekit.lite.structs import (
    LiteAlgoSelectStrategy,
    LiteBackend,
    LiteConfig,
    LiteDataType,
    LiteDeviceType,
    LiteExtraConfig,
    LiteIO,
    LiteIOType,
    LiteLayout,
    LiteLogLevel,
    LiteNetworkIO,
    LiteOptions,
    LiteTensorPhase,
    lite_dtype_2_numpy,
)
from mgekit.lite.tensor import LiteTensor, LiteTensorConcat

#: The release of MegEngine Lite whose API this package implements.
__version__ = version = "1.13.0"

__all__ = [
    "LiteAlgoSelectStrategy",
    "LiteBackend",
    "LiteConfig",
    "LiteDataType",
    "LiteDeviceType",
    "LiteExtraConfig",
    "LiteGlobal",
    "LiteIO",
    "LiteIOType",
    "LiteLayout",
    "LiteLogLevel",
    "LiteNetwork",
    "LiteNetworkIO",
    "LiteOptions",
    "LiteTensor",
    "LiteTensorConcat",
    "LiteTensorPhase",
    "TensorBatchCollector",
    "decryption_func",
    "get_log_level",
    "get_model_io_info",
    "lite_dtype_2_numpy",
    "set_log_level",
    "version",
]
