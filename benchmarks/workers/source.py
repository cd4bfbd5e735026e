"""Networks that run from source: in MegEngine, on the compatibility layer, or in PyTorch."""

import importlib.util
import runpy

import numpy as np

SGD_OPTIONS = {"lr": 1e-3, "momentum": 0.9}


def import_megengine(backend=None):
    """Return the compatibility layer in mgekit's interpreter, and otherwise MegEngine."""
    if importlib.util.find_spec("mgekit"):
        import mgekit.megengine

        mgekit.megengine.install(**{"backend": backend} if backend else {})
    return importlib.import_module("megengine")


def load_network(name, checkpoint_path, backend=None):
    megengine = import_megengine(backend)
    from benchmarks.networks import build_network

    network = build_network(name)
    network.load_state_dict(megengine.load(checkpoint_path))
    return megengine, network


def load_image(path):
    return np.load(path)["in:data"] if path.endswith(".npz") else np.load(path)


def generate_batch(batch_size):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(batch_size, 3, 224, 224)).astype("float32")
    return images, rng.integers(1000, size=batch_size).astype("int32")


def prepare_eager_call(name, checkpoint_path, image_path):
    megengine, network = load_network(name, checkpoint_path)
    image = load_image(image_path)
    return lambda: network(megengine.tensor(image)).numpy()


def prepare_traced_call(name, checkpoint_path, image_path):
    import mgekit

    _, network = load_network(name, checkpoint_path)
    image = load_image(image_path)
    session = mgekit.Session(mgekit.trace(lambda x: network(x), {"x": image}, check=False))
    return lambda: session(image)[0]


def prepare_training_step(name, directory, batch_size, backend=None):
    """Return a function that runs one step of SGD with momentum, and returns the loss."""
    megengine, network = load_network(name, f"{directory}/net.pkl", backend)
    from megengine import autodiff, functional, optimizer

    network.train()
    images, labels = generate_batch(batch_size)
    manager = autodiff.GradManager().attach(network.parameters())
    sgd = optimizer.SGD(network.parameters(), **SGD_OPTIONS)

    def run_step():
        with manager:
            scores = network(megengine.tensor(images))
            loss = functional.nn.cross_entropy(scores, megengine.tensor(labels))
            manager.backward(loss)
        sgd.step().clear_grad()
        next(iter(network.parameters())).numpy()  # waits for the update
        return np.array(loss.item())

    return run_step


def load_pytorch_source(path):
    return runpy.run_path(str(path))["load"]()


def prepare_pytorch_training_step(directory, batch_size):
    import torch

    module = load_pytorch_source(f"{directory}/net.py").train()
    images, labels = map(torch.from_numpy, generate_batch(batch_size))
    sgd = torch.optim.SGD(module.parameters(), **SGD_OPTIONS)

    def run_step():
        loss = torch.nn.functional.cross_entropy(module(images), labels.long())
        loss.backward()
        sgd.step()
        sgd.zero_grad()
        return np.array(loss.item())

    return run_step


def prepare_pytorch_call(source_path=None):
    """Return a call of generated source, or by default of torchvision's ResNet-18."""
    import torch

    if source_path:
        module = load_pytorch_source(source_path)
    else:
        module = importlib.import_module("torchvision").models.resnet18().eval()
    torch.set_num_threads(1)
    image = torch.rand(1, 3, 224, 224)
    return torch.inference_mode()(lambda: module(image))
