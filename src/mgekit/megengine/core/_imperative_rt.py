"""The names of MegEngine's native extension that scripts import."""
# ruff: noqa: F401

from dataclasses import dataclass
from typing import Any
from weakref import ref as TensorWeakRef

from mgekit.errors import RunError as AsyncError
from mgekit.megengine.config import config_async_level, full_sync, get_option, set_option, sync
from mgekit.megengine.core.ops.builtin import OpDef, apply
from mgekit.megengine.core.tensor.callback_nodes import TensorAttr
from mgekit.megengine.core.tensor.graph_files import SerializationMetadata
from mgekit.megengine.core.tensor.graph_nodes import Graph as ComputingGraph
from mgekit.megengine.core.tensor.graph_nodes import OpNode as OperatorNode
from mgekit.megengine.core.tensor.graph_nodes import VarNode
from mgekit.megengine.device import CompNode, DeviceType
from mgekit.megengine.functional.complex_numbers import complex as create_complex
from mgekit.megengine.logger import Logger
from mgekit.megengine.random import seed as set_global_rng_seed
from mgekit.megengine.tensor import Tensor
from mgekit.megengine.utils.naming import AutoNaming


@dataclass
class OperatorNodeConfig:
    name: str = ""
    dtype: Any = None
    comp_node_arr: Any = ()

    @property
    def comp_node(self) -> CompNode:
        if len(self.comp_node_arr) != 1:
            raise ValueError(f"comp_node_arr must have one device, got {self.comp_node_arr}")
        return CompNode(self.comp_node_arr[0])


push_scope = AutoNaming.push_scope


def pop_scope(name: str) -> None:
    if not f".{AutoNaming.get_scope()}".endswith(f".{name}"):
        raise RuntimeError(f"name must end the scope {AutoNaming.get_scope()!r}, got {name!r}")
    AutoNaming.pop_scope()
