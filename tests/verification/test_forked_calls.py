"""Each program runs in its own process, since only the command line may fork."""

import subprocess
import sys
import textwrap

import pytest

import mgekit
from mgekit import ops
from mgekit.verification import forked_calls

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

_PRELUDE = """
import os, signal, sys, threading, time
from mgekit.verification import forked_calls
from mgekit.verification.forked_calls import start_calls
forked_calls.allow_forking()
forked_calls.get_usable_cpu_count = lambda: 2
parent = os.getpid()
"""


def run_program(source, *arguments):
    """The output ends only once the child has exited, since they share the pipe."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_library_does_not_fork():
    calls = []
    with forked_calls.start_calls([lambda: calls.append(1)]) as results:
        next(results)
    assert calls == [1]


def test_results_come_from_a_child_in_order():
    process = run_program("""
        with start_calls([lambda: bytes(1 << 20), os.getppid]) as results:
            print(list(results) == [bytes(1 << 20), parent])
    """)
    assert (process.stdout, process.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    "failure", ["1 / 0", "os.kill(os.getpid(), signal.SIGKILL)", "threading.Lock()"]
)
def test_failed_call_is_repeated_in_the_parent(failure):
    process = run_program(f"""
        fail = lambda: "parent" if os.getpid() == parent else {failure}
        with start_calls([lambda: 1, fail, lambda: 3]) as results:
            print(*results)
    """)
    assert (process.stdout, process.stderr) == ("1 parent 3\n", "")


def test_process_with_another_thread_does_not_fork():
    process = run_program("""
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        with start_calls([os.getpid]) as results:
            print(next(results) == parent)
    """)
    assert process.stdout == "True\n"


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os._exit(3)"])
def test_child_exits_with_the_parent(ending):
    process = run_program(f"""
        with start_calls([lambda: bytes(1 << 20), lambda: time.sleep(600)]):
            {ending}
    """)
    assert process.returncode == 3


@pytest.mark.parametrize(
    ("wrong_function", "condition"),
    [
        ("x + 1", "at x [2,4]"),
        ("x", "on generated signed inputs"),
        ("ops.relu(x) + ops.shape_of(x)[0].astype('float32') - 2", "at x ["),
    ],
)
def test_each_forked_run_exposes_a_wrong_export(wrong_function, condition, tmp_path):
    mgekit.save(
        mgekit.Model({"y": ops.relu(ops.input("x", "float32", (2, 4)))}), tmp_path / "m.mge"
    )
    process = run_program(
        f"""
        import mgekit
        from mgekit import ops
        from mgekit.api.convert import onnx_target

        export_onnx, x = onnx_target.export_onnx, ops.input("x", "float32", (2, 4))
        wrong = mgekit.Model({{"y": {wrong_function}}})
        onnx_target.export_onnx = lambda model, *arguments: export_onnx(wrong, *arguments)
        mgekit.convert(sys.argv[1], sys.argv[2], shapes={{"x": ["N", 4]}})
        """,
        tmp_path / "m.mge",
        tmp_path / "m.onnx",
    )
    assert f"the result differs from the source {condition}" in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.mge"]
