"""A copy of a recorded graph on inputs with symbolic dimensions, to show what depends on them."""

import threading

from mgekit.errors import GraphError
from mgekit.graph.nodes import Var
from mgekit.graph.rewrite import rebuild_operator, sort_topologically
from mgekit.graph.shapes import Shape, create_symbolic_shape
from mgekit.operators.core import tensors


class ShadowGraph:
    """It is built on demand. A variable that depends on no input is its own shadow."""

    def __init__(self) -> None:
        self._shadows: dict[Var, Var] = {}
        self._lock = threading.Lock()

    def add_input(self, var: Var, dims: Shape | None) -> None:
        self._shadows[var] = tensors.input(var.name or "", var.dtype, dims)

    def get_shadow(self, var: Var) -> Var:
        with self._lock:
            for op in sort_topologically([var], stop=self._shadows):
                try:
                    self._shadows |= rebuild_operator(op, [self._shadows[x] for x in op.inputs])
                except GraphError:  # a rule rejects symbols, so nothing is known of its outputs
                    for output in op.outputs:
                        self.add_input(output, None)
            return self._shadows[var]

    def get_dims(self, var: Var) -> Shape:
        """Return the dimensions of the shadow of `var`. Equal symbols are equal at every shape."""
        shadow = self.get_shadow(var)
        return create_symbolic_shape(var.ndim) if shadow.shape is None else shadow.dims
