"""Opens the `source` argument of the high-level API, in any supported format."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from mgekit.errors import FormatError, InputError
from mgekit.formats import files
from mgekit.formats.detection import (
    WEIGHTS,
    FileFormat,
    create_wrong_format_error,
    detect_format,
    is_traced_module_pickle,
)
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.graph.model import Model

if TYPE_CHECKING:
    from mgekit.frontends.onnx import ImportResult

type SourceArgument = files.Source | Model
#: Receives the completed fraction of a slow step, from 0 to 1.
type ProgressCallback = Callable[[float], object]


class ModelSource:
    """A path, bytes, a binary file or a `Model`, which is decoded lazily.

    `graph` is the index of a graph in a file that contains several. `shapes` sets the example
    shapes of an ONNX model's inputs. `integer` and `progress` are as for `load`, and `warn` is as
    for `ModelFile`. `from_tensors` and `to_tensors` are as for `import_onnx`.
    """

    def __init__(
        self,
        source: SourceArgument,
        *,
        key: bytes | None = None,
        cipher: str | None = None,
        graph: int | None = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        integer: bool = False,
        warn: bool = True,
        progress: ProgressCallback | None = None,
        from_tensors: Sequence[str] = (),
        to_tensors: Sequence[str] = (),
    ) -> None:
        self._from_tensors, self._to_tensors = from_tensors, to_tensors
        self.graph, self.shapes, self._integer, self._warn = graph, shapes, integer, warn
        self._source, self.key, self._cipher, self._progress = source, key, cipher, progress
        #: The name of the source in messages.
        self.name = "the model" if isinstance(source, Model) else files.get_display_name(source)
        self.path: str | None = None
        #: A path or bytes, which can be read repeatedly even if the source is a pipe.
        self.content: str | bytes = b""
        #: The file format, or None for a `Model`.
        self.kind: FileFormat | None = None
        self.size = 0
        #: Whether the source is a TracedModule: a pickle that contains a graph and its weights.
        self.is_traced = False
        if not isinstance(source, Model):
            data = files.map_bytes(source)
            if isinstance(source, str | os.PathLike):
                self.path = os.fsdecode(source)
            self.content = self.path if self.path and os.path.isfile(self.path) else bytes(data)
            self.kind, self.size = detect_format(data), len(data)
            if cipher and self.kind in (FileFormat.ONNX, *WEIGHTS):
                # Ciphertext can match any signature. If decryption fails, the file is plaintext.
                with contextlib.suppress(FormatError):
                    ModelFile(self.content, key=key, cipher=cipher)
                    self.kind = FileFormat.UNKNOWN
            self.is_traced = is_traced_module_pickle(data)
        if integer and not self.is_traced:
            raise InputError(f"{self.name}: integer=True requires a TracedModule with QAT layers")

    def prefix_errors(self) -> contextlib.AbstractContextManager[None]:
        """Prefix the message of each `MgekitError` in the block with the file's name."""
        if isinstance(self._source, Model):
            return contextlib.nullcontext()
        return files.prefix_errors(self._source)

    @property
    def is_weights(self) -> bool:
        """Whether the source contains arrays and no graph."""
        return self.kind in WEIGHTS and not self.is_traced

    @cached_property
    def file(self) -> ModelFile | None:
        """The MegEngine file with its wrappers and tests, or None for another format."""
        if self.kind in (None, FileFormat.ONNX, FileFormat.TFLITE) or self.is_traced:
            return None
        with self.prefix_errors():
            return ModelFile(
                self.content,
                key=self.key,
                cipher=self._cipher,
                warn=self._warn,
                progress=self._progress,
            )

    @cached_property
    def imported(self) -> ImportResult | None:
        """The result of importing an ONNX source, or None for another format."""
        if self.kind is not FileFormat.ONNX:
            return None
        from mgekit.frontends.onnx import import_onnx

        with self.prefix_errors():
            return import_onnx(
                self.content,
                shapes=self.shapes,
                from_tensors=self._from_tensors,
                to_tensors=self._to_tensors,
            )

    @cached_property
    def model(self) -> Model:
        """The selected graph, or else the first."""
        return self.models[0] if self.graph else self._load_first_model()

    @cached_property
    def models(self) -> list[Model]:
        """Only the selected graph, or else every graph."""
        if self.graph == 0:
            return [self._load_first_model()]
        with self.prefix_errors():
            models = self.file.load_models() if self.file else [self._load_first_model()]
            if self.graph is None:
                return models
            if not 0 <= self.graph < len(models):
                raise InputError(f"graph= must be from 0 to {len(models) - 1}, got {self.graph}")
        return [models[self.graph]]

    def _load_first_model(self) -> Model:
        if isinstance(self._source, Model):
            return self._source
        if self.imported:
            return self.imported.model
        if self.is_traced:
            from mgekit.megengine.traced_module.tm_reader import load_model

            with self.prefix_errors():
                return load_model(files.read_bytes(self.content), integer=self._integer)
        with self.prefix_errors():
            if self.file is None:
                raise create_wrong_format_error(FileFormat.TFLITE)
            return self.file.model
