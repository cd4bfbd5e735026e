"""Files written by mgekit releases. They must remain loadable: add files, and never modify one."""

from pathlib import Path

import numpy as np
import pytest

import mgekit
from dumps import FORMATS
from harness import run

GOLDEN = Path(__file__).parents[2] / "golden"
FEEDS = {"x": np.float32([[1, 2]])}


def load_reversed_bytes(data, dtype, shape):
    return np.frombuffer(data[::-1], dtype).reshape(shape)


def assert_golden_model(model):
    assert model.output_names == ("y", "again", "nibbles", "output3")
    assert model.outputs[0] is model.outputs[1] is model.var("inner")
    assert model.metadata.user_info == b"\x80\x04N."
    expected = [[[8, 9]], [[8, 9]], [-8, 0, 7], [[-1, -2]]]
    assert [array.tolist() for array in run(model, FEEDS)] == expected


@pytest.mark.parametrize("format", FORMATS)
def test_unwrapped_file_loads(format):
    assert_golden_model(mgekit.load(GOLDEN / f"plain.{format}.mge"))


@pytest.mark.parametrize("format", ["v1", "v2"])
def test_encoded_values_require_loader(format):
    path = GOLDEN / f"encoded.{format}.mge"
    assert_golden_model(mgekit.load(path, tensor_value_loader=load_reversed_bytes))
    with pytest.raises(mgekit.FormatError, match="tensor_value_loader"):
        mgekit.load(path)


def test_wrapped_file_loads():
    first, second = mgekit.load_all(GOLDEN / "wrapped.mge")
    assert_golden_model(first)
    assert_golden_model(second)
    assert mgekit.load_tests(GOLDEN / "wrapped.mge")[0]["x"].tolist() == [[1, 2]]
