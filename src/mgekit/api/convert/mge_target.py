"""The `.mge` target, in any container and wrapper."""

from collections.abc import Sequence
from typing import IO

from mgekit.api.convert import content_loss, conversion_steps, dump_repair, shape_overrides
from mgekit.api.convert.conversion_state import Conversion
from mgekit.api.load_save import save
from mgekit.data.input_spec import quote_names, resolve_shapes
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats.detection import FileFormat
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.graph.model import Model
from mgekit.transforms.edit import remap_devices
from mgekit.verification import conversion_check, embedded_tests, graph_matching, reference_runner
from mgekit.verification.onnx_runner import OnnxRunner

OPTION_NAMES = (
    "compatible",
    "compat_older_version",
    "unroll",
    "keep_var_name",
    "strip",
    "tests",
    "package",
    "encrypt",
    "encrypt_key",
    "map_device",
)
STRIP_CHOICES = ("opr-name", "param-name", "opr-priority")
TESTS_CHOICES = ("keep", "drop", "add")


def write_mge(conversion: Conversion) -> None:
    source, options = conversion.source, conversion.options
    if options.tests not in TESTS_CHOICES:
        raise InputError(
            f"tests= must be one of {quote_names(TESTS_CHOICES)}, got {options.tests!r}"
        )
    if not set(options.strip) <= set(STRIP_CHOICES):
        raise InputError(
            f"strip= must be a list of values among {quote_names(STRIP_CHOICES)}, "
            f"got {options.strip!r}"
        )
    is_edited = conversion.extracts_subgraph or bool(conversion_steps.select_steps(options))

    # A result that has the inputs and outputs of an ONNX source is compared with that directly.
    onnx_source = None
    if source.kind is FileFormat.ONNX and not is_edited:
        with source.prefix_errors():
            onnx_source = OnnxRunner.from_file(source.content)
            source.shapes = resolve_shapes(list(onnx_source.inputs), options.shapes)
    model, file = conversion.load_model(), source.file
    if onnx_source is None:
        conversion_steps.check_onnx_import(conversion, model)

    # Embedded tests and appended graphs are valid only with the unmodified first graph.
    is_unmodified = not (is_edited or options.shapes or source.graph)
    keeps_tests = is_unmodified and options.tests == "keep"
    drops_tests = not keeps_tests and options.tests != "drop"
    omitted = content_loss.list_omitted_graph_content(conversion, drops_tests, not is_unmodified)
    content_loss.report_omitted_content(conversion, omitted)
    test_cases = file.load_tests() if file and keeps_tests else []
    appended_models = [
        dump_repair.repair_dump(conversion, appended, f"graph {index}: ")
        for index, appended in enumerate(source.models[1:] if is_unmodified else [], 1)
    ]
    if not keeps_tests:
        model = conversion.extract_subgraph(model)
    stored_model, model = model, dump_repair.repair_dump(conversion, model)
    if onnx_source is not None and model is not stored_model:  # it no longer equals the source
        conversion_steps.check_onnx_import(conversion, stored_model)
        onnx_source = None
    elif onnx_source is None:
        model, _ = shape_overrides.apply_shapes(conversion, model, allow_dynamic=False)
        model = conversion_steps.apply_steps(conversion, model, {})
    if options.tests == "add":
        test_cases = [_create_test_case(conversion, model)]
        model = embedded_tests.add_assertions(model)
    models = [model, *appended_models]
    if options.map_device:
        models = [remap_devices(model, options.map_device) for model in models]
    has_loop = any(op.type == "Loop" for model in models for op in model.operators)
    if has_loop and not options.unroll:
        conversion.notes.append(
            "The model has a loop, which is saved in mgekit's Loop extension. MegEngine cannot "
            "load that; unroll=True avoids it if the trip count is constant."
        )

    with conversion.open_output(conversion.target) as output, source.prefix_errors():
        _save_models(conversion, models, test_cases, output)
        if conversion.check:
            output.flush()
            results = ModelFile(
                output.name,
                key=options.encrypt_key,
                cipher=options.encrypt,
                warn=False,
                progress=conversion.progress,
            ).load_models()
            for index, (model, result) in enumerate(zip(models, results, strict=True)):
                # The caller's inputs are for the first graph.
                state = conversion.override_options(inputs=None) if index else conversion
                _verify_model(state, model, result, onnx_source)


def _create_test_case(conversion: Conversion, model: Model) -> dict[str, Array]:
    arrays = conversion.create_check_inputs(model, {}).arrays
    with conversion.source.prefix_errors():
        outputs = zip(model.output_names, reference_runner.run_reference(model, arrays))
    return arrays | {name + embedded_tests.EXPECT_SUFFIX: array for name, array in outputs}


def _save_models(
    conversion: Conversion,
    models: Sequence[Model],
    test_cases: list[dict[str, Array]],
    output: IO[bytes],
) -> None:
    options, file = conversion.options, conversion.source.file
    package = options.package
    if package is True and file and file.package:
        if file.info_warning:
            raise InputError(
                "package=True keeps the source's package info, but that cannot be decrypted or "
                "parsed; pass its key="
            )
        package = {"name": file.package.name or "model", **(file.package.info or {})}
    save(
        models,
        output,
        format=conversion.format,
        compatible=options.compatible,
        keep_var_name=options.keep_var_name,
        keep_opr_name="opr-name" not in options.strip,
        keep_param_name="param-name" not in options.strip,
        keep_opr_priority="opr-priority" not in options.strip,
        compat_older_version=options.compat_older_version,
        progress=conversion.progress,
        unroll=options.unroll,
        tests=test_cases or None,
        package=package,
        cipher=options.encrypt,
        key=options.encrypt_key,
    )


def _verify_model(
    conversion: Conversion, model: Model, result: Model, onnx_source: OnnxRunner | None
) -> None:
    if onnx_source is None and graph_matching.are_identical(model, result):
        conversion.notes.append("Checked: the result loads as the same operators and weights")
        return
    model, result = map(embedded_tests.remove_assertions, (model, result))
    if onnx_source is None:
        conversion.run_check(conversion_check.create_transform_check(model, result), {})
    else:
        conversion.run_check(
            conversion_check.create_import_check(onnx_source, result),
            onnx_source.input_shapes,
            conversion.create_check_inputs(model, {}),
        )
