"""Runs a model on arrays, images or a directory of them."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mgekit.api import input_resolution, profile
from mgekit.api.model_source import ModelSource, ProgressCallback, SourceArgument
from mgekit.api.report import Report, format_table
from mgekit.data import postprocessing, prediction_files
from mgekit.data.input_spec import (
    InputsArgument,
    InputSpec,
    ShapesArgument,
    create_input_spec,
)
from mgekit.data.labels import read_class_names
from mgekit.data.preprocessing import ImagePreparation
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import arrays, files, images, input_protection
from mgekit.formats.detection import FileFormat
from mgekit.graph import formatting
from mgekit.graph.model import Model
from mgekit.runtime.profiler import OperatorTime
from mgekit.runtime.session import Results, Session, SingleRunSession
from mgekit.transforms import intermediates
from mgekit.verification import embedded_tests

if TYPE_CHECKING:
    from mgekit.api.run_directory import DirectoryReport, FileReport


class RunReport(Report):
    """The result of `run` for one input.

    Attributes:
        outputs: The name, the dtype, the shape and the statistics of each output.
        top: The top classes of each sample of the batch, with `index`, `label` and `score`.
        written: The files that were written.
    """

    outputs: tuple[postprocessing.OutputSummary, ...]
    top: list[list[postprocessing.ClassScore]]
    written: tuple[str, ...]
    timings: profile.LatencyReport | None
    operators: tuple[OperatorTime, ...] | None
    fallbacks: tuple[str, ...]
    _arrays: Results

    @property
    def arrays(self) -> Results:
        """The outputs, by index or by name, as an .npz file would store them."""
        return self._arrays

    def _format_lines(self) -> Iterator[str]:
        rows = [
            [formatting.truncate_text(x.name), x.dtype, formatting.format_shape(x.shape), x]
            for x in self.outputs
        ]
        yield from format_table(rows, "<<<<")
        rankings = [[f"item {i}:", ", ".join(map(str, top))] for i, top in enumerate(self.top)]
        yield from format_table(rankings, "<<")
        yield from (f"Wrote {path}" for path in self.written)
        if self.timings:
            yield str(self.timings)
        yield from profile.format_slowest_operators(self.operators)


@input_protection.protect_inputs()
def run(
    source: SourceArgument,
    inputs: InputsArgument = None,
    *,
    output: files.Path | None = None,
    preparation: ImagePreparation | None = None,
    top: int | None = None,
    labels: files.Path | Sequence[str] | None = None,
    picture: str = "image",
    resume: bool = False,
    batch_size: int | None = None,
    executor: str = "local",
    on_file: "Callable[[FileReport, float], object] | None" = None,  # noqa: UP037
    shapes: ShapesArgument = None,
    readings: Mapping[str, str] | None = None,
    dump: files.Path | None = None,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
    runs: int | None = None,
    warmups: int = 1,
    profile_path: files.Path | None = None,
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    device: str = "cpu",
    exact: bool = False,
    graph: int | None = None,
    key: bytes | None = None,
    cipher: str | None = None,
    progress: ProgressCallback | None = None,
) -> "RunReport | DirectoryReport":  # noqa: UP037 (unquoted, it would break inspect.signature)
    """Run a model on one input or on a directory, as `mgekit run` does.

    For repeated calls on arrays, a `Session` compiles only once.

    Args:
        source: A `Model`, or the path or the bytes of a MegEngine, ONNX or TFLite file.
        inputs: An array, a Pillow image, or the path of a file or a directory; or a dict of them
            by input name. The default is the first embedded test, or generated values.
        output: An .npz file for all outputs, or an .npy or image file for the first. For a
            directory of inputs, a directory or a pattern such as "out/*.png". A .csv or .jsonl
            file gets the predictions for all inputs.
        preparation: The preprocessing of images.
        top: The number of top classes to report.
        labels: The class names, as a list or as a text, CSV or JSON file.
        picture: How an output image is rendered: "image", "mask" or "depth".
        resume: For a directory, skip the files whose results are up to date.
        batch_size: For a directory, the number of files in a run, if the model provably keeps
            them apart.
        executor: "local", or "ray" to distribute a directory over a running Ray cluster.
        on_file: For a directory, receives each file's report and the completed fraction.
        shapes: The input shapes to resize the model to, which generated inputs have.
        readings: As for `with_shapes`.
        dump: An .npz file for every tensor that the model computes.
        from_tensors: Run only the subgraph with these tensors as inputs.
        to_tensors: Run only the subgraph with these tensors as outputs.
        runs: The number of timed runs.
        warmups: The number of untimed runs before those.
        profile_path: A file to write each operator's time to, as JSON.
        backend: As for `Session`, and so are `threads`, `precision`, `device` and `exact`.
        graph: The index of the graph, in a file that contains several.
        key: As for `load`.
        cipher: As for `load`.
        progress: As for `load`.

    Returns:
        For one input, a result with `arrays`, `outputs` and `top`. For a directory, a result with
        `ok` and `files`, of which each has `path`, `outputs`, `top` and `error`.
    """
    output, dump, profile_path = (
        None if path is None else os.fsdecode(path) for path in (output, dump, profile_path)
    )
    if picture not in postprocessing.RENDERING_MODES:
        raise InputError(
            f"picture= must be one of {postprocessing.RENDERING_MODES}, got {picture!r}"
        )
    for name, count in (("top", top), ("runs", runs)):
        if count is not None and count < 1:
            raise InputError(f"{name}= must be at least 1, got {count}")
    model_source = ModelSource(source, key=key, cipher=cipher, graph=graph, progress=progress)
    if model_source.kind is FileFormat.TFLITE and (dump or from_tensors or to_tensors):
        raise InputError("dump=, from_tensors= and to_tensors= require a MegEngine or ONNX model")
    with model_source.prefix_errors():
        model = intermediates.extract_by_labels(
            input_resolution.select_runnable_model(model_source, threads), from_tensors, to_tensors
        )
        model = embedded_tests.remove_assertions(model)
        model = input_resolution.apply_input_shapes(model, shapes, readings)
        session_options: dict[str, Any] = {
            "backend": backend,
            "threads": profile.resolve_thread_count(model_source, threads),
            "precision": precision,
            "device": device,
            "exact": exact,
        }
        is_timed = runs or profile_path is not None
        session = (Session if is_timed else SingleRunSession)(model, **session_options)
    spec = create_input_spec(model, inputs, shapes, preparation)
    ranker = postprocessing.ClassRanker(
        top, None if labels is None else read_class_names(labels).names
    )
    writes_image = images.get_suffix(output or "") in images.FORMATS
    if picture != "image" and not writes_image:
        raise InputError(f"picture={picture!r} requires output= to end in .png or .jpg")

    if spec.directories:
        from mgekit.api.run_directory import compute_digest, run_directory

        if dump or runs or profile_path is not None:
            raise InputError("dump=, runs= and profile_path= require one input, got a directory")
        numerics = session_options["precision"], session_options["exact"]
        options = graph, from_tensors, to_tensors, spec.preparation, picture, numerics
        settings = [repr((options, spec.shapes, readings)).encode()]
        if output and not prediction_files.has_prediction_suffix(output):
            settings += _iter_shared_content(model_source, spec)
        return run_directory(
            spec,
            output,
            session_options,
            resume=resume,
            settings_digest=compute_digest(settings),
            picture=picture,
            ranker=ranker,
            labels=labels,
            batch_size=batch_size,
            executor=executor,
            on_file=on_file,
        )

    if resume or executor != "local":
        argument = "resume=True" if resume else f"executor={executor!r}"
        raise InputError(f"{argument} requires a directory of inputs")
    if batch_size is not None:
        raise InputError("batch_size= requires a directory of inputs; otherwise use shapes=")
    spec.validate_single_run(writes_image)
    suffixes = (*postprocessing.OUTPUT_SUFFIXES, *prediction_files.SUFFIXES)
    if output is not None and images.get_suffix(output) not in suffixes:
        raise InputError(
            f"output= must end in .npz, .npy, .png or .jpg, or in .csv or .jsonl, got {output!r}"
        )
    if dump is not None and images.get_suffix(dump) != ".npz":
        raise InputError(f"dump= must end in .npz, got {dump!r}")
    targets = tuple(filter(None, (output, dump, profile_path)))
    input_protection.check_outputs(*targets)
    profile.validate_profile_path(profile_path)
    if len(set(map(os.path.realpath, targets))) < len(targets):
        raise InputError(f"output=, dump= and profile_path= must be different files, got {targets}")
    with model_source.prefix_errors():
        input_arrays = input_resolution.resolve_input_arrays(spec, model_source)
        outputs = input_resolution.run_with_image_hint(session, spec, input_arrays)
    default_k = postprocessing.DEFAULT_TOP_K if spec.image_size else 0
    top_classes = ranker.rank_classes(outputs[0], default_k, batch_size=1)
    results = Results(postprocessing.remove_padding(spec, outputs))
    results.names = model.output_names
    with files.group_writes():
        if output is not None and prediction_files.has_prediction_suffix(output):
            record = prediction_files.PredictionRecord(
                next(iter(spec.paths), ""), top_classes, dict(zip(results.names, results))
            )
            prediction_files.write_predictions(output, [record])
        elif output is not None:
            postprocessing.write_outputs(output, spec, outputs, picture)
        if dump is not None:
            _dump_intermediates(dump, model, input_arrays, session_options)
        operator_times = None
        if profile_path is not None:
            operator_times = profile.profile_operators(session, input_arrays, runs, profile_path)
    return RunReport(
        postprocessing.summarize_outputs(spec, outputs),
        top_classes,
        targets,
        operators=operator_times,
        timings=profile.measure_latency(session, input_arrays, runs, warmups) if runs else None,
        fallbacks=profile.report_fallbacks(session),
        _arrays=results,
    )


def _iter_shared_content(source: ModelSource, spec: InputSpec) -> Iterator[Any]:
    """Yield the bytes of the model, and of the inputs that all files of a directory share."""
    from mgekit.formats.weights import collect_weights

    if source.kind is None:
        yield pickle.dumps(source.model)
    else:
        yield files.read_bytes(source.content)
    # An ONNX model may store its weights in other files.
    weights = collect_weights(source.model) if source.imported else {}
    for name, array in [*weights.items(), *spec.arrays.items()]:
        yield from (repr((name, array.shape, array.dtype.name)).encode(), array.tobytes())


def _dump_intermediates(
    path: str, model: Model, input_arrays: dict[str, Array], session_options: dict[str, Any]
) -> None:
    variables, names = intermediates.list_intermediates(model), formatting.assign_var_labels(model)
    session = SingleRunSession(intermediates.expose_as_outputs(model, variables), **session_options)
    values = session.run(input_arrays)[len(model.outputs) :]
    arrays.write_npz(path, {names[var]: value for var, value in zip(variables, values)})
