"""Operator builders. Scalars and arrays are accepted wherever a `Var` is."""

from mgekit.operators.control.callbacks import *
from mgekit.operators.control.gradient_hints import *
from mgekit.operators.control.loop import *
from mgekit.operators.control.passthrough import *
from mgekit.operators.control.state import *
from mgekit.operators.conv.builders import *
from mgekit.operators.conv.windows import *
from mgekit.operators.core.arithmetic import *
from mgekit.operators.core.ranges import *
from mgekit.operators.core.reduce import *
from mgekit.operators.core.shape import *
from mgekit.operators.core.tensors import *
from mgekit.operators.indexing.getitem import *
from mgekit.operators.indexing.padding import *
from mgekit.operators.indexing.selection import *
from mgekit.operators.indexing.slicing import *
from mgekit.operators.indexing.sorting import *
from mgekit.operators.linalg.matmul import *
from mgekit.operators.linalg.matrices import *
from mgekit.operators.nn.attention import *
from mgekit.operators.nn.batch_norm import *
from mgekit.operators.nn.lrn import *
from mgekit.operators.nn.norms import *
from mgekit.operators.nn.pooling import *
from mgekit.operators.nn.recurrent import *
from mgekit.operators.nn.softmax import *
from mgekit.operators.random.generators import *
from mgekit.operators.vision.color import *
from mgekit.operators.vision.correlation import *
from mgekit.operators.vision.nms import *
from mgekit.operators.vision.regions import *
from mgekit.operators.vision.remap import *
from mgekit.operators.vision.resize import *
from mgekit.operators.vision.warp import *

__all__ = [name for name in dir() if not name.startswith("_")]

for _name in __all__:  # so that a pickled builder does not name the module that defines it
    globals()[_name].__module__ = __name__
