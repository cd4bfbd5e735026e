import io

import numpy as np
import pytest

import mgekit
from mgekit import ops
from mgekit.graph.inference_cache import InferenceCache
from mgekit.graph.nodes import record_value_reads
from mgekit.graph.shapes import Symbol


def add_entry(cache, inputs, *, outputs=(), read_inputs=(), key="key"):
    cache.add_entry(key, inputs, "entry", outputs=outputs, read_inputs=read_inputs)


def test_entry_depends_on_key_dtype_and_shape():
    cache = InferenceCache()
    add_entry(cache, [ops.input("x", "float32", (2,))])
    assert cache.get_entry("key", [ops.input("y", "float32", (2,))]) == "entry"
    assert cache.get_entry("other", [ops.input("y", "float32", (2,))]) is None
    assert cache.get_entry("key", [ops.input("y", "int32", (2,))]) is None
    assert cache.get_entry("key", [ops.input("y", "float32", (3,))]) is None


def test_entry_depends_only_on_small_values():
    cache, weight, shape = InferenceCache(), ops.constant(np.ones(100)), ops.constant([2, 1])
    add_entry(cache, [weight, shape])
    assert cache.get_entry("key", [ops.constant(np.zeros(100)), ops.constant([2, 1])]) == "entry"
    assert cache.get_entry("key", [weight, ops.constant([1, 2])]) is None


def test_entry_that_read_a_large_value_is_not_cached():
    cache, weight = InferenceCache(), ops.constant(np.ones(100))
    with record_value_reads() as read_inputs:
        assert weight.value.size == 100
    add_entry(cache, [weight], read_inputs=read_inputs)
    assert cache.get_entry("key", [weight]) is None


@pytest.mark.parametrize("size", [2, 1000])
def test_forwarded_value_is_not_shared(size):
    cache, weight = InferenceCache(), ops.constant(np.ones(size))
    add_entry(cache, [weight], outputs=[weight])
    assert cache.get_entry("key", [ops.constant(np.zeros(size))]) is None


def test_symbolic_output_is_not_cached():
    cache, x = InferenceCache(), ops.input("x", "float32", (2,))
    add_entry(cache, [x], outputs=[ops.input("y", "float32", (Symbol(),))])
    assert cache.get_entry("key", [x]) is None


def test_full_cache_is_cleared():
    cache = InferenceCache(capacity=2)
    for key in "abc":
        add_entry(cache, [], key=key)
    assert [cache.get_entry(key, []) for key in "abc"] == [None, None, "entry"]


def test_loader_distinguishes_params_by_sign_of_zero():
    x, file = ops.input("x", "float32", (2,)), io.BytesIO()
    outputs = [
        mgekit.Operator("CheckNonFinite", [x], [mgekit.params.CheckNonFinite(scale)]).output
        for scale in (0.0, -0.0)
    ]
    mgekit.save(mgekit.Model(outputs), file)
    params = [var.owner.param for var in mgekit.load(file.getvalue()).outputs]
    assert [np.signbit(param.scale) for param in params] == [False, True]


def save_and_load(*outputs):
    mgekit.save(mgekit.Model(outputs), file := io.BytesIO())
    return mgekit.load(file.getvalue()).outputs


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
def test_loader_folds_each_constant_separately(dtype):
    constants = [ops.constant(np.array([value, 7], dtype)) for value in (1, 2, 1)]
    outputs = save_and_load(*(x + x for x in constants))
    assert [var.value.tolist() for var in outputs] == [[2, 14], [4, 14], [2, 14]]


def test_loader_propagates_the_symbols_of_a_shape_input():
    x = ops.input("x", "float32", (6,))
    unused_shape, shape = (ops.input(name, "int32", (2,)) for name in "ab")
    _, y, row_count = save_and_load(unused_shape[0], x.reshape(shape), shape[0])
    assert row_count.get_elements()[0] is y.dims[0]
