import dataclasses
import inspect

import pytest

import mgekit
from mgekit import ops
from mgekit.api.convert import TARGET_FORMATS
from mgekit.api.convert.conversion_options import ConversionOptions

MODEL = mgekit.Model({"y": -ops.input("x", "float32", (2,))})


@pytest.mark.parametrize(
    "name", ["load", "save", "convert", "check", "diff", "summary", "profile", "quantize", "trace"]
)
def test_signature_is_inspectable(name):
    assert inspect.signature(getattr(mgekit, name)).parameters


def test_options_match_the_signature_and_the_formats():
    parameters = inspect.signature(mgekit.convert).parameters
    defaults = {field.name: field.default for field in dataclasses.fields(ConversionOptions)}
    assert defaults == {name: parameters[name].default for name in defaults}
    assert set(defaults) == {name for x in TARGET_FORMATS.values() for name in x.option_names}


def test_option_of_another_format_is_rejected(tmp_path):
    with pytest.raises(mgekit.InputError, match="opset= does not apply to a target in v2 format"):
        mgekit.convert(MODEL, tmp_path / "m.mge", opset=17)
    assert mgekit.convert(MODEL, tmp_path / "m.mge", opset=None, keep_var_name=None).ok


def test_progress_reaches_one_during_calibration(tmp_path):
    model = mgekit.Model(ops.input("x", "float32", (1, 2)) @ ops.constant([[1.0], [2.0]]))
    samples, fractions = [{"x": [[1.0, 2.0]]}] * 2, []
    mgekit.convert(model, tmp_path / "m.mge", quantize=samples, progress=fractions.append)
    assert fractions[:2] == [0.5, 1]
