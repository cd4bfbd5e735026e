"""Small graphs that the tests of control flow share."""

import mgekit
from mgekit import ops

BACKENDS = ["numpy", "onnxruntime"]
#: The outputs for x = 2: the last value, all values, their sum, and the last next value.
DOUBLING_OUTPUTS = [[8], [[2], [4], [8]], [14], [16]]


def create_scalar_input(name, dtype="float32"):
    return ops.input(name, dtype, (1,))


def to_lists(arrays):
    return [array.tolist() for array in arrays]


def build_doubling_loop(x, is_data_dependent=False):
    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        next_value = a * loop.add_input(x)
        loop.assign(a, next_value)
        for value, mode in [(a, "last"), (a, "all"), (a, "sum"), (next_value, "last")]:
            loop.add_output(value, mode)
        loop.set_condition(a < 5 if is_data_dependent else loop.counter < 2)

    return ops.loop(build_body)


def assert_doubles(model, backend):
    gradients = [mgekit.grad(y, model.inputs)[0] for y in model.outputs]
    session = mgekit.Session(mgekit.Model([*model.outputs, *gradients]), backend=backend, threads=1)
    assert to_lists(session.run({"x": [2.0]})) == [*DOUBLING_OUTPUTS, [12], [17], [17], [32]]
    assert not session.fallbacks
