"""Convert real pretrained models, and compare ONNX Runtime, mgekit and MegEngine at two shapes.

    python scripts/check_pretrained.py minilm      # needs huggingface_hub
    python scripts/check_pretrained.py resnet18    # needs torch, timm and onnxscript too

The models are downloaded from Hugging Face. MEGENGINE_PYTHON names an interpreter that has
MegEngine 1.13.0; without it, pass --without-megengine.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

import mgekit
from mgekit.runtime.backends.onnxruntime.backend import onnxruntime  # with its telemetry off

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import megengine_reference

TOLERANCE = 1e-4


def download_minilm(directory, random):
    from huggingface_hub import hf_hub_download

    def generate_sentences(count, length):
        lengths = np.linspace(length, length // 2, count).reshape(-1, 1)
        mask = (np.arange(length) < lengths).astype(np.int64)
        ids = random.integers(1000, 30000, (count, length)) * mask
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return path, [generate_sentences(1, 9), generate_sentences(3, 40)]


def download_resnet18(directory, random):
    import timm
    import torch

    path = directory / "resnet18.onnx"
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    dynamic_axes = {0: "batch", 2: "height", 3: "width"}
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(
        network, example, path, input_names=["image"], dynamic_shapes=(dynamic_axes,), verbose=False
    )
    shapes = (1, 3, 224, 224), (2, 3, 160, 192)
    return path, [{"image": random.standard_normal(shape, np.float32)} for shape in shapes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["minilm", "resnet18"])
    parser.add_argument("--without-megengine", action="store_true")
    args = parser.parse_args()
    if not megengine_reference.PYTHON and not args.without_megengine:
        parser.error("set MEGENGINE_PYTHON, or pass --without-megengine")

    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        download_model = download_minilm if args.model == "minilm" else download_resnet18
        path, samples = download_model(Path(scratch), np.random.default_rng(0))
        converted = Path(scratch) / "model.mge"
        mgekit.save(mgekit.from_onnx(path), converted)
        model = mgekit.load(converted.read_bytes())
        print(f"{args.model}: {len(model.operators)} operators")
        source, session = onnxruntime.InferenceSession(path), mgekit.Session(model)
        for sample in samples:
            feeds = {var.name: sample[var.name].astype(var.dtype) for var in model.inputs}
            outputs_by_runtime = {"mgekit": session.run(feeds)}
            if not args.without_megengine:
                (outputs_by_runtime["MegEngine"],) = megengine_reference.run_in_megengine(
                    [(model, feeds)]
                )
            (expected,) = source.run(None, sample)
            for runtime, outputs in outputs_by_runtime.items():
                if isinstance(outputs, str) or outputs[0].shape != expected.shape:
                    sys.exit(
                        f"expected shape {expected.shape} from {runtime}, got {outputs!s:.400}"
                    )
                error = np.abs(outputs[0] - expected).max()
                passed = passed and error <= TOLERANCE
                shape = next(iter(sample.values())).shape
                print(f"  {shape}: {runtime} is within {error:.1e} of ONNX Runtime")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
