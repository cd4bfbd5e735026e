"""Pass-through operators and loops. MegEngine cannot load a Loop; test_loop_files.py unrolls it."""

import mgekit
from harness import case
from mgekit import ops

NO_LOOP = "MegEngine cannot load a Loop"
PASS_THROUGH_BUILDERS = {
    "identity": lambda x: ops.identity(ops.identity(x)),
    "copy": ops.copy,
    "mark_dynamic_var": ops.mark_dynamic_var,
    "mark_no_broadcast_elemwise": ops.mark_no_broadcast_elemwise,
    "sleep": lambda x: ops.sleep(x, 1e-4, host=True),
    "virtual_dep": lambda x: ops.virtual_dep(x, [x + 1, ops.sum(x)]),
}

for name, forward in PASS_THROUGH_BUILDERS.items():
    case(name, gradient=True)(lambda t, forward=forward: forward(t.input(t.shape()) * 2) + 1)


@case()
def build_persistent_output_storage_case(t):
    # MegEngine's Python runner uses dynamic storage for its inputs, which this operator rejects.
    w = ops.parameter(t.array((3,)), "w")
    return ops.persistent_output_storage(w * 2, t.choice(-1, 3)) + t.input((3,))


@case()
def build_assert_equal_case(t):
    x = t.input(t.shape(), t.choice("float32", "float16", "int32", "uint8"))
    if t.bool():
        return ops.assert_equal(x, x + 1, 0.5, error=t.input((1,), low=0, high=0.5))
    return ops.assert_equal(x, x * 1.00001 if x.dtype == "float32" else ops.identity(x))


@case()
def build_add_update_of_a_result_case(t):
    shape, dtype = t.shape(), t.choice("float32", "float16", "int32", "int16")
    delta = t.input(t.choice(shape, shape[-1:], (1,)), dtype)
    coefficients = t.choice((1, 1, 0), (0, 1, 0), (2, -3, 4))
    return ops.add_update(t.input(shape, dtype) + 1, delta, *coefficients)


@case(gradient=True)
def build_virtual_grad_case(t):
    x, w = t.input((3, 4)), t.input((4, 2))
    y = ops.tanh(x @ w)
    return [ops.virtual_grad(y, x), ops.virtual_grad(y * y, w), ops.virtual_grad(x * 2, w)]


@case(gradient=True, not_refereed=NO_LOOP)
def build_loop_over_a_sequence_case(t):
    batch, width = t.int(1, 3), t.int(1, 3)
    xs, start = t.input((t.int(1, 4), batch, width)), t.input((batch, width))
    w = t.input((width, width), low=-1, high=1)

    def build_body(loop):
        h = loop.add_input(start, has_assign=True)
        new = ops.tanh(loop.add_input(xs)[loop.counter] + h @ w)
        loop.assign(h, new)
        for value, mode in [(new, "all"), (h, "last"), (new, "last"), (h * new, "sum")]:
            loop.add_output(value, mode)
        loop.set_condition(loop.counter < ops.shape_of(xs, 0) - 1)

    return ops.loop(build_body)


@case(gradient=True, not_refereed=NO_LOOP)
def build_nested_loops_case(t):
    shape = t.shape(2, high=3)
    x, y, times = t.input(shape), t.input(shape), t.int(0, 2)

    def build_outer_body(loop):
        a, b = loop.add_input(x, has_assign=True), loop.add_input(y, has_assign=True)

        def build_inner_body(nested):
            c = nested.add_input(a, has_assign=True)
            nested.assign(c, ops.sin(c * b + x))
            nested.add_output(c * b, "sum")
            nested.set_condition(nested.counter < loop.counter)

        loop.assign(a, b)
        loop.assign(b, ops.tanh(ops.loop(build_inner_body)[0]))
        loop.add_output(a + b, t.choice("last", "all", "sum"))
        loop.set_condition(loop.counter < times)

    return ops.loop(build_outer_body)


@case(gradient=True, not_refereed=NO_LOOP)
def build_loop_whose_sizes_depend_on_data_case(t):
    x, count = t.input((5,)), t.input((1,), "int32", 0, 4)

    def build_body(loop):
        left = loop.add_input(count, has_assign=True)
        loop.assign(left, left - 1)
        prefix = x[: loop.counter + 1]
        loop.add_output(prefix * prefix, "last")
        loop.add_output(ops.sum(prefix), "all")
        loop.add_output(x[: count + 1] * loop.counter, "sum")
        loop.set_condition(left)

    return ops.loop(build_body)


@case(gradient=True, not_refereed=NO_LOOP, tolerance=1e-3)
def build_gradient_of_a_loop_case(t):
    x = t.input(t.shape(2, high=3), low=-1, high=1)
    times = t.int(0, 2)

    def build_body(loop):
        a = loop.add_input(x, has_assign=True)
        loop.assign(a, ops.sin(a * x))
        loop.add_output(a * a, t.choice("last", "all", "sum"))
        loop.set_condition(loop.counter <= times)

    return mgekit.grad(ops.loop(build_body)[0], [x])


@case(not_refereed=NO_LOOP)
def build_loop_of_other_dtypes_case(t):
    x = t.input(t.shape(), t.choice("float16", "int8", "uint8", "int16", "int32"), 0, 100)

    def build_body(loop):
        a, flag = loop.add_input(x, has_assign=True), loop.add_input(x > 50, has_assign=True)
        loop.assign(a, a + 3)
        loop.assign(flag, ~flag)
        for value, mode in [(a, "sum"), (a, "all"), (flag, "last"), (flag, "all")]:
            loop.add_output(value, mode)
        loop.set_condition(2.5e-5 - loop.counter * 1e-5)

    return ops.loop(build_body)
