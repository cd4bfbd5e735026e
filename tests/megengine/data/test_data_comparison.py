"""`megengine.data` returns what real MegEngine does for the same seeds and files."""

import os
import pickle
import subprocess

import numpy as np
import pytest

import data_cases
import megengine_reference
from compat_fixture import compat_layer  # noqa: F401

#: OpenCV 5 and MegEngine's OpenCV 4 round differently when they resize a float32 image.
FLOAT_PIXEL_ULP = np.spacing(np.float32(255))


def find_mismatches(actual, expected, path):
    if type(actual) is not type(expected):
        yield f"{path}: {type(actual)} instead of {type(expected)}"
    elif isinstance(expected, np.ndarray):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            yield f"{path}: {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        elif not np.allclose(actual, expected, 0, FLOAT_PIXEL_ULP if actual.ndim == 3 else 0):
            yield f"{path}: differs by {np.abs(actual.astype(float) - expected).max()}"
    elif isinstance(expected, dict | list | tuple) and len(actual) == len(expected):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from find_mismatches(actual[key], expected[key], f"{path}[{key}]")
    elif actual != expected:
        yield f"{path}: {actual} instead of {expected}"


@pytest.mark.megengine
@pytest.mark.usefixtures("compat_layer")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_results_equal_those_of_megengine(tmp_path):
    pytest.importorskip("cv2")
    data_cases.create_dataset_files(tmp_path)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [megengine_reference.PYTHON, data_cases.__file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=300)
    expected = pickle.loads((tmp_path / "expected.pkl").read_bytes())
    mismatches = list(find_mismatches(data_cases.run_cases(tmp_path), expected, ""))
    assert not mismatches, "\n".join(mismatches)
