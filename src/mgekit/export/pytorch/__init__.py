"""Export to PyTorch source code, which does not import PyTorch.

`state_dict_keys` names the weights, and `target` lowers the graph without folding any weight.
`translator` converts each node to a Python statement by the entries of `operator_table`, and
`module_codegen` groups those statements into classes.
"""

from mgekit.dtypes import Array
from mgekit.export.pytorch import module_codegen, operator_table
from mgekit.export.pytorch.float_dtypes import ModuleTranslator
from mgekit.export.pytorch.target import lower_with_weights
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model


def to_source(model: Model, shapes: Shapes | None) -> tuple[str, dict[str, Array]]:
    """Return the source code of a Python module, and the state dict that its `load` reads."""
    graph, weights = lower_with_weights(model, shapes)
    translator = ModuleTranslator(operator_table.OPERATOR_TABLE, weights)
    program = translator.translate_graph(graph, [str(var.name) for var in model.inputs])
    return module_codegen.generate_module(program)
