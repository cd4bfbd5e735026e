"""Compare both back ends with MegEngine on the random graphs in cases/.

MEGENGINE_PYTHON=... python tests/support/differential.py [--seeds N] [--first N] [--only REGEX]
"""

import argparse
import re
import sys

from harness import load_all_cases, run
from megengine_reference import run_in_megengine


def find_mismatch(case, model, feeds, outcome):
    if isinstance(outcome, str):
        return f"MegEngine: {outcome}"
    for backend in ("numpy", "onnxruntime"):
        try:
            case.assert_close(run(model, feeds, backend), outcome)
        except Exception as error:
            return f"{backend}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def compare_with_megengine(cases, seeds):
    """Return the mismatches, and the samples that match only MegEngine's reference kernels."""
    samples = {(case, seed): case.draw(seed) for case in cases for seed in seeds}
    rounds = []
    for reference_kernels in (False, True):
        outcomes = run_in_megengine(list(samples.values()), reference_kernels) if samples else []
        mismatches = {
            key: find_mismatch(key[0], *samples[key], x) for key, x in zip(samples, outcomes)
        }
        samples = {key: samples[key] for key, reason in mismatches.items() if reason}
        rounds.append(
            {f"{case.name} seed {seed}": mismatches[case, seed] for case, seed in samples}
        )
    first, second = rounds
    return second, {label: reason for label, reason in first.items() if label not in second}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="draws for each case")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", default="", metavar="REGEX", help="on module.case")
    args = parser.parse_args()
    cases = [
        case
        for case in load_all_cases()
        if not case.not_refereed and re.search(args.only, f"{case.build.__module__}.{case.name}")
    ]
    failures, x86_mismatches = compare_with_megengine(
        cases, range(args.first, args.first + args.seeds)
    )
    for label, reason in x86_mismatches.items():
        print(f"(x86 kernels only) {label}: {reason[:160]}")
    for label, reason in failures.items():
        print(f"{label}: {reason}")
    print(
        f"{len(cases) * args.seeds} graphs, {len(failures)} disagreements; "
        f"in {len(x86_mismatches)} more, MegEngine's x86 kernels differ from its reference kernels"
    )
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
