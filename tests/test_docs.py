"""Run the manual's examples as a reader would, and compare their output with what it shows.

    python tests/test_docs.py --update [PAGE...]    # rewrite the output that is out of date

Each page runs top to bottom in one process, starting in a directory laid out like the clone's root.

- A `console` block holds `$ mgekit ...`, `$ cd DIRECTORY` and `$ echo $?`, each followed by its
  output. A command must exit with 0 unless `echo $?` follows.
- A `python` block runs in one namespace for the page. An `output` block after it shows its output.
- In a tutorial, all output is compared. Elsewhere, only the output that the page shows is.
"""

import argparse
import math
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MANUAL_PAGES = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "SECURITY.md", *MANUAL_PAGES]
#: Only these are copied, so that no page depends on a file that a reader's earlier run left.
EXAMPLE_FILES = [
    "digits.mge",
    "digits.tm",
    "images.npy",
    "labels.npy",
    "net.pkl",
    "net.py",
    "scores.npy",
]
STEP_SEPARATOR = "=== end of step ==="
CODE_BLOCK = re.compile(
    r"^```(?P<language>\w+)\n(?P<body>.*?)^```\n(?:\n```output\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
#: Floats below this magnitude are rounding errors, which differ between processors.
ROUNDING_ERROR = 1e-4

parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=[page.relative_to(ROOT).as_posix() for page in PAGES]
)


@dataclass(frozen=True)
class Step:
    """One command or Python block, and the span of the page that shows its output, if any."""

    source_code: str
    output_span: slice | None


def translate_command(command, *, may_fail):
    """Python for a shell command. One process for each command would take a minute in all."""
    match shlex.split(command.replace("\\\n", " "), comments=True):
        case ["cd", directory]:
            return f"_os.chdir({directory!r})"
        case ["echo", "$?"]:
            return "print(_status)"
        case ["mgekit", *arguments]:
            call = f"_status = _main({arguments!r}) or 0"
            return call if may_fail else f"{call}\nassert _status == 0, {command!r}"
    raise ValueError(f"expected a command that starts with mgekit, cd or echo $?, got {command!r}")


def parse_steps(markdown):
    steps = []
    for block in CODE_BLOCK.finditer(markdown):
        if block["language"] == "python":
            span = None if block["output"] is None else slice(*block.span("output"))
            steps.append(Step(block["body"], span))
        elif block["language"] == "console":
            for command in COMMAND.finditer(markdown, *block.span("body")):
                may_fail = markdown.startswith("$ echo $?", command.end())
                source_code = translate_command(command["command"], may_fail=may_fail)
                steps.append(Step(source_code, slice(*command.span("output"))))
    return steps


def run_steps(steps, root_directory):
    """Return each step's standard output and standard error, interleaved."""
    if not steps:
        return []
    digits_directory = root_directory / "examples" / "digits"
    digits_directory.mkdir(parents=True)
    for name in EXAMPLE_FILES:
        shutil.copy(ROOT / "examples" / "digits" / name, digits_directory)
    program = "import os as _os\nfrom mgekit.cli import main as _main\n"
    program += "".join(f"{step.source_code}\nprint({STEP_SEPARATOR!r})\n" for step in steps)
    process = subprocess.run(
        [sys.executable, "-u", "-X", "utf8", "-"],
        input=program,
        cwd=root_directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert process.returncode == 0, process.stdout
    return process.stdout.split(f"{STEP_SEPARATOR}\n")[: len(steps)]


def is_number_close(shown, actual, unit):
    if unit in ("s", "ms"):
        return True
    if unit in ("bytes", "kB", "MB"):
        return math.isclose(float(shown), float(actual), rel_tol=0.1)
    if max(abs(float(shown)), abs(float(actual))) < ROUNDING_ERROR:
        return True
    if all(number.lstrip("-.").rstrip(".").isdigit() for number in (shown, actual)):
        return shown == actual
    return math.isclose(float(shown), float(actual), rel_tol=0.02)


def is_output_equivalent(shown, actual):
    """Whether two outputs are equal but for whitespace, timings, file sizes and last digits."""
    shown_parts, actual_parts = (NUMBER.split(" ".join(text.split())) for text in (shown, actual))
    return shown_parts[::2] == actual_parts[::2] and all(
        is_number_close(shown_number, actual_number, re.match(r" ?(\w*)", suffix)[1])
        for shown_number, actual_number, suffix in zip(
            shown_parts[1::2], actual_parts[1::2], shown_parts[2::2], strict=True
        )
    )


def refresh_output(markdown, root_directory, *, is_tutorial):
    """Run a page, and return it with the actual output in place of each outdated one."""
    steps = parse_steps(markdown)
    outputs = run_steps(steps, root_directory)
    for step, actual in reversed(list(zip(steps, outputs, strict=True))):
        if (span := step.output_span) is None:
            assert not (is_tutorial and actual), f"expected an output block for {actual!r}"
        elif (is_tutorial or markdown[span]) and not is_output_equivalent(markdown[span], actual):
            output = "".join(f"{line.rstrip()}\n" for line in actual.splitlines())
            markdown = markdown[: span.start] + output + markdown[span.stop :]
    return markdown


def refresh_page(page, root_directory):
    is_tutorial = page.parent.name == "tutorials"
    return refresh_output(page.read_text("utf-8"), root_directory, is_tutorial=is_tutorial)


#: A page whose code matches one of these patterns needs that package.
OPTIONAL_PACKAGES = {r"\.tflite\b": "ai_edge_litert", r"import torch\b|\"torch\"": "torch"}


@parametrize_pages
def test_page_runs_and_shows_actual_output(page, tmp_path):
    code = "".join(
        re.findall(r"^```(?:python|console)\n.*?^```", page.read_text("utf-8"), re.M | re.S)
    )
    for pattern, package in OPTIONAL_PACKAGES.items():
        if re.search(pattern, code):
            pytest.importorskip(package)
    actual = refresh_page(page, tmp_path)
    assert page.read_text("utf-8") == actual, "run: python tests/test_docs.py --update"


@parametrize_pages
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


@parametrize_pages
def test_mentioned_scripts_exist(page):
    pattern = r"(?<![\w/])(?:benchmarks|examples|fuzz|scripts|tests)/[\w/]+\.py\b"
    paths = re.findall(pattern, page.read_text("utf-8"))
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize(
    "index_page", [ROOT / "README.md", DOCS / "index.md"], ids=lambda p: p.name
)
def test_index_links_every_page(index_page):
    markdown = index_page.read_text("utf-8")
    pages = [page for page in MANUAL_PAGES if page != DOCS / "index.md"]
    links = [page.relative_to(index_page.parent).as_posix() for page in pages]
    assert not [link for link in links if f"({link})" not in markdown]


@pytest.mark.parametrize(
    ("shown", "actual", "expected"),
    [
        ("largest error 6.68e-06", "largest error 0", True),
        ("item 0:  0 (6.234)", "item 0: 0 (6.235)", True),
        ("median 1.2 ms", "median 30 ms", True),
        ("Wrote 693 bytes", "Wrote 701 bytes", True),
        ("largest error 6.68e-06", "largest error 0.3", False),
        ("item 0: 0 (6.234)", "item 0: 0 (6.9)", False),
        ("[100,1,8,8]", "[101,1,8,8]", False),
        ("outputs agree", "outputs differ", False),
        ("rank 4", "rank 4, got 3", False),
    ],
)
def test_output_comparison_ignores_only_noise(shown, actual, expected):
    assert is_output_equivalent(shown, actual) == expected


def test_example_fails_without_cd(tmp_path):
    with pytest.raises(AssertionError, match=r"digits\.mge"):
        refresh_output("```console\n$ mgekit info digits.mge\n```\n", tmp_path, is_tutorial=False)


def test_outdated_output_is_replaced(tmp_path):
    template = "```python\nprint(1 + 1)\n```\n\n```output\n{}\n```\n"
    assert refresh_output(template.format(3), tmp_path, is_tutorial=False) == template.format(2)


def main():
    parser = argparse.ArgumentParser(description="Rewrite the manual's outdated output.")
    parser.add_argument("--update", action="store_true", required=True)
    parser.add_argument("pages", nargs="*", type=Path, help="default: each page that shows output")
    pages = parser.parse_args().pages or [page for page in PAGES if has_shown_output(page)]
    for page in pages:
        with tempfile.TemporaryDirectory() as directory:
            markdown = refresh_page(page.resolve(), Path(directory))
        if markdown != page.read_text("utf-8"):
            page.write_text(markdown, "utf-8", newline="\n")
            print(f"Updated {page}")


def has_shown_output(page):
    markdown = page.read_text("utf-8")
    return any(step.output_span and markdown[step.output_span] for step in parse_steps(markdown))


if __name__ == "__main__":
    main()
