"""`megengine.functional`."""

# ruff: noqa: F401, F403
from mgekit.megengine.functional import elemwise, loss, math, metric, nn, quantized, tensor, vision
from mgekit.megengine.functional.legacy import *
from mgekit.megengine.functional.nn import *
