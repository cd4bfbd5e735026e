"""Operators that have no builder, or that only occur beside others."""

import numpy as np

from harness import case
from mgekit import Operator, ops, params
from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import apply
from mgekit.graph.tensor import Tensor

REMOVED = "MegEngine no longer has this operator"


def add_holder_case(type, count):
    def build_case(t):
        shape = t.shape()
        tensors = tuple(Tensor(FLOAT32, shape, t.array(shape)) for _ in range(count))
        x = t.input(shape)
        return [x * weight for weight in Operator(type, data=tensors).outputs]

    case(type)(build_case)


add_holder_case("VolatileSharedDeviceTensor", 1)
add_holder_case("SharedDeviceTensorWithFormat", 1)
add_holder_case("MultipleDeviceTensorHolder", 3)
add_holder_case("MultipleDeviceTensorWithFormatHolder", 2)


@case(not_refereed="these operators cannot be serialized")
def build_hints_case(t):
    x = ops.require_input_dynamic_storage(t.input((2, 3)) * 2)
    return ops.set_grad(ops.shape_hint(x, (2, 3)), None) + 1


@case()
def build_conditional_execution_case(t):
    x, key = t.input(t.shape()), t.input((1,), "int32", 0, 3)
    keys = [ops.constant(1), ops.constant(2), key]
    one, two, other = Operator("CondExecPred", keys, [params.CondExecPred("CASE_FALLBACK")]).outputs
    either = apply("CondExecPredLogical", [one, two], params.CondExecPredLogical("OR"))
    taken, left = (apply("CondExecMark", [x, p], params.CondExecMark()) for p in (either, other))
    return apply("CondExecMerge", [ops.exp(taken), -left], params.CondExecMerge(1, "EXACT_ONE"))


@case()
def build_dropout_backward_case(t):
    x = t.input(t.shape())
    y, mask = Operator("Dropout", [x], [params.Dropout(0.25)]).outputs
    return apply("DropoutBackward", [x, mask], params.Dropout(0.25)) - y + x


@case(gradient=True)
def build_shuffle_backward_case(t):
    dy = t.input(t.shape(2))
    order = t.feed(t.rng.permutation(dy.shape[0]).astype("int32"))
    return apply("ShuffleRNGBackward", [dy, order, dy], params.ShuffleRNG())


@case(not_refereed=REMOVED)
def build_check_has_inf_case(t):
    x = t.array((5,))
    x[t.int(0, 4)] = t.choice(0, np.inf, -np.inf)
    return apply("CheckHasInf", [t.feed(x)], params.Empty())


@case(not_refereed=REMOVED)
def build_param_pack_concat_case(t):
    table = ops.constant([0, 0, 0, 1, 1, 0, 1, -1, 0, 1])
    return apply("ParamPackConcat", [t.input((2,)), t.input((2,)), table], params.Empty())
