"""The CondExec operators. Only MegEngine's C++ API builds them, so mgekit has no builders."""

import numpy as np
import onnx
import pytest

import megengine_reference
import mgekit
from harness import run, select_used_feeds
from loops import BACKENDS, create_scalar_input, to_lists
from mgekit import Operator, ops, params


def build_predicates(value, keys, mode="CASE"):
    inputs = [*(ops.constant(key, value.dtype) for key in keys), value]
    return Operator("CondExecPred", inputs, [params.CondExecPred(mode)]).outputs


def combine_predicates(mode, *inputs):
    return Operator("CondExecPredLogical", inputs, [params.CondExecPredLogical(mode)]).output


def mark_conditional(x, predicate):
    return Operator("CondExecMark", [x, predicate], [params.CondExecMark()]).output


def merge_branches(values, mode="EXACT_ONE", extra=()):
    return Operator("CondExecMerge", [*values, *extra], [params.CondExecMerge(1, mode)]).output


def make_switch_builder(mode, merging="EXACT_ONE", dtype="float32"):
    def build_graph(x, k):
        cases = build_predicates(k.astype(dtype), [1, 2, 4], mode)
        values = [mark_conditional(x, case) * (10**i) for i, case in enumerate(cases)]
        return merge_branches(values, merging, [ops.shape_of(x)] if merging == "SUM" else [])

    return build_graph


def make_logical_builder(mode):
    def build_graph(x, k):
        low, high = (
            build_predicates(k, [2], "PIECEWISE")[1],
            build_predicates(k, [4], "PIECEWISE")[0],
        )
        return merge_branches(
            [mark_conditional(x, combine_predicates(mode, low, high))], "SUM", [ops.shape_of(x)]
        )

    return build_graph


def build_nested_branches(x, k):
    low, high = build_predicates(k, [2], "PIECEWISE")
    inside = mark_conditional(x, high) + 1
    hit, miss = build_predicates(mark_conditional(k, high), [4], "CASE_FALLBACK")
    return merge_branches(
        [
            -mark_conditional(x, low),
            merge_branches(
                [mark_conditional(inside, hit) * 10, mark_conditional(inside, miss) * 100]
            )
            + inside,
        ]
    )


def build_conditional_sum(x, k):
    first, second, other = build_predicates(k, [1, 2], "CASE_FALLBACK")
    values = [mark_conditional(x, first) * 10, mark_conditional(x, second) * 100]
    partial = merge_branches(values, "SUM_COND_OUT", [combine_predicates("OR", first, second)])
    return merge_branches([partial + 1, -mark_conditional(x, other)], "EXACT_ONE_SAME_SHAPE")


KEYS = [0, 1, 1.99995, 3, 4, 5]
#: For each graph, its result for x = 1 at each of KEYS.
GRAPHS = {
    "case": (make_switch_builder("CASE", "SUM"), [0, 1, 10, 0, 100, 0]),
    "integers": (make_switch_builder("CASE", "SUM", "int32"), [0, 1, 1, 0, 100, 0]),
    "fallback": (make_switch_builder("CASE_FALLBACK"), [1000, 1, 10, 1000, 100, 1000]),
    "piecewise": (make_switch_builder("PIECEWISE"), [1, 10, 100, 100, 1000, 1000]),
    "and": (make_logical_builder("AND"), [0, 0, 1, 1, 0, 0]),
    "nand": (make_logical_builder("NAND"), [1, 1, 0, 0, 1, 1]),
    "or": (make_logical_builder("OR"), [1] * 6),
    "nor": (make_logical_builder("NOR"), [0] * 6),
    "xor": (make_logical_builder("XOR"), [1, 1, 0, 0, 1, 1]),
    "xnor": (make_logical_builder("XNOR"), [0, 0, 1, 1, 0, 0]),
    "nested": (build_nested_branches, [-1, -1, 202, 202, 22, 202]),
    "conditional sum": (build_conditional_sum, [-1, 11, 101, -1, -1, -1]),
}


def build_model(name):
    return mgekit.Model(GRAPHS[name][0](ops.input("x", "float32", (2,)), create_scalar_input("k")))


def create_feeds(key):
    return {"x": np.ones(2, "float32"), "k": np.float32([key])}


@pytest.mark.parametrize("name", GRAPHS)
def test_conditional_graph_computes_expected_values(name):
    model = build_model(name)
    for backend in BACKENDS:
        session = mgekit.Session(model, backend=backend, threads=1)
        results = [session.run(select_used_feeds(model, create_feeds(key)))[0] for key in KEYS]
        assert to_lists(results) == [[value] * 2 for value in GRAPHS[name][1]]
        assert not session.fallbacks
    proto = mgekit.to_onnx(model, shapes={"x": ["N"]})
    onnx.checker.check_model(proto, full_check=True)
    assert "If" in {node.op_type for node in proto.graph.node}


@pytest.mark.megengine
def test_conditional_graphs_match_megengine():
    x, keys = (
        ops.input("x", "float32", (2,)),
        [create_scalar_input(f"k{i}") for i in range(len(KEYS))],
    )
    feeds = {"x": np.ones(2, "float32")} | {k.name: np.float32([v]) for k, v in zip(keys, KEYS)}
    jobs = [
        (mgekit.Model([build_graph(x, k) for k in keys]), feeds)
        for build_graph, _ in GRAPHS.values()
    ]
    for results, (_, values) in zip(megengine_reference.run_in_megengine(jobs), GRAPHS.values()):
        assert not isinstance(results, str), results
        assert to_lists(results) == [[value] * 2 for value in values]


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_active_branch_runs(backend):
    x, k, seen = ops.input("x", "float32", (2,)), create_scalar_input("k", "int32"), []
    valid, beyond = build_predicates(k, [2], "PIECEWISE")
    y = merge_branches(
        [
            mark_conditional(x, valid)[k],
            ops.callback_injector(seen.append, mark_conditional(x, beyond)),
        ]
    )
    session = mgekit.Session(mgekit.Model(y), backend=backend)
    assert to_lists(session.run({"x": [5.0, 6], "k": [1]})) == [[6]]
    assert not seen
    assert to_lists(session.run({"x": [5.0, 6], "k": [9]})) == to_lists(seen) == [[5, 6]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_inactive_output_raises(backend):
    x, k = create_scalar_input("x"), create_scalar_input("k")
    for keys in ([1, 2], [0, 0], [1]):
        y = merge_branches(
            [mark_conditional(x, predicate) for predicate in build_predicates(k, keys)]
        )
        with pytest.raises(mgekit.RunError, match="exactly one"):
            run([y], {"x": [1.0], "k": [0.0]}, backend)
    y = mark_conditional(x, build_predicates(k, [1])[0]) * 2
    assert to_lists(run([y], {"x": [1.0], "k": [1.0]}, backend)) == [[2]]
    with pytest.raises(mgekit.RunError, match="not active"):
        run([y], {"x": [1.0], "k": [0.0]}, backend)


def test_invalid_conditional_graphs_are_rejected():
    x = create_scalar_input("x")
    first, second = build_predicates(create_scalar_input("k"), [1, 2])
    with pytest.raises(mgekit.GraphError, match="two branches"):
        mgekit.Session(mgekit.Model(mark_conditional(x, first) + mark_conditional(x, second)))
    with pytest.raises(mgekit.GraphError, match="under one predicate"):
        mgekit.Session(mgekit.Model(merge_branches([mark_conditional(x, first), x])))
    with pytest.raises(mgekit.GraphError, match="producer of the predicate must be"):
        mark_conditional(x, ops.constant(1))
