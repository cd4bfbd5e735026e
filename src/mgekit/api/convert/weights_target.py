"""The targets that store weights and no graph."""

from mgekit.api.convert import content_loss
from mgekit.api.convert.conversion_state import Conversion
from mgekit.errors import InputError, RunError
from mgekit.formats import weights as checkpoint
from mgekit.formats.detection import FileFormat
from mgekit.formats.weights.entries import get_quantized_dtype
from mgekit.formats.weights.pytorch import convert_shapes
from mgekit.graph.formatting import pluralize
from mgekit.verification.metrics import compute_error_stats


def write_weights(conversion: Conversion) -> None:
    source, options = conversion.source, conversion.options
    if conversion.is_in_place and not source.is_weights:
        content_loss.report_omitted_content(conversion, ["graph"])
    is_checkpoint = source.kind in (*checkpoint.WEIGHT_FORMATS, FileFormat.PYTORCH)
    if not is_checkpoint or (source.is_traced and conversion.extracts_subgraph):
        if options.within is not None:
            raise InputError(f"{source.name}: within= requires a checkpoint, but this is a graph")
        weights = checkpoint.collect_weights(conversion.extract_subgraph(source.model))
    elif conversion.extracts_subgraph or source.graph:
        raise InputError(
            f"{source.name}: from_tensors=, to_tensors= and graph= require a graph, but this is a "
            "checkpoint"
        )
    else:
        weights = checkpoint.load_weights(source.content, within=options.within)
    if framework := options.weight_shapes:
        original, weights = weights, convert_shapes(weights, framework)
        count = sum(array.shape != original[key].shape for key, array in weights.items())
        conversion.notes.append(f"Reshaped {pluralize(count, 'array')} for {framework}")
    if conversion.format == "npz" and any(map(get_quantized_dtype, weights.values())):
        content_loss.report_omitted_content(conversion, ["quantization scales"])
    with conversion.open_output(conversion.target) as output, source.prefix_errors():
        checkpoint.save_weights(weights, output, format=conversion.format)
        output.flush()
        if conversion.is_in_place:
            omitted = content_loss.list_omitted_weights_content(conversion.target, output.name)
            content_loss.report_omitted_content(conversion, omitted)
        if conversion.check:
            stored = dict(checkpoint.read_weight_tree(output.name).iter_arrays())
            for key, array in weights.items():
                if key not in stored or not compute_error_stats(array, stored[key]).is_exact:
                    raise RunError(f"nothing was written: array {key!r} differs when read back")
            count_text = pluralize(len(weights), "array")
            conversion.notes.append(f"Checked: {count_text} read back the same")
