"""ONNX's own node tests, run against the importer.

    python tests/support/onnx_nodes.py [--only REGEX] [--backend NAME] [--megengine]
        [--docs check|write]

It fails if a test has a wrong output or an unexpected exception, or if fewer than 90% pass.
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import numpy_helper

import megengine_reference
import mgekit
from harness import has_loop
from mgekit.frontends.onnx import import_onnx
from mgekit.frontends.onnx.converter_registry import CONVERTERS
from mgekit.frontends.onnx.graph_importer import is_supported
from mgekit.verification.tolerances import infer_precisions

DOCS = Path(__file__).parents[2] / "docs" / "reference" / "onnx-operators.md"
DTYPES = {T.FLOAT, T.FLOAT16, T.BFLOAT16, T.DOUBLE, T.BOOL, T.INT8, T.INT16, T.INT32, T.INT64}
DTYPES |= {T.UINT8, T.UINT16, T.UINT32, T.UINT64}


@dataclass
class NodeTestResult:
    case: object
    status: str  # "passed", "refused", "wrong", or "random" if it expects one generator's values
    reason: str = ""
    bound: bool = False
    recomputed: bool = False
    #: The model, its inputs and the expected outputs, to run in MegEngine.
    megengine_runs: list = field(default_factory=list)


def collect_node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def is_eligible(case):
    graph = case.model.graph
    return all(node.domain in ("", "ai.onnx") for node in graph.node) and all(
        info.type.tensor_type.elem_type in DTYPES for info in [*graph.input, *graph.output]
    )


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, T) else np.asarray(value)


def bind_short_inputs(proto, feeds):
    """Return the model with its short inputs after the first (axes, pads) as initializers."""
    bound = onnx.ModelProto.FromString(proto.SerializeToString())
    for name, value in list(feeds.items())[1:]:
        if value.ndim <= 1 and value.size <= 16:
            bound.graph.initializer.append(numpy_helper.from_array(value, name))
    return bound


def narrow_inputs(model, feeds):
    """Cast the inputs to the model's dtypes. Session rejects an integer that does not fit."""
    return {
        var.name: np.atleast_1d(
            feeds[var.name].astype(np.int64 if var.dtype == "int32" else var.dtype.storage)
        )
        for var in model.inputs
    }


def has_int32_overflow(feeds):
    integers = (x for x in feeds.values() if x.dtype == np.int64)
    return any((x != x.astype(np.int32)).any() for x in integers)


def find_mismatch(case, results, expected):
    for i, (actual, reference) in enumerate(zip(results, expected, strict=True)):
        reference = np.atleast_1d(reference)
        narrow = {"float64": "float32"}.get(reference.dtype.name, reference.dtype.name)
        narrow = "int32" if narrow in ("int64", "uint32", "uint64") else narrow
        if actual.shape != reference.shape or actual.dtype.name != narrow:
            return (
                f"output {i}: expected {reference.dtype}{reference.shape}, "
                f"got {actual.dtype}{actual.shape}"
            )
        # As in ONNX's own runner, bfloat16 may be off by two units in the last place.
        rtol = max(case.rtol, 2**-6) if narrow == "bfloat16" else case.rtol
        tolerances = (rtol, case.atol) if "float" in narrow else (0, 0)
        actual, reference = actual.astype(np.float64), reference.astype(np.float64)
        close = np.isclose(actual, reference, *tolerances, equal_nan=True)
        if not close.all():
            return f"output {i}: expected {reference[~close][:3]}, got {actual[~close][:3]}"
    return None


def recompute_in_float64(case, feeds):
    """Recompute the expected outputs in float64, for a test whose own have rounding errors."""
    from onnx.reference import ReferenceEvaluator

    if any(info.type.tensor_type.elem_type != T.FLOAT for info in case.model.graph.output):
        return None
    wide = {name: x.astype(np.float64) if x.dtype == "float32" else x for name, x in feeds.items()}
    return [y.astype(np.float32) for y in ReferenceEvaluator(case.model).run(None, wide)]


def run_node_test(case, backend):
    outcome = NodeTestResult(case, "passed")
    for inputs, outputs in case.data_sets:
        feeds = {info.name: to_array(x) for info, x in zip(case.model.graph.input, inputs)}
        expected = [to_array(y) for y in outputs]
        try:
            try:
                imported = import_onnx(case.model)
            except mgekit.UnsupportedError:
                imported, outcome.bound = import_onnx(bind_short_inputs(case.model, feeds)), True
        except mgekit.UnsupportedError as error:
            return NodeTestResult(case, "refused", str(error))
        except Exception as error:
            return NodeTestResult(case, "wrong", repr(error))
        model, model_feeds = imported.model, narrow_inputs(imported.model, feeds)
        if any(x.is_random for x in infer_precisions(model.operators).values()):
            return NodeTestResult(case, "random")
        try:
            results = mgekit.Session(model, backend=backend).run(model_feeds)
            reason = find_mismatch(case, results, expected)
            exact = reason and recompute_in_float64(case, feeds)
            if exact and not find_mismatch(case, results, exact):
                reason, expected, outcome.recomputed = None, exact, True
        except Exception as error:
            if isinstance(error, mgekit.InputError) and has_int32_overflow(model_feeds):
                return NodeTestResult(case, "refused", str(error))
            reason = repr(error)
        if reason:
            return NodeTestResult(case, "wrong", reason)
        if not has_loop(model):
            outcome.megengine_runs.append((model, model_feeds, expected))
    return outcome


def run_in_megengine(outcomes):
    """Map each test to its failure in MegEngine, or None. MegEngine has no bfloat16 arrays."""
    rows = [
        (
            outcome.case,
            model,
            {v.name: feeds[v.name].astype(v.dtype) for v in model.inputs},
            reference,
        )
        for outcome in outcomes
        for model, feeds, reference in outcome.megengine_runs
        if all(var.dtype != "bfloat16" for var in model.inputs + model.outputs)
    ]
    results = megengine_reference.run_in_megengine([(model, feeds) for _, model, feeds, _ in rows])
    return {
        case.name: actual if isinstance(actual, str) else find_mismatch(case, actual, reference)
        for (case, _, _, reference), actual in zip(rows, results)
    }


def get_tested_op_type(case, by_name):
    """Return the operator under test. An expanded test contains its function body instead."""
    nodes = by_name.get(re.sub("_expanded.*", "", case.name), case).model.graph.node
    return nodes[-1].op_type


def format_coverage_table(outcomes, by_name):
    counts = defaultdict(Counter)
    for outcome in outcomes:
        counts[get_tested_op_type(outcome.case, by_name)][outcome.status] += 1
    totals = Counter(outcome.status for outcome in outcomes)
    bound = sum(outcome.bound for outcome in outcomes)
    recomputed = sum(outcome.recomputed for outcome in outcomes)
    lines = [
        f"With onnx {onnx.__version__}: **{totals['passed']:,} passed, {totals['refused']} refused "
        f"and {totals['wrong']} wrong, of {len(outcomes):,}** "
        f"({totals['passed'] / len(outcomes):.1%}).",
        f"Of the passes, {bound} had inputs bound and {recomputed} had their answers recomputed.",
        f"Another {len(by_name) - len(outcomes)} tests were left out.",
        "",
        "| Operator | Imported by | Passed | Refused |",
        "|---|---|---:|---:|",
    ]
    for schema in sorted(onnx.defs.get_all_schemas(), key=lambda schema: schema.name):
        if not schema.domain:
            implementation = "a converter" if schema.name in CONVERTERS else "ONNX's definition"
            row = [counts[schema.name][status] or "" for status in ("passed", "refused")]
            implementation = implementation if is_supported(schema) else "(refused)"
            lines.append(f"| {schema.name} | {implementation} | {row[0]} | {row[1]} |")
    return "\n".join(lines)


def update_docs(table, write):
    text = DOCS.read_text(encoding="utf-8")
    head, marker, old = text.partition("<!-- The rest is written by onnx_nodes.py. -->\n")
    if write:
        DOCS.write_text(f"{head}{marker}\n{table}\n", encoding="utf-8")
    # Other releases of onnx have other tests, and therefore other counts.
    return write or f"onnx {onnx.__version__}:" not in old or old.strip() == table


def main(cases=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--megengine", action="store_true", help="also run the passes in MegEngine")
    parser.add_argument("--docs", choices=["check", "write"], help="the coverage table")
    parser.add_argument("--verbose", action="store_true", help="also list unsupported tests")
    args = parser.parse_args()
    by_name = {case.name: case for case in cases or collect_node_tests()}
    selected = [c for c in by_name.values() if is_eligible(c) and re.search(args.only, c.name)]
    outcomes = [run_node_test(case, args.backend) for case in selected]
    for outcome in outcomes:
        if outcome.status == "wrong" or (args.verbose and outcome.reason):
            print(f"{outcome.status} {outcome.case.name}: {' '.join(outcome.reason.split())[:250]}")
    outcomes = [outcome for outcome in outcomes if outcome.status != "random"]
    totals = Counter(outcome.status for outcome in outcomes)
    print(", ".join(f"{totals[status]} {status}" for status in ("passed", "refused", "wrong")))
    is_success = not totals["wrong"] and (args.only or totals["passed"] >= 0.9 * len(outcomes))
    if args.megengine:
        reasons = run_in_megengine(outcomes)
        failures = {name: reason for name, reason in reasons.items() if reason}
        for name, reason in failures.items():
            print(f"MegEngine {name}: {' '.join(reason.split())[:250]}")
        print(f"in MegEngine: {len(reasons) - len(failures)} passed, {len(failures)} failed")
        is_success = is_success and not failures
    if args.docs and not update_docs(
        format_coverage_table(outcomes, by_name), args.docs == "write"
    ):
        print(f"{DOCS.name} is out of date; run this with --docs write")
        is_success = False
    return 0 if is_success else 1


if __name__ == "__main__":
    sys.exit(main())
