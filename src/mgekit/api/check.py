"""Validates a model file, and runs its embedded tests."""

from collections.abc import Mapping, Sequence

from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Report, notes_logger
from mgekit.api.summary import find_unsupported_operators
from mgekit.data import input_generation
from mgekit.dtypes import Array
from mgekit.errors import FormatError, GraphError, InputError, RunError, UnsupportedError
from mgekit.formats.detection import FileFormat
from mgekit.formats.mge.quirks.dump_bugs import find_dump_bugs
from mgekit.graph.formatting import pluralize, truncate_text
from mgekit.graph.model import Model
from mgekit.runtime.session import Session
from mgekit.verification import embedded_tests

_FORMAT_NAMES = {FileFormat.ONNX: "ONNX model", FileFormat.PICKLE: "TracedModule", None: "graph"}


class ValidationReport(Report):
    """The result of `check`.

    Attributes:
        source: The name of the file.
        kind: The file format, such as "MegEngine graph (v2)", or None if the file is unreadable.
        problems: The errors in the file.
        unsupported: The operators that mgekit can neither run nor verify, with the reasons.
        tests: The number of embedded tests.
        tests_have_answers: Whether those tests contain expected outputs.
    """

    source: str
    kind: str | None
    problems: tuple[str, ...]
    unsupported: Mapping[str, str]
    tests: int = 0
    tests_have_answers: bool = False

    @property
    def ok(self) -> bool:
        """Whether the file has no errors."""
        return not self.problems

    def _format_lines(self) -> list[str]:
        if self.problems:
            return [f"{self.source}: {truncate_text('; '.join(self.problems), 1000)}"]
        tests = pluralize(self.tests, "embedded test")
        if not self.tests:
            status = "no embedded tests"
        elif self.tests_have_answers:
            status = f"{tests} passed"
        else:
            status = f"{tests} ran, with no expected outputs to compare"
        if self.unsupported:
            status += f"; mgekit cannot run {truncate_text(', '.join(self.unsupported), 200)}"
        return [f"{self.source}: a valid {self.kind}; {status}"]


def check(
    source: SourceArgument,
    *,
    backend: str = "auto",
    device: str = "cpu",
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> ValidationReport:
    """Read every graph of a file, infer every shape, and run the embedded tests.

    It also verifies what MegEngine does not, such as the hash of a v1 file.

    Args:
        source: A path, bytes or a `Model`.
        backend: The back end that runs the embedded tests, as for `Session`.
        device: The device that runs them, as for `Session`.
        key: The key of an encrypted model.
        cipher: The cipher of an encrypted model that is not in a Lite package.
        progress: As for `load`.

    Returns:
        The report. For a corrupt file its `ok` is false, and no error is raised.
    """
    model_source = ModelSource(source, key=key, cipher=cipher, warn=False, progress=progress)
    try:
        with model_source.prefix_errors():
            return _validate_source(model_source, backend, device)
    except (FormatError, GraphError, UnsupportedError) as error:
        problem = str(error).removeprefix(f"{model_source.name}: ")
        return ValidationReport(model_source.name, None, (problem,), {})


def _validate_source(source: ModelSource, backend: str, device: str) -> ValidationReport:
    file = source.file
    problems = file.find_problems() if file else find_dump_bugs(source.model)
    unsupported = find_unsupported_operators(source.models)
    for op_type, reason in unsupported.items():
        notes_logger.info("mgekit cannot run or verify %s: %s", truncate_text(op_type), reason)
    if file is None:
        if source.kind is FileFormat.ONNX:
            problems += _run_onnx_checker(source.content)
        return ValidationReport(
            source.name, _FORMAT_NAMES[source.kind], tuple(problems), unsupported
        )
    return ValidationReport(
        source.name,
        f"MegEngine graph ({file.container})",
        (*problems, *run_embedded_tests(file.model, file.load_tests(), backend, device)),
        unsupported,
        file.test_count or 0,
        bool(embedded_tests.find_assertions(file.model)),
    )


def _run_onnx_checker(content: str | bytes) -> list[str]:
    import onnx

    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [f"onnx.checker rejects the model: {' '.join(str(error).split())}"]
    return []


def run_embedded_tests(
    model: Model, test_cases: Sequence[dict[str, Array]], backend: str, device: str
) -> list[str]:
    """Return one message if any test fails."""
    if not test_cases:
        return []
    model, failures = embedded_tests.remove_side_effects(model), []
    session = Session(model, backend=backend, device=device)
    for index, test_case in enumerate(test_cases):
        try:
            shapes = {name: array.shape for name, array in test_case.items()}
            input_generation.check_tensor_sizes(input_generation.set_example_shapes(model, shapes))
            session.run(test_case)
        except (InputError, RunError) as error:
            failures.append(f"embedded test {index}: {error}")
    if len(failures) > 1:
        return [f"{len(failures)} of {len(test_cases)} tests failed, starting with {failures[0]}"]
    return failures
