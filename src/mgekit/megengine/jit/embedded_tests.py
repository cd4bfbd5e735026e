"""The test cases that `trace.dump(input_data=...)` embeds for `load_and_run`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mgekit import ops
from mgekit.dtypes import Array
from mgekit.errors import InputError
from mgekit.graph.model import Model
from mgekit.graph.nodes import Var
from mgekit.megengine.core.tensor.graph_nodes import create_session

_RANDOM_PATTERN = re.compile(r"#rand\(([^,]+),([^,]+)((?:,\s*\d+\s*)*)(,\s*\.\.\.\s*)?\)")


@dataclass(frozen=True)
class InputReader:
    """Reads `input_data`. The fields are the arguments of `dump` with the same names."""

    repeat: int
    resize_input: bool
    input_transform: str | None

    def read_cases(self, model: Model, input_data: Sequence[str]) -> list[dict[str, Array]]:
        """An item is "name:source;...", or "@" and a file that has one such item on each line."""
        specs = []
        for item in [input_data] if isinstance(input_data, str) else input_data:
            is_list = item.startswith("@")
            specs += Path(item[1:]).read_text("utf-8-sig").splitlines() if is_list else [item]
        cases = [self._read_case(model, spec.strip()) for spec in specs if spec.strip()]
        if not cases:
            raise InputError(f"input_data must have at least one test case, got {input_data!r}")
        return cases

    def _read_case(self, model: Model, spec: str) -> dict[str, Array]:
        inputs = {str(var.name): var for var in model.inputs}
        sources = dict(part.partition(":")[::2] for part in spec.split(";"))
        if sources.keys() != inputs.keys():
            if ";" in spec or not (spec.startswith("#") or len(inputs) == 1):
                raise InputError(f"input_data must name the inputs {list(inputs)}, got {spec!r}")
            sources = dict.fromkeys(inputs, spec)
        return {name: self._read_input(var, sources[name]) for name, var in inputs.items()}

    def _read_input(self, var: Var, source: str) -> Array:
        if source.startswith("#"):
            if self.resize_input or self.input_transform:
                raise InputError(f"resize_input and input_transform require a file, got {source!r}")
            return _generate_array(var, source).astype(var.dtype.storage)
        data = np.repeat(self._read_file(var, source), self.repeat, axis=0)
        if self.input_transform:  # an expression from the caller's own script
            data = eval(self.input_transform, {"data": data, "np": np})
        return np.asarray(data).astype(var.dtype.storage)

    def _read_file(self, var: Var, path: str) -> Array:
        content = Path(path).read_bytes()
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            if self.resize_input:
                raise InputError(f"resize_input requires an image, got the array {path}")
            return np.load(path)
        import cv2  # MegEngine decodes and resizes with it, so the pixels are the same

        image: Any = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
        shape: Any = (1, *var.dims) if var.ndim == 3 else var.dims
        if image is None or len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise InputError(f"{path} must be a .npy file, or an image that {var!r} can hold")
        is_planar = shape[1] in (1, 3)
        height, width, channel_count = (*shape[2:], shape[1]) if is_planar else shape[1:]
        if self.resize_input:
            image = cv2.resize(image, (width, height))
        if channel_count == 1:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)[..., None]
        image = image.transpose(2, 0, 1) if is_planar else image
        return np.asarray(image if var.ndim == 3 else image[None])


def _generate_array(var: Var, source: str) -> Array:
    if not (match := _RANDOM_PATTERN.fullmatch(source)):
        raise InputError(f"expected '#rand(min, max)' or '#rand(min, max, dims)', got {source!r}")
    low, high, dims, ellipsis = match.groups()
    shape: list[Any] = [int(dim) for dim in dims.split(",")[1:]]
    if ellipsis or not shape:
        shape += var.dims[len(shape) :]
    return np.random.uniform(float(low), float(high), shape)


def add_expected_outputs(model: Model, cases: list[dict[str, Array]]) -> None:
    """Add the outputs of `model` to each case, as the inputs that `add_assertions` creates."""
    session = create_session(model)
    for case in cases:
        case |= {f"{name}:expect": x for name, x in zip(model.output_names, session.run(case))}


def add_assertions(model: Model, case: dict[str, Array], maxerr: float, verbose: bool) -> Model:
    outputs = {}
    for name, var in zip(model.output_names, model.outputs):
        expected = ops.input(
            f"{name}:expect", var.dtype, var.dims if var.is_static else case[f"{name}:expect"].shape
        )
        outputs[name] = ops.assert_equal(expected, var, maxerr, verbose=verbose)
    return Model(outputs)
