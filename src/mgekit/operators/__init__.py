"""One subpackage for each operator family, with its rules and its builders.

A module's `__all__` lists the builders that `mgekit.ops` makes public. Importing this package
registers the most common operators, and `catalogue` registers the rest.
"""

from mgekit.graph.nodes import VAR_METHOD_BUILDERS
from mgekit.operators.conv import conv_bias, fused  # noqa: F401
from mgekit.operators.core import arithmetic, data_movement, elemwise  # noqa: F401
from mgekit.operators.core.shape import reshape, transpose
from mgekit.operators.indexing.getitem import getitem
from mgekit.operators.linalg.matmul import matmul
from mgekit.operators.nn import norms, pooling  # noqa: F401

VAR_METHOD_BUILDERS.update({name: getattr(arithmetic, name) for name in arithmetic.__all__})
VAR_METHOD_BUILDERS.update(getitem=getitem, matmul=matmul, reshape=reshape, transpose=transpose)
