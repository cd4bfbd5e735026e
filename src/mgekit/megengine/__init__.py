"""A compatibility layer with MegEngine's Python API, which runs a model's source without MegEngine.

After `install()`, `import megengine` returns this package. Its other names are MegEngine 1.13's.
"""
# ruff: noqa: F401, F403

from mgekit.megengine import _pickled, config, functional, module, quantization, random
from mgekit.megengine.config import _override
from mgekit.megengine.device import *
from mgekit.megengine.installation import install
from mgekit.megengine.logger import enable_debug_log, get_logger, set_log_file, set_log_level
from mgekit.megengine.serialization import load, save
from mgekit.megengine.tensor import Parameter, Tensor

tensor = Tensor
Buffer = Tensor  # the class of a module's other tensors before MegEngine 1.0
_sync = _full_sync = config.sync

__version__ = "1.13.0"
