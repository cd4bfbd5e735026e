"""The device and the memory format that each variable reports. Neither affects its evaluation.

A leaf can have both, and a Copy operator a device. Every other variable inherits those of its
operands. They are looked up on demand, so a program that uses only the defaults pays nothing.
"""

import weakref
from collections.abc import Sequence

from mgekit import ops
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import sort_topologically
from mgekit.graph.tensor import Tensor as Stored
from mgekit.megengine.device import Device, as_device
from mgekit.megengine.lazy.eager import LEAF_TYPES

_device_by_value: weakref.WeakKeyDictionary[Stored, Device] = weakref.WeakKeyDictionary()
_nhwc_values: weakref.WeakSet[Stored] = weakref.WeakSet()
_has_copies = False


def find_devices(variables: Sequence[Var]) -> list[Device | None]:
    """Return the device of each variable, or None for one that follows the default device."""
    if not (_has_copies or _device_by_value):
        return [None] * len(variables)
    devices: dict[Operator, Device | None] = {}
    for op in sort_topologically(variables):
        if op.config.devices:
            devices[op] = as_device(op.config.devices[0])
        elif op.type in LEAF_TYPES:
            devices[op] = _device_by_value.get(op.tensors[0])
        else:
            devices[op] = next(filter(None, (devices[x.owner] for x in op.inputs)), None)
    return [devices[var.owner] for var in variables]


def set_leaf_device(leaf: Var, device: Device) -> None:
    """Set the device of `leaf`, whose value no tensor on another device may share."""
    if str(device) != str(as_device(None)):
        _device_by_value[leaf.owner.tensors[0]] = device


def copy_to_device(var: Var, device: Device) -> Var:
    """Return `var` if it is on `device`, or else a copy that is."""
    global _has_copies
    if str(find_devices([var])[0] or as_device(None)) == str(device):
        return var
    _has_copies = True
    return ops.copy(var, str(device))


def find_nhwc_vars(variables: Sequence[Var]) -> set[Var]:
    """Return the NHWC variables among `variables` and upstream of them.

    As in MegEngine, a transposition, padding or a change of the rank ends that format.
    """
    matches: set[Var] = set()
    for op in sort_topologically(variables) if _nhwc_values else ():
        if op.type in LEAF_TYPES and op.tensors[0] in _nhwc_values:
            matches.add(op.output)
        elif op.type not in ("Dimshuffle", "Padding"):
            ranks = {x.ndim for x in op.inputs if x in matches}
            matches.update(y for y in op.outputs if len(y.shape or ()) in ranks)
    return matches


def set_leaf_format(var: Var, format: str) -> None:
    """Set the format that the consumers of `var` inherit, if it is a leaf."""
    if var.owner.type in LEAF_TYPES:
        (_nhwc_values.add if format == "nhwc" else _nhwc_values.discard)(var.owner.tensors[0])


def transfer_to_leaves(variables: Sequence[Var], leaves: Sequence[Var]) -> None:
    """Give each leaf the device and the format of the variable that it replaces."""
    nhwc_vars = find_nhwc_vars(variables)
    for var, leaf, device in zip(variables, leaves, find_devices(variables)):
        if device is not None:
            set_leaf_device(leaf, device)
        if var in nhwc_vars:
            set_leaf_format(leaf, "nhwc")
