"""Compare published MegEngine repositories on the compatibility layer and on real MegEngine.

    MEGENGINE_PYTHON=... python scripts/compare_repositories.py CLONES [NAME ...]

CLONES is a directory with a clone of each repository, as listed in docs/how-to/trace-source.md.
This runs their model definitions, so both interpreters need the packages that those import.
MegEngine builds each network and runs it on a seeded input. The compatibility layer then loads the
same weights, and its eager outputs and those of its ONNX export are compared with MegEngine's.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np

TOLERANCE = 1e-3
IMAGE = (1, 3, 64, 64)
POSE = np.float32([[1, 0, 0, 0, 0, 0, 0]])


def create_case(code, inputs, weights=None, exports=True):
    """`code` defines `net`, and optionally `run`. A tuple in `inputs` is a random input's shape."""
    return SimpleNamespace(code=code, inputs=inputs, weights=weights, exports=exports)


CASES = {
    "Models": create_case(
        "from official.vision.classification.resnet.model import resnet18; net = resnet18()",
        {"x": (1, 3, 224, 224)},
    ),
    "Models/shufflenet": create_case(
        "from official.vision.classification.shufflenet.model import ShuffleNetV2\n"
        "net = ShuffleNetV2(model_size='0.5x')",
        {"x": (1, 3, 224, 224)},
    ),
    "Models/deeplab": create_case(
        "from official.vision.segmentation.models import DeepLabV3Plus\n"
        "net = DeepLabV3Plus(Options(num_classes=21, backbone='resnet50', "
        "backbone_pretrained=False))",
        {"x": IMAGE},
    ),
    "Models/bert": create_case(
        "from official.nlp.bert.model import BertConfig, BertModel\n"
        "net = BertModel(BertConfig(100, 64, 2, 4, 128))",
        {
            "input_ids": np.int32([[5, 9, 33, 70, 2, 0]]),
            "token_type_ids": np.int32([[0, 0, 0, 1, 1, 1]]),
            "attention_mask": np.int32([[1, 1, 1, 1, 1, 0]]),
        },
    ),
    "Models/retinanet": create_case(
        "from official.vision.detection.models import RetinaNet, RetinaNetConfig\n"
        "cfg = RetinaNetConfig(); cfg.backbone_pretrained = False; net = RetinaNet(cfg)",
        {"image": (1, 3, 128, 128), "im_info": np.float32([[128, 128, 128, 128, 0]])},
    ),
    "Models/faster_rcnn": create_case(
        "from official.vision.detection.models import FasterRCNN, FasterRCNNConfig\n"
        "cfg = FasterRCNNConfig(); cfg.backbone_pretrained = False; cfg.backbone = 'resnet18'\n"
        "cfg.fpn_in_channels = [64, 128, 256, 512]; cfg.test_post_nms_top_n = 20\n"
        "net = FasterRCNN(cfg)",
        {"image": (1, 3, 64, 64), "im_info": np.float32([[64, 64, 64, 64, 0]])},
    ),
    "PMRID": create_case(
        "from models.net_mge import Network; net = Network()",
        {"inp": (1, 4, 64, 64)},
        weights="models/mge_pretrained.ckp",
    ),
    "NBNet": create_case("from model import UNetD; net = UNetD(3)", {"x1": IMAGE}),
    "YOLOX": create_case(
        "from yolox.models import YOLOPAFPN, YOLOX, YOLOXHead\n"
        "net = YOLOX(YOLOPAFPN(depth=0.33, width=0.5), YOLOXHead(80, width=0.5))",
        {"x": IMAGE},
    ),
    "ECCV2022-RIFE": create_case(
        "from model.IFNet import IFNet; net = IFNet()", {"x": (1, 6, 64, 64)}
    ),
    "swin-transformer": create_case(
        "from swin_transformer import SwinTransformer; net = SwinTransformer()",
        {"x": (1, 3, 224, 224)},
    ),
    "RepLKNet": create_case(
        "import sys; sys.path.append('../basecls')\n"
        "from model_replknet import RepLKNet; net = RepLKNet(depths=(1, 1, 2, 1))",
        {"x": IMAGE},
    ),
    "GyroFlow": create_case(
        "from model.net import GyroFlow; net = GyroFlow(Options(upsample=True))\n"
        "run = lambda **batch: net(batch)",
        {"imgs": (1, 6, 128, 128), "gyro_field": (1, 2, 128, 128)},
    ),
    "OMNet": create_case(
        "from model.net import OMNet; net = OMNet(Options(titer=2, overlap_dist=0.1))\n"
        "run = lambda **batch: net(batch)",
        {
            "points_src": (1, 128, 3),
            "points_ref": (1, 128, 3),
            "transform_gt": np.eye(3, 4, dtype=np.float32)[None],
            "pose_gt": POSE,
        },
    ),
    "MegDiffusion": create_case(
        "from megdiffusion.model.ddpm import UNet; net = UNet(1000, 32, 3)",
        {"x": (1, 3, 32, 32), "t": np.int32([17])},
    ),
    "MegEngine-DMVFN": create_case(
        # Its routing is random. A fixed threshold leaves only the branch on the input.
        "import arch; net = arch.DMVFN(); net.ste = lambda routes: routes > 0.45\n"
        "run = lambda x: net(x, [4, 4, 4, 2, 2, 2, 1, 1, 1], training=False)",
        {"x": (1, 6, 64, 64)},
        exports=False,
    ),
    "MegEngine-SAM": create_case(
        # `Sam.forward` fails in MegEngine too, so this calls its three parts as the predictor does.
        "from mge_segment_anything.build_sam import _build_sam; net = _build_sam(64, 2, 1, [1])\n"
        "def run(image, points, labels):\n"
        "    prompts = net.prompt_encoder(points=(points, labels), boxes=None, masks=None)\n"
        "    positions = net.prompt_encoder.get_dense_pe()\n"
        "    return net.mask_decoder(net.image_encoder(image), positions, *prompts, True)",
        {
            "image": (1, 3, 1024, 1024),
            "points": np.float32([[[300, 400], [700, 90]]]),
            "labels": np.int32([[1, 0]]),
        },
    ),
    "CREStereo": create_case(
        "from nets import Model; net = Model(max_disp=256, mixed_precision=False, test_mode=True)\n"
        "run = lambda image1, image2: net(image1 * 255, image2 * 255, iters=2)",
        {"image1": (1, 3, 64, 96), "image2": (1, 3, 64, 96)},
    ),
    "basecls": create_case(
        "from basecls.models.resnet import resnet18; net = resnet18()", {"x": IMAGE}
    ),
    "basedet": create_case(
        "import sys; sys.path.append('../basecls')\n"
        "from basedet.configs import RetinaNetConfig; from basedet.models.det import RetinaNet\n"
        "net = RetinaNet(RetinaNetConfig()); run = net.network_forward",
        {"image": (1, 3, 128, 128)},
    ),
    "HDR-Transformer": create_case(
        "from model.hdr_transformer import HDRTransformer\n"
        "net = HDRTransformer(embed_dim=60, depths=[6, 6, 6], num_heads=[6, 6, 6], mlp_ratio=2)\n"
        "run = lambda **batch: net(batch)",
        dict.fromkeys(["input0", "input1", "input2"], (1, 6, 32, 32)),
    ),
    "D2C-SR": create_case(
        "from model.model import D_Net; net = D_Net(Options(scale=2, res_scale=1))",
        {"x": (1, 3, 32, 32)},
    ),
    "RepVGG-MegEngine": create_case(
        "from model.repvgg import RepVGGA0; net = RepVGGA0()", {"x": IMAGE}
    ),
}


def flatten_outputs(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return [x for part in value for x in flatten_outputs(part)]
    return [] if value is None else [value]


def build_network(name):
    """The network, the function to call, and its inputs."""
    sys.path.insert(0, os.getcwd())
    names = {"Options": SimpleNamespace}
    exec(CASES[name].code, names)
    names["net"].eval()
    random = np.random.RandomState(0)
    inputs = {
        key: random.rand(*x).astype("float32") if isinstance(x, tuple) else x
        for key, x in CASES[name].inputs.items()
    }
    return names["net"], names.get("run", names["net"]), inputs


def compute_outputs(run, inputs):
    import megengine

    results = run(**{key: megengine.tensor(x) for key, x in inputs.items()})
    return [np.asarray(x.numpy() if hasattr(x, "numpy") else x) for x in flatten_outputs(results)]


def run_in_megengine(name, path):
    import megengine

    megengine.random.seed(0)
    megengine.config.async_level = 0  # otherwise its outputs are nondeterministic
    # MegEngine 1.13 rejects CREStereo's spelling of a keyword, and BERT's tuple in a concat.
    F, pad, concat = megengine.functional, megengine.functional.pad, megengine.functional.concat
    F.pad = lambda x, *args, **kwargs: pad(
        x, *args, **{key.replace("witdth", "width"): value for key, value in kwargs.items()}
    )
    F.concat = lambda parts, *args, **kwargs: concat(
        [*map(megengine.tensor, parts)], *args, **kwargs
    )
    net, run, inputs = build_network(name)
    random = np.random.RandomState(1)
    weights = megengine.load(CASES[name].weights) if CASES[name].weights else net.state_dict()
    for key, x in weights.items():
        # A layer that is initialized to zeros or to the identity would hide a mismatch.
        if not CASES[name].weights and x.dtype == np.float32 and x.min() == x.max():
            weights[key] = x + random.uniform(-0.02, 0.02, x.shape).astype("float32")
    net.load_state_dict(weights)
    with open(path, "wb") as file:
        pickle.dump({"weights": weights, "outputs": compute_outputs(run, inputs)}, file)


def compute_max_error(expected, actual):
    """The largest absolute error, relative to the largest magnitude of its tensor."""
    expected_shapes, actual_shapes = ([x.shape or (1,) for x in xs] for xs in (expected, actual))
    assert expected_shapes == actual_shapes, f"expected {expected_shapes}, got {actual_shapes}"
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(expected, actual) if a.size]
    return float(np.max([np.abs(a - b).max() / (np.abs(a).max() + 1e-6) for a, b in pairs]))


def run_in_mgekit(name, path):
    import onnxruntime

    import mgekit
    import mgekit.megengine

    mgekit.megengine.install()
    net, run, inputs = build_network(name)
    reference = mgekit.megengine.load(path)
    net.load_state_dict(reference["weights"])
    errors = {"eager": compute_max_error(reference["outputs"], compute_outputs(run, inputs))}
    if CASES[name].exports:
        mgekit.convert(mgekit.trace(run, inputs), f"{path}.onnx", check=False)
        session = onnxruntime.InferenceSession(f"{path}.onnx")
        feeds = {port.name: inputs[port.name] for port in session.get_inputs()}
        errors["ONNX"] = compute_max_error(reference["outputs"], session.run(None, feeds))
    print(", ".join(f"{runtime} {value:.1e}" for runtime, value in errors.items()))
    sys.exit(not all(value <= TOLERANCE for value in errors.values()))


def compare_case(clones, name):
    """Whether the case passes, and its errors or the cause of its failure."""
    directory = os.path.join(clones, name.split("/")[0])
    if not os.path.isdir(directory):
        return False, f"no clone at {directory}"
    with tempfile.TemporaryDirectory() as scratch:
        for python, side in (
            (os.environ["MEGENGINE_PYTHON"], "megengine"),
            (sys.executable, "mgekit"),
        ):
            command = [python, os.path.abspath(__file__), f"--{side}", name, f"{scratch}/real.pkl"]
            process = subprocess.run(
                command, cwd=directory, capture_output=True, text=True, timeout=900
            )
            if process.returncode and "Traceback" in process.stderr:
                return False, f"in {side}:\n" + "\n".join(process.stderr.splitlines()[-7:])
            if process.returncode and side == "megengine":
                return False, f"MegEngine exited with status {process.returncode}"
    return not process.returncode, "".join(process.stdout.splitlines()[-1:])


def main(first, *rest):
    if first in ("--megengine", "--mgekit"):
        return (run_in_megengine if first == "--megengine" else run_in_mgekit)(*rest)
    failure_count = 0
    for name in rest or CASES:
        passed, summary = compare_case(first, name)
        failure_count += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {summary}", flush=True)
    return failure_count > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
