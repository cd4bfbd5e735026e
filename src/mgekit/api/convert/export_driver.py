"""The conversion to a format of another runtime. Each format supplies one `ExportWriter`."""

import contextlib
import dataclasses
import os
import stat
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from mgekit.api.convert import content_loss, conversion_steps, dump_repair, shape_overrides
from mgekit.api.convert.conversion_state import Conversion
from mgekit.dtypes import Array
from mgekit.errors import MgekitError
from mgekit.formats.files import FileTransaction
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.verification import conversion_check, embedded_tests, forked_calls
from mgekit.verification.comparator import RunFunction
from mgekit.verification.conversion_check import CheckInputs
from mgekit.verification.reference_runner import InputArrays


class StagedFiles(contextlib.ExitStack):
    """The files of one export. They are renamed to their paths once the check has passed."""

    def __init__(self, conversion: Conversion) -> None:
        super().__init__()
        self.conversion = conversion
        self._files: list[IO[bytes]] = []
        #: Its contexts exit after the renames, so they also receive an error from those.
        self.cleanup = self.enter_context(contextlib.ExitStack())
        self._transaction = self.enter_context(FileTransaction())

    def open_file(self, path: str) -> IO[bytes]:
        """Open a temporary file for `path`. Open the target last, since it refers to the others.

        For another path, the caller must have established that no unrelated file is there.
        """
        self._files.append(self.enter_context(self.conversion.open_output(path, self._transaction)))
        return self._files[-1]

    def flush_files(self) -> None:
        for file in self._files:
            file.flush()

    def start_syncing(self) -> None:
        """Write the files to disk on another thread, so that the check overlaps the wait."""
        executor = self.enter_context(ThreadPoolExecutor(1))
        for file in self._files:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                # The kernel reports a write error only once, so this result must be read.
                self.callback(executor.submit(os.fsync, file.fileno()).result)


#: Writes the model, and returns a function that runs the written file on the format's runtime.
#: That function raises `RunError` if the runtime fails, and `UnsupportedError` if it is not
#: installed. The writer itself must not need the runtime.
type ExportWriter = Callable[[Model, Shapes, StagedFiles], RunFunction]


def export_and_verify(writer: ExportWriter, conversion: Conversion) -> None:
    model = conversion.load_model()
    conversion_steps.check_onnx_import(conversion, model)
    content_loss.report_omitted_content(
        conversion, content_loss.list_omitted_graph_content(conversion)
    )
    model = dump_repair.repair_dump(conversion, conversion.extract_subgraph(model))
    model, shapes = shape_overrides.apply_shapes(conversion, model, allow_dynamic=True)
    model = conversion_steps.apply_steps(conversion, model, shapes)
    if conversion.check:
        _write_and_verify(writer, conversion, model, shapes)
    else:
        with StagedFiles(conversion) as staged:
            _write_model(writer, model, shapes, staged)
    shape_overrides.note_static_inputs(conversion, model, shapes)


def _write_model(
    writer: ExportWriter, model: Model, shapes: Shapes, staged: StagedFiles
) -> RunFunction:
    run_result = writer(model, shapes, staged)
    staged.flush_files()
    return run_result


def _write_and_verify(
    writer: ExportWriter, conversion: Conversion, model: Model, shapes: Shapes
) -> None:
    def export_and_run(instrumented: Model, arrays: InputArrays) -> Sequence[Array]:
        """Export and run a copy of the model that has intermediate tensors as outputs."""
        with tempfile.TemporaryDirectory() as directory:
            path = os.path.join(directory, os.path.basename(conversion.target))
            scratch = dataclasses.replace(conversion, target=path, notes=[], files=[])
            with StagedFiles(scratch) as staged:
                instrumented = embedded_tests.remove_side_effects(instrumented)
                return _write_model(writer, instrumented, shapes, staged)(arrays)

    def run_written_file(feeds: InputArrays) -> Sequence[Array]:
        return run_result(feeds)

    check = conversion_check.create_export_check(model, run_written_file, export_and_run)
    with StagedFiles(conversion) as staged:
        try:
            inputs = _create_inputs(conversion, model, shapes)
        except MgekitError:  # an error of the export comes first, since check=False leaves it
            _write_model(writer, model, shapes, staged)
            raise
        source_runs = staged.enter_context(
            forked_calls.start_calls(check.plan_source_runs(inputs, shapes))
        )
        run_result = _write_model(writer, model, shapes, staged)
        staged.start_syncing()
        conversion.run_check(check, shapes, inputs, source_runs)


def _create_inputs(conversion: Conversion, model: Model, shapes: Shapes) -> CheckInputs:
    defaults = {str(var.name): var.owner.tensors[0].array for var in model.inputs}
    inputs = conversion.create_check_inputs(model, shapes)
    arrays = {name: x for name, x in defaults.items() if x is not None} | inputs.arrays
    with conversion.source.prefix_errors():
        shape_overrides.validate_input_arrays(model, shapes, arrays)
    return inputs._replace(arrays=arrays)
