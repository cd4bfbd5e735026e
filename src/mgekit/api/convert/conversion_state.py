"""The state of one conversion: its arguments, and the report that it accumulates."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

from mgekit.api import input_resolution
from mgekit.api.convert.conversion_options import ConversionOptions
from mgekit.api.model_source import ModelSource, ProgressCallback
from mgekit.data import input_generation
from mgekit.data.input_spec import create_input_spec, quote_names
from mgekit.errors import FormatError, MgekitError
from mgekit.formats import files
from mgekit.formats.files import FileTransaction
from mgekit.graph.input_shapes import Shapes
from mgekit.graph.model import Model
from mgekit.transforms import intermediates
from mgekit.verification import embedded_tests
from mgekit.verification.conversion_check import (
    CheckInputs,
    ConversionCheck,
    SourceRuns,
    VerificationRun,
)


@dataclass
class Conversion:
    """The fields up to `progress` are the arguments of `convert`."""

    source: ModelSource
    target: str
    format: str
    check: bool
    from_tensors: Sequence[str]
    to_tensors: Sequence[str]
    options: ConversionOptions
    progress: ProgressCallback | None
    #: Whether the target replaces the source.
    is_in_place: bool = False
    notes: list[str] = field(default_factory=list)
    runs: list[VerificationRun] = field(default_factory=list)
    files: list[str] = field(default_factory=list)

    @property
    def extracts_subgraph(self) -> bool:
        return bool(self.from_tensors or self.to_tensors)

    def override_options(self, **changes: Any) -> Conversion:
        """Return a copy with other options, which appends to the same report."""
        return replace(self, options=replace(self.options, **changes))

    def load_model(self) -> Model:
        """Return the source's graph, and note what an ONNX import changed."""
        if self.source.is_weights:
            assert self.source.kind is not None
            raise FormatError(
                f"{self.source.name}: this is {self.source.kind.value}, which contains no graph to "
                "convert; for its weights, use a target that ends in .safetensors, .npz or .pkl"
            )
        if imported := self.source.imported:
            self.notes += [f"Changed {change}" for change in imported.changes]
            if imported.unused_inputs:
                self.notes.append(f"Removed unused inputs: {quote_names(imported.unused_inputs)}")
            if imported.narrowed:
                dtypes = " and ".join(imported.narrowed)
                self.notes.append(
                    f"Narrowed the {dtypes} tensors to 32 bits; a run fails if one overflows."
                )
            self.notes += imported.notes
        return self.source.model

    def extract_subgraph(self, model: Model) -> Model:
        """Apply `from_tensors` and `to_tensors`, and remove the assertions of embedded tests."""
        with self.source.prefix_errors():
            subgraph = intermediates.extract_by_labels(model, self.from_tensors, self.to_tensors)
            return embedded_tests.remove_assertions(subgraph)

    def create_check_inputs(self, model: Model, shapes: Shapes) -> CheckInputs:
        """Return the arrays that the caller provided, and generated ones for the other inputs."""
        spec = create_input_spec(model, self.options.inputs)
        spec.validate_single_run()
        spec.shapes |= input_generation.bind_example_dims(model, shapes)
        if spec.arrays:
            for var in model.inputs:
                if var.name in spec.required_names and var.shape is not None:
                    spec.shapes.setdefault(str(var.name), [dim or 1 for dim in var.shape])
        file = self.source.file
        try:
            arrays = input_resolution.resolve_input_arrays(spec, self.source, quiet=True)
        except MgekitError as error:
            error.args = (f"{self.source.name}: cannot check the result: {error}; see check=False",)
            raise
        return CheckInputs(arrays, [] if file and file.test_count else spec.missing_names)

    def run_check(
        self,
        check: ConversionCheck,
        shapes: Shapes,
        inputs: CheckInputs | None = None,
        source_runs: SourceRuns | None = None,
    ) -> None:
        """Run `check`, also at other values of the dynamic dimensions in `shapes`."""
        if not self.check:
            return
        inputs = inputs or self.create_check_inputs(check.model, shapes)
        source_runs = source_runs or map(operator.call, check.plan_source_runs(inputs, shapes))
        tolerance = self.options.tolerance
        with self.source.prefix_errors():
            for run in check.run_comparisons(inputs.arrays, shapes, tolerance, source_runs):
                self.notes.append(str(run))
                if isinstance(run, VerificationRun):
                    self.runs.append(run)

    @contextlib.contextmanager
    def open_output(
        self, path: str, transaction: FileTransaction | None = None
    ) -> Iterator[IO[bytes]]:
        """Open a temporary file, which replaces `path` if the block and `transaction` succeed."""
        with transaction.open_file(path) if transaction else files.atomic_write(path) as file:
            self.files.append(path)
            try:
                yield file
            except MgekitError as error:  # name `path` in the message, not the temporary file
                _, temporary_name, reason = str(error).partition(files.get_display_name(file))
                if temporary_name:
                    error.args = (files.get_display_name(path) + reason,)
                raise
