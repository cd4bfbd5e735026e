"""Graphs that exercise the edge cases of serialization."""

from dataclasses import replace

import numpy as np

from harness import CaseContext
from mgekit import Model, Operator, ops, params
from mgekit.dtypes import DType
from mgekit.formats.mge.wire import schema
from mgekit.graph.model import Metadata
from mgekit.graph.nodes import Config, apply
from mgekit.graph.tensor import Tensor, TensorFormat
from mgekit.operators.core.tensors import WEIGHT_TYPES

NAMES = (None, None, "a", "b", "var3", "output1", "层.权重:0", "x y\n\0", "long" * 40)
REAL = ["perceptron_keep_everything.v2", "folded_constants_hwcd4.v1", "user_info_dict.v1"]


def draw_tensor(t, type_name, name):
    is_quantized, is_asymmetric = type_name.startswith("Q"), type_name.endswith("Asymm")
    dtype = DType(type_name, t.rng.random() if is_quantized else None, t.int(0, 15) * is_asymmetric)
    shape = t.shape(t.int(1, 7), high=3)
    array = (
        t.array(shape) * np.complex64(1 + 2j) if type_name == "Complex64" else t.array(shape, dtype)
    )
    return Tensor(dtype, shape, array | 1 if type_name.startswith("IntB") else array, name)


def build_random_model(seed):
    t = CaseContext(np.random.default_rng(seed))

    def draw_config():
        devices = t.choice((), ("xpux:0",))
        return Config(t.choice(*NAMES), None, t.choice(0, t.int(-9, 9)), devices)

    def draw_weights():
        type = t.choice(*WEIGHT_TYPES)
        count = t.int(1, 3) if type.startswith("Multiple") else 1
        is_named = type not in ("ImmutableTensor", "SharedDeviceTensorWithFormat")
        names = [t.choice(*NAMES) if is_named else None for _ in range(count)]
        tensors = [draw_tensor(t, t.choice(*schema.DTYPE_CODES), name) for name in names]
        if "Format" in type:
            formats = TensorFormat(), TensorFormat("image2d", 2), TensorFormat("lowbits", 0, 4, 8)
            tensors = [replace(tensor, format=t.choice(*formats)) for tensor in tensors]
        names = [name or t.choice(*NAMES) for name in names]
        config_without_devices = replace(draw_config(), devices=())
        return Operator(
            type, data=tuple(tensors), config=config_without_devices, names=names
        ).outputs

    floats = [
        ops.input(f"in:{i}", "float32", (2, 4), t.choice(None, np.ones((2, 4)))) for i in "ab"
    ]
    others = []
    for _ in range(t.int(0, 12)):
        x, y = t.choice(*floats), t.choice(*floats)
        op = t.choice(x + y, x * t.rng.random(), ops.tanh(x), ops.concat(ops.split(x, 2))).owner
        floats += op.copy(config=draw_config(), names=[t.choice(*NAMES)]).outputs
        others += [*draw_weights(), x.astype("int16")]
    outputs = [t.choice(*floats, *others) for _ in range(t.int(1, 8))]
    user_info = t.choice(None, b"", t.rng.bytes(9))
    metadata = t.choice(None, Metadata(t.bool(), t.bool(), user_info, t.int(0, 2**40)))
    return Model(outputs, names=[t.choice(var.name, *NAMES) for var in outputs], metadata=metadata)


def build_edge_case_model():
    """A graph that MegEngine's loader rejects or misnames unless `save` rewrites it."""
    x = ops.input("x", "float32", (2, 3))
    weight = ops.constant(np.ones((2, 3), "float32"))
    same = [
        apply("TypeCvt", [x], x.dtype),
        apply("Concat", [x], params.Axis()),
        apply("PowC", [x], params.PowC(1)),
        apply("Reshape", [x, ops.shape_of(x)], params.OptionalAxisV1()),
        apply("Broadcast", [x + 1, ops.shape_of(1 + x)]),
        apply("Broadcast", [x, ops.shape_of(ops.zeros_like(x))]),
        apply("Reshape", [-weight, ops.constant([2, 3])], params.OptionalAxisV1()),
    ]
    same += [ops.set_grad(x, None), apply("Sleep", [x], params.MGBSleep(seconds=0))]
    same += [apply("Identity", [apply("Identity", [-x])]) for _ in range(2)]
    y = x * 2
    outputs = {f"same{i}": var for i, var in enumerate(same)}
    outputs |= {"ones": apply("PowC", [x], params.PowC(0)), "a": y, "b": y, "c": y, "twin": x * 2}
    outputs["grown"] = ops.concat([x, ops.constant(np.zeros((0, 3), "float32"))])
    outputs["empty"] = outputs["empty too"] = ops.constant(np.zeros((2, 0), "int32"))
    return Model(outputs), {"x": np.arange(6, dtype="float32").reshape(2, 3)}
