"""No parameter of the compatibility layer is ignored, except those that are listed here."""

import re
from pathlib import Path

import pytest

import mgekit.megengine
from megengine_api_parameters import find_unused_parameters

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "megengine-api.md"

#: By MegEngine's definition, these cannot change a result.
HINTS = {
    "core.autodiff.grad:Grad": "name",
    "core.ops.builtin:MatrixMul": "dimA dimB strategy workspace_limit",
    "core.tensor.callback_nodes:VirtualDepNode": "device",
    "core.tensor.megbrain_graph:modify_opr_algo_strategy_inplace": "dest_vars",
    "core.tensor.utils:subgraph_fn": "gopt_level interpret jit_fusion",
    "data.dataset.vision.cifar:CIFAR10": "download timeout",
    "data.dataset.vision.mnist:MNIST": "download",
    "device:get_allocated_memory": "device",
    "device:get_mem_status_bytes": "device",
    "device:reset_max_memory_stats": "device",
    "device:set_prealloc_config": "device_type",
    "distributed.functional:remote_recv": "inp",
    "distributed.helper:AllreduceCallback.__call__": "param",
    "functional.math:topk": "no_sort",
    "functional.quantized:batch_conv_bias_activation": "compute_mode",
    "functional.quantized:conv_bias_activation": "compute_mode",
    "functional.quantized:conv_transpose2d": "compute_mode",
    "jit.tracing:trace": "dtr_config graph_opt_config opt_level profiling "
    "sublinear_memory_config symbolic without_host",
    "tensor:Tensor": "is_const no_cache",
    "tensor:Tensor.to": "_borrow",
    "traced_module:register_as_builtin": "mod_cls",
    "utils.profiler:Profiler": "format formats options with_backtrace with_scopes",
}
#: MegEngine 1.13 ignores these too, at least on a CPU.
IGNORED_BY_MEGENGINE = {
    "module.linear:MultiHeadAttention": "attn_dropout out_dropout",
    "module.quantized:BatchMatMulActivation": "nonlinear_mode",
    "module.quantized:Conv2d": "kwargs",
    "module.quantized:ConvTranspose2d": "kwargs",
    "quantization.fake_quant:LSQ": "kwargs",
    "quantization.fake_quant:LSQ.fake_quant_forward": "qparams",
    "quantization.fake_quant:QuantizerBase": "kwargs",
    "quantization.fake_quant:TQT": "kwargs",
    "quantization.fake_quant:TQT.fake_quant_forward": "qparams",
    "quantization.fake_quant:_FakeQuantize.normal_forward": "qparams",
    "utils.module_stats:register_receptive_field": "modules",
    **{
        f"quantization.observer:{prefix}Observer": "kwargs"
        for prefix in ("", "ExponentialMovingAverage", "Histogram", "MinMax", "Passive")
    },
    **{
        f"functional.loss:{name}": "reduction"  # a decorator implements the keyword form
        for name in "binary_cross_entropy cross_entropy hinge_loss l1_loss square_loss".split()  # noqa: SIM905
    },
}
#: Abstract methods, and methods that implement an internal interface.
INTERFACE_METHODS = {
    "installation:_MegEngineFinder.create_module": "spec",
    "installation:_MegEngineFinder.find_spec": "target",
    "jit.capture:_ModuleNameRecording.name_result": "path result start_serial",
    "module.module:Module.forward": "inputs kwargs",
    "traced_module.call_interpreter:MissingCall.dtypes": "inputs",
    "traced_module.call_interpreter:MissingCall.shapes": "inputs",
}

EXAMPLE_SOURCE = """
def scale(x, factor, unread, device):
    as_device(device)
    return x * factor

class Base:
    def forward(self, x):
        return x + self.offset

class Layer(Base):
    def __init__(self, offset, stored, displayed):
        self.offset, self.stored = offset, stored
        self.displayed = displayed

    def __repr__(self):
        return str(self.displayed)

class Unrelated:
    def get_stored(self):
        return self.stored
"""


def test_scan_finds_unread_stored_and_validated_parameters(tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLE_SOURCE)
    expected = "scale(unread)", "scale(device)", "Layer(stored)", "Layer(displayed)"
    assert find_unused_parameters(tmp_path) == {f"example:{name}" for name in expected}


def test_only_listed_parameters_are_unused():
    expected = {
        f"{function}({name})"
        for function, names in (HINTS | IGNORED_BY_MEGENGINE | INTERFACE_METHODS).items()
        for name in names.split()
    }
    assert find_unused_parameters(Path(mgekit.megengine.__file__).parent) == expected


def test_manual_lists_the_unused_parameters():
    section = MANUAL.read_text("utf-8").split("## Arguments without effect")[1].split("\n## ")[0]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", section))))
    assert set(" ".join((HINTS | IGNORED_BY_MEGENGINE).values()).split()) <= documented


def test_causal_attention_requires_a_mask():
    x = mgekit.megengine.functional.ones((1, 3, 4))
    layer = mgekit.megengine.module.MultiHeadAttention(4, 2)
    with pytest.raises(mgekit.MgekitError, match=r"is_causal=True requires .* attn_mask"):
        layer(x, x, x, is_causal=True)
