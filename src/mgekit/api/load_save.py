"""Loading and saving: the file formats, with the graph transforms that they require."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mgekit.api.report import Report
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.formats import files
from mgekit.formats.detection import CONTAINERS, is_traced_module_pickle
from mgekit.formats.files import Source, Target
from mgekit.formats.mapped import MappedFile, check_files, detach_view
from mgekit.formats.mge.codec.context import (
    DumpConfig,
    LoaderMaker,
    TensorModifier,
    ValueDumper,
    ValueLoader,
)
from mgekit.formats.mge.package import ciphers
from mgekit.formats.mge.package.modelfile import ModelFile
from mgekit.formats.mge.wire.records import Dump
from mgekit.formats.mge.wire.values import LazyBytes
from mgekit.graph.formatting import format_byte_size, pluralize
from mgekit.graph.model import Model
from mgekit.transforms.edit import DeviceMapper

#: The suffixes of formats that `save` does not write.
_OTHER_SUFFIXES = (".onnx", ".tflite", ".py", ".npz", ".safetensors", ".pkl", ".pt", ".pth", ".tm")


def load(
    source: Source,
    *,
    key: bytes | None = None,
    cipher: str | None = None,
    tensor_value_loader: ValueLoader | None = None,
    opr_loader_maker: LoaderMaker | None = None,
    comp_node_mapper: DeviceMapper | None = None,
    const_var_shape: bool = False,
    tensor_modifier: TensorModifier | None = None,
    user_data: Any = None,
    progress: Callable[[float], object] | None = None,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    integer: bool = False,
) -> Model:
    """Load the first graph of a file in any wrapper, or the graph of a TracedModule.

    Args:
        source: A path, bytes or a binary file.
        key: The key of an encrypted file, in place of Lite's default one.
        cipher: Lite's name for the cipher. Only a bare encrypted file needs it.
        tensor_value_loader: `hook(data, dtype, shape)` decodes each stored value, or returns None
            to skip it.
        opr_loader_maker: `hook(id)` returns the loader of a dynamic operator, or None to keep the
            operator opaque.
        comp_node_mapper: A dict or a function that maps each device in the file to another,
            as in `{"gpu0": "cpu0"}`.
        const_var_shape: Whether the inputs accept only the shapes that they were loaded with.
        tensor_modifier: `hook(name, has_value, array)` returns a replacement array, or None to
            keep the tensor. For an input with no value, only the shape and dtype count.
        user_data: An object that each operator's `load` receives in its context.
        progress: Called with the completed fraction of a slow decryption, up to 1.
        functions: For a TracedModule, the wrapped functions and registered classes that it only
            names, by name.
        integer: Whether a TracedModule's QAT layers become integer ones.

    Raises:
        FormatError: The file is corrupt, or has another format.
        UnsupportedError: The file is valid, but unsupported, or exceeds one of mgekit's limits.
    """
    data = files.map_bytes(source)
    with files.prefix_errors(source):
        if is_traced_module_pickle(data):
            from mgekit.megengine.traced_module.tm_reader import load_model

            if comp_node_mapper or const_var_shape or tensor_modifier or tensor_value_loader:
                raise InputError("a TracedModule accepts only the options functions= and integer=")
            return load_model(detach_view(data), functions, integer)
        if integer:
            raise InputError("integer=True requires a TracedModule with QAT layers; use quantize")
    return ModelFile(
        source,
        data=data,
        key=key,
        cipher=cipher,
        tensor_value_loader=tensor_value_loader,
        opr_loader_maker=opr_loader_maker,
        comp_node_mapper=comp_node_mapper,
        const_var_shape=const_var_shape,
        tensor_modifier=tensor_modifier,
        user_data=user_data,
        progress=progress,
    ).model


def load_all(source: Source, **options: Any) -> list[Model]:
    """Load every graph of a file: the first, and those appended to it.

    Args:
        source: A path, bytes or a binary file.
        **options: Those of `load`.
    """
    options.setdefault("opr_loader_maker", None)
    return ModelFile(source, **options).load_models()


def load_tests(source: Source, **options: Any) -> list[dict[str, Array]]:
    """Load the inputs of each test case embedded in a file, by name.

    Args:
        source: A path, bytes or a binary file.
        **options: Those of `load`.
    """
    return ModelFile(source, **options).load_tests()


class SaveReport(Report):
    """The result of `save`. For several models, the counts and names cover all of them.

    Attributes:
        operators: The number of stored operators.
        total_bytes: The size of the file.
        tensor_bytes: The size of the stored values.
        content_hash: A 64-bit hash of the graph and its values. For one model in v0 or v1,
            it is the hash that the file stores.
        inputs: The names of the inputs.
        outputs: The names of the outputs.
        params: The stored names of the parameters.
    """

    operators: int
    total_bytes: int
    tensor_bytes: int
    content_hash: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: tuple[str, ...]

    def _format_lines(self) -> Iterator[str]:
        yield (
            f"{pluralize(self.operators, 'operator')} in "
            f"{format_byte_size(self.total_bytes)}, of which "
            f"{format_byte_size(self.tensor_bytes)} are values; hash {self.content_hash:#018x}"
        )


def save(
    model: Model | Sequence[Model],
    target: Target,
    *,
    format: str = "v2",
    tensor_value_dumper: ValueDumper | None = None,
    keep_var_name: int = 2,
    keep_opr_name: bool = True,
    keep_param_name: bool = True,
    keep_opr_priority: bool = True,
    compatible: bool = False,
    compat_older_version: str | None = None,
    unroll: bool = False,
    tests: Sequence[Mapping[str, Any]] | None = None,
    package: bool | Mapping[str, Any] = False,
    cipher: str | None = None,
    key: bytes | None = None,
    user_data: Any = None,
    progress: Callable[[float], object] | None = None,
) -> SaveReport:
    """Write a file for MegEngine to load. After any error, an existing `target` is unchanged.

    Args:
        model: A model, or several to write consecutively.
        target: A path or a binary file.
        format: The container: "v2", "v1" or "v0".
        tensor_value_dumper: `hook(array, operator)` returns the bytes to store for each value.
        keep_var_name: 2 keeps every variable's name, 1 the outputs', and 0 only the inputs'.
        keep_opr_name: Whether operators keep their names.
        keep_param_name: Whether the tensors of parameters keep their names.
        keep_opr_priority: Whether operators keep their priorities.
        compatible: Whether newer operators are rewritten into older ones.
        compat_older_version: "8.14" writes for that runtime, whatever `format` says.
        unroll: Whether each Loop is unrolled, since only mgekit can load a Loop.
        tests: Dicts of inputs to embed as test cases.
        package: Whether to make a Lite package. A dict is also its JSON info.
        cipher: Lite's name for a cipher to encrypt with.
        key: A key in place of Lite's default one.
        user_data: An object that each operator's `dump` receives in its context.
        progress: Called with the completed fraction of a slow encryption, up to 1.

    Returns:
        A result with `operators`, `total_bytes`, `tensor_bytes`, `content_hash`, `inputs`,
        `outputs` and `params`.

    Raises:
        UnsupportedError: The model contains an operator or a value that cannot be serialized.
    """
    import xxhash

    from mgekit.formats.mge.package import wrappers

    if compat_older_version not in (None, "", "8.14"):
        raise InputError(
            f"compat_older_version must be '8.14' or None, got {compat_older_version!r}"
        )
    if format not in CONTAINERS.values():
        raise InputError(f"format must be 'v2', 'v1' or 'v0', got {format!r}")
    if keep_var_name not in (0, 1, 2):
        raise InputError(f"keep_var_name must be 0, 1 or 2, got {keep_var_name!r}")
    cipher = cipher or ciphers.NONE
    if key is not None and cipher == ciphers.NONE:
        raise InputError("key= requires a cipher, such as cipher='AES_default'")
    ciphers.validate_key(cipher, key)
    if isinstance(target, str | os.PathLike) and str(target).lower().endswith(_OTHER_SUFFIXES):
        message = "save writes a MegEngine graph, whatever the suffix; see mgekit.convert"
        warnings.warn(f"{files.get_display_name(target)}: {message}", stacklevel=2)
    if compat_older_version:
        format, compatible = "v0", True
    models, mapped_files = _legalize_models(model, unroll, compatible)
    name_options = (
        keep_var_name,
        bool(keep_opr_name),
        bool(keep_param_name),
        bool(keep_opr_priority),
    )
    config = DumpConfig(
        format, *name_options, compat_older_version or None, tensor_value_dumper, user_data
    )
    digest = xxhash.xxh3_64()

    def iter_hashed_chunks() -> Iterator[Any]:
        for chunk in graphs.chunks():
            digest.update(chunk)
            yield chunk

    with contextlib.ExitStack() as stack:
        file = stack.enter_context(files.atomic_write(target, named=False))
        spool = None
        if tensor_value_dumper:
            import tempfile

            spool = stack.enter_context(tempfile.TemporaryFile())
        test_cases = None if tests is None else list(tests)
        dumps, graphs = wrappers.dump_graphs(models, test_cases, config, spool)
        content = LazyBytes(graphs.size, iter_hashed_chunks)
        if isinstance(package, Mapping) or package:
            info = package if isinstance(package, Mapping) else {}
            content = wrappers.build_package(content, info, cipher, key, progress)
        else:
            content = wrappers.encrypt_content(content, cipher, key, progress)
        for chunk in content.chunks():
            files.write_all(file, chunk)
        for mapped_file in mapped_files:  # the values were streamed from them
            mapped_file.check()
    all_dumps = _flatten_dumps(dumps)
    return SaveReport(
        sum(len(dump.records) for dump in all_dumps),
        content.size,
        sum(dump.value_bytes for dump in all_dumps),
        (len(dumps) == 1 and dumps[0].hash) or digest.intdigest(),
        tuple(str(var.name) for item in models for var in item.inputs),
        tuple(name for item in models for name in item.output_names),
        tuple(name for dump in all_dumps for name in dump.param_names),
    )


def _legalize_models(
    model: Model | Sequence[Model], unroll: bool, compatible: bool
) -> tuple[list[Model], set[MappedFile]]:
    """Return the models to store, and the mapped files that contain their values."""
    from mgekit.transforms.legalize import legalize_for_saving

    models = list(model) if isinstance(model, list | tuple) else [model]
    legalized = [item for item in models if isinstance(item, Model)]
    if not models or len(legalized) != len(models):
        raise InputError(f"model must be a Model or a list of them, got {type(model).__name__}")
    mapped_files = {file for item in legalized for file in check_files(item)}
    legalized = [legalize_for_saving(item, unroll) for item in legalized]
    if compatible:
        from mgekit.transforms.runtime_downgrade import downgrade_for_older_runtimes

        legalized = [downgrade_for_older_runtimes(item) for item in legalized]
    return legalized, mapped_files


def _flatten_dumps(dumps: list[Dump]) -> list[Dump]:
    return [descendant for dump in dumps for descendant in (dump, *_flatten_dumps(dump.nested))]
