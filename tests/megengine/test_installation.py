import importlib
import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest

import megengine_reference
import mgekit
import mgekit.megengine
from compat_fixture import compat_layer

pytestmark = pytest.mark.usefixtures(compat_layer.__name__)


def test_megengine_paths_resolve_to_compatibility_layer():
    import megengine
    import megengine.data.transform as T
    from megengine.core._imperative_rt.core2 import apply
    from megengine.module.batchnorm import _BatchNorm
    from megengine.quantization.quantize import quantize
    from megengine.tensor import Tensor
    from megengine.utils.module_stats import module_stats

    assert megengine is mgekit.megengine
    assert megengine.tensor is Tensor
    assert issubclass(megengine.module.BatchNorm2d, _BatchNorm)
    assert all(map(callable, [apply, quantize, module_stats, T.Compose]))
    assert megengine.distributed.functional.all_reduce_sum(3) == 3


def test_every_module_alias_is_importable():
    for path in mgekit.megengine.installation._MODULE_BY_ALIAS:
        assert importlib.import_module(f"megengine.{path}").__doc__


@pytest.mark.parametrize(
    "line",
    [
        "import megengine; megengine.functional.nn.nothing",
        "from megengine.functional.nn import nothing",
        "from megengine import nothing",
        "import megengine.module.nothing",
    ],
)
def test_missing_name_is_reported(line):
    with pytest.raises(
        (AttributeError, ImportError), match=r"compatibility layer.* has no megengine\S*nothing"
    ):
        exec(line)


def test_renamed_class_is_importable():
    from megengine.data.dataset import Dataset, MapDataset

    assert MapDataset is Dataset


def test_missing_name_gives_the_imported_module():
    with pytest.raises(ImportError, match=r"has no megengine\.dtr\.nothing"):
        exec("from megengine.dtr import nothing")


def test_install_does_not_replace_real_megengine(monkeypatch):
    monkeypatch.setitem(sys.modules, "megengine", types.ModuleType("megengine"))
    with pytest.raises(mgekit.InputError, match="imported already"):
        mgekit.megengine.install()


def test_hub_reports_cache_path_and_loads_from_it(tmp_path, monkeypatch):
    import megengine

    monkeypatch.setenv("MGE_HOME", str(tmp_path))
    build = megengine.hub.pretrained("https://example.invalid/w.pkl")(
        lambda: megengine.module.Linear(1, 1, bias=False)
    )
    with pytest.raises(mgekit.InputError, match=r"Fetch https://example\.invalid/w\.pkl") as caught:
        build(pretrained=True)
    (tmp_path / "serialized").mkdir()
    path = str(caught.value).split("save it as ")[1].split(". Or")[0]
    megengine.save({"weight": np.float32([[7]])}, path)
    assert build(pretrained=True).weight.item() == 7


def test_data_loader_batches_and_transforms():
    from megengine import data

    images = data.dataset.ArrayDataset(np.ones((3, 4, 4, 3), "uint8"), np.arange(3))
    T = data.transform
    transforms = T.Compose([T.CenterCrop(2), T.Normalize(3, 2), T.ToMode()])
    first, second = data.DataLoader(images, data.SequentialSampler(images, 2), transforms)
    assert (first[0].shape, first[0].max(), second[1].tolist()) == ((2, 3, 2, 2), -1, [2])


def test_load_round_trips_without_executing_code(tmp_path):
    import megengine

    path = tmp_path / "saved.pkl"
    megengine.save({"step": np.int64(3), "list": [megengine.Parameter([1.5]), "a", None]}, path)
    loaded = megengine.load(path)
    assert (loaded["step"], loaded["list"][0].item(), loaded["list"][1:]) == (3, 1.5, ["a", None])

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path.write_bytes(pickle.dumps({"x": DirectoryCreator()}))
    megengine.load(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.megengine
def test_saved_checkpoint_loads_in_megengine(tmp_path):
    import megengine

    megengine.save({"a": np.float32([2]), "b": megengine.Parameter([3.0])}, tmp_path / "saved.pkl")
    code = "import megengine as m; s = m.load('saved.pkl'); print((s['b'] * s['a']).item())"
    process = subprocess.run(
        [megengine_reference.PYTHON, "-c", code], cwd=tmp_path, capture_output=True, timeout=60
    )
    assert process.stdout.split()[-1:] == [b"6.0"], process.stderr


def test_jit_dump_accepts_other_input_shapes(tmp_path):
    import megengine

    @megengine.jit.trace(symbolic=True, capture_as_const=True)
    def scale_rows(x, *, gain):
        return x.reshape(x.shape[0], -1) * gain

    assert scale_rows(megengine.tensor(np.ones((1, 2, 2))), gain=2).tolist() == [[2] * 4]
    scale_rows.dump(str(tmp_path / "net.mge"), arg_names=["data"], output_names=["rows"])
    session = mgekit.Session(mgekit.load(tmp_path / "net.mge"))
    assert session.run({"data": np.ones((3, 2, 2), "float32")})["rows"].shape == (3, 4)


def test_module_entry_point_runs_script(tmp_path):
    (tmp_path / "beside.py").write_text("import megengine.functional as F")
    code = "import sys; from beside import F; print(F.arange(int(sys.argv[1])).sum().item())"
    (tmp_path / "demo.py").write_text(code)
    command = [sys.executable, "-m", "mgekit.megengine", tmp_path / "demo.py", "4"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "6.0\n"
