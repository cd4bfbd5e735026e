"""Compilation of a chain of small blocks, through its first output."""

import numpy as np

import mgekit
from benchmarks.workers.runtimes import open_onnxruntime
from mgekit import ops

RNG = np.random.default_rng(0)


def generate_weights(*shape):
    return RNG.standard_normal(shape, "float32") / 10


def build_residual_block(y):
    convolution = ops.conv2d(y, generate_weights(8, 8, 3, 3), padding=1)
    return ops.relu(convolution * generate_weights(8, 1, 1) + y)


def build_attention_block(y):
    rows = y.reshape(ops.shape_of(y, 0), 8, 16)
    rows = ops.linear(rows, generate_weights(16, 16), generate_weights(16))
    return (ops.softmax(rows @ rows.transpose(0, 2, 1)) @ rows).reshape(ops.shape_of(y))


BLOCK_BUILDERS = {
    "elementwise": lambda y: ops.sigmoid(ops.tanh(y * 1.5 + 0.5) - y),
    "residual": build_residual_block,
    "attention": build_attention_block,
    "callbacks": lambda y: ops.callback_injector(lambda array: None, ops.tanh(y)),
}


def prepare_compilation(runtime, block, block_count):
    if block_count > 1:
        prepare_compilation(runtime, block, 1)()  # excludes the imports from the time
    x = generate_weights(1, 8, 4, 4)
    y = ops.input("x", "float32", x.shape)
    for _ in range(block_count):
        y = BLOCK_BUILDERS[block](y)
    model = mgekit.Model([y])
    if runtime == "mgekit":
        return lambda: mgekit.Session(model, threads=1)(x)
    content = mgekit.to_onnx(model).SerializeToString()
    return lambda: open_onnxruntime(content, 1)(x)
