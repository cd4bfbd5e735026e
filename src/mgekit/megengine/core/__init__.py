"""`megengine.core`: the parts of MegEngine's internal API that published models use."""

from mgekit.megengine.config import get_option as get_option
from mgekit.megengine.config import set_option as set_option

# MegEngine 0.x defined these here.
from mgekit.megengine.tensor import Parameter as Parameter
from mgekit.megengine.tensor import Tensor as Tensor

Buffer = Tensor
