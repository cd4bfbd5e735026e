"""Writes `.tm` files without MegEngine: unusual ones, very large ones, and older releases'."""

import pickle
import random
import struct

import numpy as np

from mgekit.formats.weights.unpickle import Name, PickleRecord, unpickle

#: A reader needs none of these links, which chain all of a graph's objects together.
_LINKS = ("expr", "users", "_namespace")


def pickle_records(value):
    """Pickle `value`, omitting `_LINKS`. It is the inverse of `unpickle`."""
    parts, memo = [pickle.PROTO + b"\4"], {}

    def write_item(item):
        key = item if isinstance(item, str) else id(item)
        if isinstance(item, str | PickleRecord | Name) and key in memo:
            parts.append(pickle.LONG_BINGET + struct.pack("<I", memo[key]))
        elif isinstance(item, list | tuple):
            is_list = isinstance(item, list)
            write_marked_items(
                pickle.EMPTY_LIST * is_list, item, pickle.APPENDS if is_list else pickle.TUPLE
            )
        elif isinstance(item, Name):
            parts.append(pickle.GLOBAL + f"{item.module}\n{item.name}\n".encode())
            memoize_key(key)
        elif isinstance(item, PickleRecord):
            write_record(item)
        else:
            primitive = bytes(item) if isinstance(item, memoryview) else item
            opcodes = pickle.dumps(primitive, 3)[2:-1]
            parts.append(
                opcodes[:-2] if isinstance(primitive, str | bytes) else opcodes
            )  # drop its BINPUT
            if isinstance(item, str):
                memoize_key(key)

    def write_record(item):
        if item.kind == "dict":
            parts.append(pickle.EMPTY_DICT)
        else:
            write_item(item.maker)
            write_item(item.args)
            parts.append(pickle.REDUCE)
        memoize_key(id(item))
        if item.pairs:
            pairs = (pair for pair in item.pairs if pair[0] not in _LINKS)
            write_marked_items(b"", [x for pair in pairs for x in pair], pickle.SETITEMS)
        if item.state is not None:
            write_item(item.state)
            parts.append(pickle.BUILD)

    def write_marked_items(before, items, after):
        parts.append(before + pickle.MARK)
        for item in items:
            write_item(item)
        parts.append(after)

    def memoize_key(key):
        memo[key] = len(memo)
        parts.append(pickle.MEMOIZE)

    write_item(value)
    return b"".join(parts) + pickle.STOP


def make_dict(**values):
    return PickleRecord(Name("builtins", "dict"), pairs=list(values.items()))


def make_instance(path, /, **state):
    return PickleRecord(Name(*f"megengine.{path}".rsplit(".", 1)), state=make_dict(**state))


def to_records(value):
    """Convert an array or a dtype to records."""
    return unpickle(memoryview(pickle.dumps(value, 4)))


def make_tensor(values):
    array = np.asarray(values, "float32")
    return PickleRecord(
        Name("megengine.tensor", "Parameter"), (to_records(array), to_records(array.dtype), "xpux")
    )


def make_layer(path, /, **state):
    """Return the record of a built-in layer, pickled directly as in release 1.6."""
    return make_instance(path, training=False, **state)


def _is_node(value):
    return isinstance(value, PickleRecord) and value.kind.endswith("Node")


def _build_tree_def(value, leaves):
    """Return the TreeDef of the nested `value`, and append its leaves to `leaves`."""
    if not isinstance(value, tuple | list | dict):
        leaves.append(value)
        return make_instance("traced_module.pytree.LeafDef")
    keys = tuple(sorted(value)) if isinstance(value, dict) else None
    children = [
        _build_tree_def(x, leaves) for x in (value if keys is None else map(value.get, keys))
    ]
    container_type = Name("builtins", type(value).__name__)
    return make_instance(
        "traced_module.pytree.TreeDef", type=container_type, aux_data=keys, children_defs=children
    )


class TraceBuilder:
    """The graph of one module with one float32 input, `x`. `version` None stands for 1.6."""

    def __init__(self, shape, version="1.13.0", **members):
        self.members, self.expressions = members, []
        self.version = {"version": version} if version else {}
        self.dtype, self.shape = to_records(np.dtype("float32")), shape
        self.this, self.x = make_instance("traced_module.node.ModuleNode"), self._create_node()

    def _create_node(self):
        return make_instance(
            "traced_module.node.TensorNode", _name="x", _dtype=self.dtype, _shape=self.shape
        )

    def _add_expression(self, expression_type, inputs, count=1, **fields):
        outputs = [self._create_node() for _ in range(count)]
        path = f"traced_module.expr.{expression_type}"
        self.expressions.append(make_instance(path, inputs=inputs, outputs=outputs, **fields))
        return outputs[0] if count == 1 else outputs

    def _add_call(self, expression_type, args, kwargs, count=1, **fields):
        leaves = []
        tree = _build_tree_def((args, kwargs), leaves)
        constants = [(i, x) for i, x in enumerate(leaves) if not _is_node(x)]
        fields |= {"arg_def": tree, "const_val": constants, **self.version}
        return self._add_expression(
            expression_type, list(filter(_is_node, leaves)), count, **fields
        )

    def get_member(self, name):
        return self._add_expression("GetAttr", [self.this], name=name)

    def call_function(self, path, /, *args, count=1, **kwargs):
        name = path.rsplit(".", 1)
        func = tuple(name) if self.version else Name(*name)
        return self._add_call("CallFunction", args, kwargs, count, func=func)

    def call_method(self, name, /, *args):
        return self._add_call("CallMethod", args, {}, method=name)

    def call_module(self, name, x):
        return self.call_method("__call__", self.get_member(name), x)

    def apply_operator(self, name, /, *inputs, count=1, **settings):
        op_class = Name("megengine.core._imperative_rt.ops", name)
        field, key = ("opdef_state", "opdef_type") if self.version else ("opdef", "type")
        state = make_dict(**settings, **{key: op_class})
        return self._add_expression("Apply", list(inputs), count, **{field: state})

    def get_dim(self, x, axis):
        return self.call_method("__getitem__", self.apply_operator("GetVarShape", x, axis=7), axis)

    def build_module(self, result):
        outputs = []
        tree = _build_tree_def(result, outputs)
        fields = {"_inputs": [self.this, self.x], "_exprs": self.expressions, "_outputs": outputs}
        graph = make_instance("traced_module.traced_module.InternalGraph", **fields)
        maps = {"argdef_graph_map": make_dict(key=graph), "argdef_outdef_map": make_dict(key=tree)}
        return make_instance("traced_module.traced_module.TracedModule", **maps, **self.members)

    def build_file(self, result):
        return pickle_records(self.build_module(result))


def build_chain_file(length):
    """Return a file with a chain of `length` expressions."""
    trace = TraceBuilder((2, 3))
    y = trace.x
    for _ in range(length // 2):
        y = trace.call_function(
            "megengine.functional.elemwise.tanh", trace.call_method("__add__", y, 0.5)
        )
    return trace.build_file(y)


def build_exponential_file(depth):
    """Return a file of `depth` nested modules, each of which calls its submodule twice."""
    module = make_layer("module.activation.ReLU")
    for _ in range(depth):
        trace = TraceBuilder((2,), inner=module)
        module = trace.build_module(trace.call_module("inner", trace.call_module("inner", trace.x)))
    return pickle_records(module)


_EDGE_CASE_VALUES = (
    None, True, 0, 1, -1, 2, 7, 300, 2**31 - 1, 2**70, 0.0, -0.5, 1e30, float("nan"),
    "", "__class__", "forward", "constant", (), (0,), (1, 2, 3), [], ((1, 1),),
)  # fmt: skip


def mutate_records(data, seed):
    """Return a well-formed pickle in which a few values of `data` are replaced."""
    rng, root = random.Random(seed), unpickle(memoryview(data))
    slots, seen, stack = [], set(), [root]  # each slot is a list and an index into it
    while stack:
        item = stack.pop()
        if isinstance(item, PickleRecord) and item not in seen:
            seen.add(item)
            item.pairs = [list(pair) for pair in item.pairs if pair[0] not in _LINKS]
            slots += [(pair, 1) for pair in item.pairs if pair[0] not in ("_id", "_device")]
            stack += [item.state, *(x for _, x in item.pairs)]
        elif isinstance(item, list):
            item[:] = [list(x) if isinstance(x, tuple) else x for x in item]
            slots += [(item, i) for i in range(len(item))]
            stack += item
    for container, index in rng.sample(slots, rng.choice([1, 2, 4, 8])):
        same_type_values = [a[i] for a, i in slots if type(a[i]) is type(container[index])]
        container[index] = rng.choice(
            rng.choice([same_type_values, same_type_values, _EDGE_CASE_VALUES])
        )
    try:
        return pickle_records(root)
    except RecursionError:  # the mutation made a list contain itself
        return data
