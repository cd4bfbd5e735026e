"""`megengine.functional.nn`. As in MegEngine, it also exports the vision and loss functions."""

# ruff: noqa: F401, F403
from mgekit.megengine.functional.activation import *
from mgekit.megengine.functional.attention import *
from mgekit.megengine.functional.basic_layers import *
from mgekit.megengine.functional.convolution import *
from mgekit.megengine.functional.elemwise import *
from mgekit.megengine.functional.loss import *
from mgekit.megengine.functional.math import *
from mgekit.megengine.functional.metric import *
from mgekit.megengine.functional.normalization import *
from mgekit.megengine.functional.quantized import conv_bias_activation
from mgekit.megengine.functional.tensor import *
from mgekit.megengine.functional.vision import *
