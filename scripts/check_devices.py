"""Run the results of `optimize` and `quantize` for the corpus's networks in real MegEngine Lite.

    MEGENGINE_PYTHON=... python scripts/check_devices.py CORPUS/networks [--only REGEX]

Every case with a convolution is converted to each of FORMS. Lite's outputs must match mgekit's for
the saved file, within `convert`'s tolerance. A float32 form must also match the outputs that the
corpus records. This file is also the script that runs under MEGENGINE_PYTHON.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

#: For each form: whether it is quantized, the options of `optimize`, and the tolerance.
FORMS = {
    "fused": (False, {}, 1e-3),
    "plain": (False, {"fuse": False}, 1e-3),
    "nchw44": (False, {"layout": "nchw44"}, 1e-3),
    "nchw88": (False, {"layout": "nchw88"}, 1e-3),
    "float16": (False, {"precision": "float16"}, 1e-2),
    "int8": (True, None, 5e-2),
    "int8-nchw44": (True, {"layout": "nchw44"}, 5e-2),
    "int8-nchw44-dot": (True, {"layout": "nchw44-dot"}, 5e-2),
}
TIMEOUT_SECONDS = 60


def run_in_lite(path):
    import megenginelite as lite

    signal.alarm(TIMEOUT_SECONDS)
    network = lite.LiteNetwork()
    network.load(str(path))
    for sample in sorted(path.parent.glob("*.in.npz")):
        for name, array in np.load(sample).items():
            tensor = network.get_io_tensor(name)
            tensor.layout = lite.LiteLayout(array.shape, array.dtype.name)
            tensor.set_data_by_copy(array)
        network.forward()
        network.wait()
        outputs = [network.get_io_tensor(name) for name in network.get_all_output_name()]
        np.savez(path.with_suffix(f".{sample.name[0]}.npz"), *[x.to_numpy() for x in outputs])


def run_in_child_processes(paths):
    import megenginelite  # noqa: F401  (once, before the children fork)

    for path in paths:
        if os.fork() == 0:  # MegEngine crashes on some graphs
            try:
                run_in_lite(Path(path))
            except Exception as error:
                print(path, " ".join(str(error).split())[:300], flush=True)
            os._exit(0)
        os.wait()


def needs_reference_kernels(case, form):
    """MegEngine's x86 kernels hang on NCHW88 with some processors.

    In int8 they also round a few ties differently, which is enough to reorder detections.
    """
    return form == "nchw88" or (form == "int8" and "NMSKeep" in " ".join(case["operators"]))


def launch_lite(paths, reference_kernels):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"MGB_USE_MEGDNN_DBG": "2"} if reference_kernels else {}
    command = [os.environ["MEGENGINE_PYTHON"], __file__, "--serve", *paths]
    if paths:
        subprocess.run(command, env=environment, check=True, stderr=subprocess.DEVNULL)


def find_mismatches(expected, actual, tolerance):
    from mgekit.verification.metrics import compute_error_stats

    all_stats = [
        compute_error_stats(a, b, is_low_precision=tolerance > 1e-3)
        for a, b in zip(expected, actual, strict=True)
    ]
    return [
        f"output {i}: {error_stats}"
        for i, error_stats in enumerate(all_stats)
        if error_stats.exceeds(tolerance)
    ]


def load_samples(case, corpus):
    """The inputs and the recorded outputs of each sample."""
    for name in case["samples"]:
        arrays = dict(np.load(corpus / name))
        feeds = {key[3:]: x for key, x in arrays.items() if key.startswith("in:")}
        yield feeds, [arrays[f"out:{i}"] for i in range(len(arrays) - len(feeds))]


def write_forms(case, corpus, forms, directory):
    import mgekit

    directory.mkdir()
    model = mgekit.load(corpus / case["models"][-1])
    samples = [feeds for feeds, _ in load_samples(case, corpus)]
    for index, feeds in enumerate(samples):
        np.savez(directory / f"{index}.in.npz", **feeds)
    quantized = mgekit.quantize(model, samples) if any(FORMS[form][0] for form in forms) else None
    for form in forms:
        is_int8, options, _ = FORMS[form]
        result = quantized if is_int8 else model
        result = result if options is None else mgekit.optimize(result, **options)
        mgekit.save(result, directory / f"{form}.mge")


def check_form(case, corpus, path):
    import mgekit

    session = mgekit.Session(mgekit.load(path.read_bytes()), backend="numpy")
    tolerance = FORMS[path.stem][2]
    for index, (feeds, recorded) in enumerate(load_samples(case, corpus)):
        mgekit_outputs, saved = session.run(feeds), path.with_suffix(f".{index}.npz")
        messages = ["Lite produced no outputs"]
        if saved.exists():
            messages = find_mismatches(mgekit_outputs, list(np.load(saved).values()), tolerance)
        if tolerance == 1e-3:
            messages += [
                f"versus the corpus, {message}"
                for message in find_mismatches(recorded, mgekit_outputs, 1e-3)
            ]
        yield from (
            f"{case['name']} {path.stem}, sample {index}: {message}" for message in messages
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX", help="filter the cases by name")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    args = parser.parse_args()
    if "MEGENGINE_PYTHON" not in os.environ:
        parser.error("MEGENGINE_PYTHON must name an interpreter that has MegEngine")
    cases = [
        case
        for case in json.loads((args.corpus / "cases.json").read_text())
        if "Conv" in " ".join(case["operators"]) and re.search(args.only, case["name"])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        files = [(c, Path(scratch, c["name"], f"{form}.mge")) for c in cases for form in args.forms]
        for case in cases:
            write_forms(case, args.corpus, args.forms, Path(scratch, case["name"]))
        for reference in (False, True):
            paths = [
                path for c, path in files if needs_reference_kernels(c, path.stem) == reference
            ]
            launch_lite(paths, reference)
        problems = [
            message for case, path in files for message in check_form(case, args.corpus, path)
        ]
    print(
        *problems,
        f"{len(cases)} cases, {len(args.forms)} forms, {len(problems)} problems",
        sep="\n",
    )
    return 1 if problems or not cases else 0


if __name__ == "__main__":
    sys.exit(run_in_child_processes(sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main())
