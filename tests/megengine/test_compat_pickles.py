"""Plain pickles of the compatibility layer's objects stay loadable. Never modify a golden file."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mgekit.megengine import Tensor

GOLDENS = sorted((Path(__file__).parents[1] / "golden").glob("compat_pickled.*.pkl"))
parametrize_goldens = pytest.mark.parametrize("path", GOLDENS, ids=lambda path: path.name)


@parametrize_goldens
def test_golden_pickle_loads_in_new_process(path):
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, path], check=True, timeout=120)


@parametrize_goldens
def test_pickled_modules_compute_their_recorded_outputs(path):
    for name, (module, inputs, expected) in pickle.loads(path.read_bytes())["modules"].items():
        outputs = module(*map(Tensor, inputs))
        actual = outputs[0] if isinstance(outputs, tuple) else outputs
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5, err_msg=name)


@parametrize_goldens
def test_pickled_loader_and_checkpoint_object_work(path):
    contents = pickle.loads(path.read_bytes())
    loader, expected_batches = contents["loader"]
    assert len(loader) == 2
    np.testing.assert_equal(list(loader), expected_batches)
    assert list(contents["loaded"].state_dict()) == ["bias", "weight"]
