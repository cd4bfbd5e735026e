"""Random compositions of operators, checked through every execution path of mgekit.

    python tests/support/compose.py FIRST COUNT [--verbose]
    MEGENGINE_PYTHON=... python tests/support/compose.py FIRST COUNT --megengine

A failure is reported for the earliest operator that shows it. With `--megengine`, real MegEngine
runs the file that mgekit saves for each graph instead.
"""

import argparse
import contextlib
import sys

import numpy as np

from compositions.execution_paths import CompositionCase, create_model, find_failures
from compositions.graphs import RandomGraph
from compositions.operator_samplers import NotApplicable, assume_true
from megengine_reference import run_in_megengine
from mgekit.graph.rewrite import build_consumer_map

#: MegEngine takes seconds to start, so each process runs this many graphs.
BATCH_SIZE = 250


def find_seed_failures(seed, verbose=False):
    """One message for each failure. Raises `NotApplicable` if the graph is ill-conditioned."""
    graph = RandomGraph(seed)
    failures, location = find_failures(graph, graph.outputs, seed), "all outputs"
    if not failures:
        return []
    for index, item in list(enumerate(graph.items))[len(graph.names) :]:
        with contextlib.suppress(NotApplicable):
            isolated_failures = find_failures(graph, [item], seed)
            if isolated_failures.keys() & failures.keys():
                failures, location = isolated_failures, f"v{index} = {item.description}"
                break
    lines = [
        f"seed {seed}, {location}: {path_name}: {failure}"
        for path_name, failure in failures.items()
    ]
    listing = [f"    v{n} = {item.description} {item.shape}" for n, item in enumerate(graph.items)]
    return lines + listing * verbose


def find_megengine_failures(seeds):
    """One message for each saved graph that MegEngine rejects or computes differently.

    A mismatch in its x86 kernels is checked again with its reference kernels.
    """
    cases, failures = {}, {}
    for seed in seeds:
        graph = RandomGraph(seed)
        model = create_model(item.var for item in graph.outputs)
        with contextlib.suppress(NotApplicable):
            # MegEngine loads a graph with an empty tensor, but its kernels cannot write one.
            assume_true(
                all(
                    0 not in (x.shape or ())
                    for x in [*model.outputs, *build_consumer_map(model.operators)]
                )
            )
            cases[seed] = (
                model,
                CompositionCase(graph, model, graph.example_dims, np.random.default_rng(seed)),
            )
    print(f"running {len(cases)} of {len(seeds)} graphs in MegEngine", flush=True)
    for reference_kernels in (False, True):
        jobs = [(model, case.feeds) for model, case in cases.values()]
        outcomes = run_in_megengine(jobs, reference_kernels) if jobs else []
        failures = {s: _find_mismatch(cases[s][1], outcome) for s, outcome in zip(cases, outcomes)}
        cases = {seed: cases[seed] for seed, failure in failures.items() if failure}
    return [f"seed {seed}: MegEngine: {failure}" for seed, failure in failures.items() if failure]


def _find_mismatch(case, outcome):
    if isinstance(outcome, str):
        return outcome
    try:
        case.check(lambda feeds: outcome, rounds_as_written=False)
    except (AssertionError, ValueError) as error:
        return str(error)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--megengine", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="list a failing graph's operators")
    args = parser.parse_args()
    seeds, failed = range(args.first, args.first + args.count), False
    for start in range(0, args.count, BATCH_SIZE):
        batch, lines = seeds[start : start + BATCH_SIZE], []
        if args.megengine:
            lines = find_megengine_failures(batch)
        else:
            for seed in batch:
                try:
                    lines += find_seed_failures(seed, args.verbose)
                except NotApplicable:
                    print(f"skipped seed {seed}: its values are too large or at a discontinuity")
        print(*lines, f"checked seeds {batch[0]} to {batch[-1]}", sep="\n", flush=True)
        failed = failed or bool(lines)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
