"""Feed seeded mutations of the files in some directories to every function that reads a file.

python fuzz/mutate.py COUNT DIRECTORY... [--first SEED] [--keep DIRECTORY] [--default-limits]

Each goes through load, save, load_weights, to_onnx, Session on two back ends, and the info, check
and convert commands. That happens in a forked child, which has 2 GB of address space and is killed
when a mutation has used 5 s of CPU time. The script therefore requires a POSIX system.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before NumPy starts threads, which a fork would lose

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import mutations
import targets

import mgekit
import traced_files
from mgekit.formats.detection import CONTAINERS, detect_format

MAX_MEMORY_BYTES, CPU_TIMEOUT_SECONDS, WALL_TIMEOUT_SECONDS = 2 * 10**9, 5, 60
#: Mutations for each child. Starting one takes longer than most mutations do.
BATCH_SIZE = 2000
GRAPH_SUFFIXES, CHECKPOINT_SUFFIXES = (".mge",), (".pkl", ".ckp", ".tm")


def find_seed_files(directories):
    """The sampling weight of each file, which favors small files and small directories."""
    paths = sorted(
        p
        for f in directories
        for p in f.rglob("*")
        if p.suffix in GRAPH_SUFFIXES + CHECKPOINT_SUFFIXES
    )
    counts = Counter(path.parent for path in paths)
    return {p: 1 / (p.stat().st_size + 1024) / counts[p.parent] ** 0.5 for p in paths}


def generate_mutation(originals, seed):
    """The path of the original file, and the mutated bytes."""
    rng = random.Random(f"choice {seed}")  # independent of the mutation's own random stream
    (path,) = rng.choices(list(originals), list(originals.values()))
    data = path.read_bytes()
    if detect_format(data) in CONTAINERS and rng.random() < 0.7:
        with contextlib.suppress(mgekit.MgekitError):  # a container cannot store every mutation
            return path, mutations.mutate_graph(data, seed)
    if path.suffix == ".tm" and rng.random() < 0.7:
        return path, traced_files.mutate_records(data, seed)
    return path, mutations.mutate_bytes(data, seed)


def run_targets(path, data, seed, directory):
    """Run every target, and return the stages that succeeded instead of rejecting the data."""
    suffixes = [".npz", ".safetensors", ".pkl"]
    if path.suffix in (*GRAPH_SUFFIXES, ".tm"):
        suffixes = [".onnx", ".mge", suffixes[seed // 3 % 3]]
    if "_bare_" in path.name:  # encrypted, with no header that names the cipher
        for cipher in (1, 2, 3):
            targets.fuzz_wrappers(data + bytes([cipher]))
    targets.fuzz_containers(data)
    passed = ["load_weights"] if targets.fuzz_checkpoints(data) else []
    return (
        passed
        + targets.fuzz_sessions(data)
        + targets.fuzz_commands(data, directory, suffixes[seed % 3])
    )


def run_child_process(originals, seeds, directory, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for timer in (signal.SIGPROF, signal.SIGALRM):  # print the traceback, and then terminate
        faulthandler.register(timer, all_threads=False, chain=True)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        signal.alarm(WALL_TIMEOUT_SECONDS)
        start, passed, finding = time.process_time(), [], None
        try:
            passed = run_targets(*generate_mutation(originals, seed), seed, directory)
        except Exception:
            finding = traceback.format_exc(-3)
        print(json.dumps([passed, finding, time.process_time() - start]), file=pipe, flush=True)


def generate_outcomes(originals, seeds, directory):
    """For each seed, yield the stages that succeeded, the finding if any, and the CPU time."""
    while seeds:
        read_fd, write_fd = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                run_child_process(
                    originals, seeds[:BATCH_SIZE], directory, os.fdopen(write_fd, "w")
                )
                os._exit(0)
            finally:
                os._exit(1)
        os.close(write_fd)
        with os.fdopen(read_fd) as pipe:
            for line in pipe:
                yield json.loads(line)
                seeds = seeds[1:]
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            yield [], f"ended by {signal.Signals(-status).name if status < 0 else status}", 0
            seeds = seeds[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="a directory for the files that cause findings")
    parser.add_argument("--default-limits", action="store_true", help="allow tensors above 4 MiB")
    options = parser.parse_args()
    if not options.default_limits:
        os.environ.update(targets.SMALL_TENSORS)
    originals = find_seed_files(options.directories)
    seeds = range(options.first, options.first + options.count)
    results, findings, slowest = Counter(), 0, 0.0
    with tempfile.TemporaryDirectory() as directory:
        for (passed, finding, seconds), seed in zip(
            generate_outcomes(originals, seeds, directory), seeds
        ):
            results.update(passed)
            slowest = max(slowest, seconds)
            if finding:
                findings += 1
                path, data = generate_mutation(originals, seed)
                print(f"seed {seed}, from {path.name}: {finding}", flush=True)
                if options.keep:
                    (options.keep / f"{seed}{path.suffix}").write_bytes(data)
            if (seed + 1) % 1000 == 0:
                print(f"up to seed {seed}: {findings} findings", flush=True)
    print(f"{len(seeds)} mutations, {findings} findings; the slowest took {slowest:.2f} s")
    print("Succeeded:", ", ".join(f"{stage} {n}" for stage, n in sorted(results.items())))
    return findings > 0


if __name__ == "__main__":
    sys.exit(main())
