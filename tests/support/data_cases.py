"""Seeded uses of `megengine.data`, which run on real MegEngine and on the compatibility layer.

As a script, it pickles the results for the datasets in the directory `sys.argv[1]`.
"""

import collections
import gzip
import json
import pickle
import random
import struct
import sys
from pathlib import Path

import numpy as np

FIELD_ORDER = ("image", "mask", "boxes", "keypoints", "polygons", "image_category")
Pair = collections.namedtuple("Pair", "left right")
#: Each is the name of a transform and its arguments.
TRANSFORMS = [
    ("ToMode",),
    ("Pad", 2, 7, 255),
    ("Pad", (1, 3), (1, 2, 3)),
    ("Pad", (1, 2, 3, 4), 0.5),
    ("Resize", 17),
    ("Resize", (41, 13), [0, 1, 3]),
    ("ShortestEdgeResize", (15, 40), 45),
    ("ShortestEdgeResize", (11, 23, 35), 45, "choice"),
    ("RandomResize", (0.5, 2)),
    ("RandomCrop", 12),
    ("RandomCrop", (40, 25), 3, [1, 2, 3], 255),
    ("RandomResizedCrop", (14, 18)),
    ("RandomResizedCrop", 9, (2, 3), (0.9, 1.1)),
    ("CenterCrop", (10, 13)),
    ("RandomHorizontalFlip",),
    ("RandomVerticalFlip", 0.7),
    ("Normalize", [103.5, 116.3, 123.7], 57.4),
    ("GaussianNoise", 0.1, 0.2),
    ("BrightnessTransform", 1.4),
    ("ContrastTransform", 0.4),
    ("SaturationTransform", 0.4),
    ("HueTransform", 0.5),
    ("ColorJitter", 0.4, 0.4, 0.4, 0.2),
    ("Lighting", 0.5),
]


def create_sample(height, width, dtype="uint8"):
    """Return a sample with the fields of `FIELD_ORDER`."""
    generator = np.random.RandomState(height)
    return (
        generator.randint(256, size=(height, width, 3)).astype(dtype),
        generator.randint(20, size=(height, width, 1)).astype("uint8"),
        np.float32([[1, 2, 9, 11], [4.5, 0, 15, 7]]),
        generator.uniform(0, 15, (2, 4, 3)).astype("float32"),
        [[generator.uniform(0, 15, (3, 2)).astype("float32")]],
        3,
    )


def _write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())


def _write_image(path, image):
    import cv2

    _write_file(path, cv2.imencode(".png", image)[1].tobytes())  # lossless, whatever the suffix


def create_dataset_files(root):
    """Write a tiny copy of each published dataset under `root`."""
    generator = np.random.RandomState(0)

    def create_pixels(*shape):
        return generator.randint(256, size=shape).astype("uint8")

    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 3, 28, 28) + create_pixels(3, 28, 28).tobytes()
        labels = struct.pack(">2i3B", 2049, 3, 7, 0, len(split))
        _write_file(root / f"mnist/{split}-images-idx3-ubyte.gz", gzip.compress(images))
        _write_file(root / f"mnist/{split}-labels-idx1-ubyte.gz", gzip.compress(labels))
    for name in [
        *(f"cifar-10-batches-py/data_batch_{i}" for i in range(1, 6)),
        *("cifar-10-batches-py/test_batch", "cifar-10-batches-py/batches.meta"),
        *("cifar-100-python/train", "cifar-100-python/test", "cifar-100-python/meta"),
    ]:
        keys = b"labels", b"fine_labels", b"coarse_labels"
        batch = {key: create_pixels(2).tolist() for key in keys}
        batch.update({b"data": create_pixels(2, 3072), b"label_names": [b"cat", b"dog"]})
        pickled = pickle.dumps(batch, 3).replace(b"numpy._core", b"numpy.core")
        _write_file(root / "cifar" / name, pickled)
    (root / "imagenet/ILSVRC2012_devkit_t12").mkdir(parents=True)
    for name in ("train/n2/b.JPEG", "train/n2/a/c.png", "train/n10/z.png", "val/n2/v.JPEG"):
        _write_image(root / "imagenet" / name, create_pixels(6, 8, 3))
    _write_file(root / "imagenet/train/n2/notes.txt", "not an image")

    images = [{"id": i, "file_name": f"{i}.png", "height": 6, "width": 8} for i in (9, 2, 5)]
    for image in images:
        _write_image(root / "coco" / image["file_name"], create_pixels(6, 8, 3))
    annotations = [
        {"image_id": image_id, "category_id": category, "iscrowd": crowd, "bbox": [1, 2, width, 3]}
        for image_id, category, crowd, width in [(9, 7, 0, 2.5), (9, 3, 1, 4), (2, 3, 0, 0)]
    ]
    for annotation in annotations:
        annotation["keypoints"] = create_pixels(51).tolist()
    contents = {"images": images, "annotations": annotations, "categories": [{"id": 7}, {"id": 3}]}
    _write_file(root / "coco/annotations.json", json.dumps(contents))

    box = "<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>5</xmax><ymax>4</ymax></bndbox>"
    part = f"<part><name>head</name>{box.replace('1', '3')}</part>"
    for name, objects in (
        ("a", [f"<name>dog</name>{box}"]),
        ("b", [f"{part}<name>person</name>{box}"] * 2),
    ):
        body = "".join(f"<object>{item}</object>" for item in objects)
        _write_file(root / f"voc/Annotations/{name}.xml", f"<annotation>{body}</annotation>")
        _write_image(root / f"voc/JPEGImages/{name}.jpg", create_pixels(6, 8, 3))
        _write_image(root / f"voc/SegmentationClass/{name}.png", create_pixels(6, 8, 3) & 192)
        _write_image(root / f"voc/SegmentationClass_aug/{name}.png", create_pixels(6, 8))
    for name in ("Main/train", "Segmentation/train", "Segmentation/trainaug"):
        _write_file(root / f"voc/ImageSets/{name}.txt", "b\na\n")
    for name in ("ulm/ulm_0", "ulm/ulm_1", "bonn/bonn_0"):
        _write_image(root / f"city/leftImg8bit/val/{name}_leftImg8bit.png", create_pixels(6, 8, 3))
        _write_image(root / f"city/gtFine/val/{name}_gtFine_labelIds.png", create_pixels(6, 8) % 35)


def run_transforms(data):
    results = {}
    for name, *arguments in TRANSFORMS:
        np.random.seed(1)
        random.seed(1)
        transform = getattr(data.transform, name)(*arguments, order=FIELD_ORDER)
        shapes = [(20, 31), (33, 18), (24, 24, "float32")] * 2
        samples = transform.apply_batch([create_sample(*shape) for shape in shapes])
        results[f"{name}{arguments}"] = samples, np.random.random()
    transforms = [data.transform.RandomCrop(12), data.transform.GaussianNoise()]
    for options in ({"batch_compose": True}, {"shuffle_indices": [(1, 2)]}):
        compose = data.transform.Compose(transforms, order=FIELD_ORDER, **options)
        results[f"Compose{options}"] = compose.apply_batch([create_sample(20, 31)[:2]] * 4)
    return results


def run_samplers(data):
    dataset = data.dataset.ArrayDataset(np.arange(11))
    samplers = [
        data.SequentialSampler(dataset, 4),
        data.SequentialSampler(dataset, 2, True, world_size=3, rank=2),
        data.RandomSampler(dataset, 3, seed=5),
        data.RandomSampler(dataset, 3, world_size=2, rank=1),
        data.RandomSampler(dataset, 4, True, list(range(20, 31)), seed=1),
        data.ReplacementSampler(dataset, 4, num_samples=9, seed=2),
        data.ReplacementSampler(dataset, 2, weights=list(range(11)), world_size=2, rank=0),
    ]
    results = {
        i: (len(sampler), list(sampler), list(sampler)) for i, sampler in enumerate(samplers)
    }
    infinite = data.Infinite(data.RandomSampler(dataset, 4, seed=3))
    results["Infinite"] = [next(iter(infinite)) for _ in range(7)], infinite.batch_size
    sample = {"a": (1, 2.5, np.int32(3), True), "b": [np.ones((2, 3), "uint8").T, "text"]}
    results["Collator"] = data.Collator().apply([sample] * 2)
    results["namedtuple"] = data.Collator().apply([Pair(1, b"x"), Pair(2, b"y")])._asdict()
    return results


def run_datasets(data, root):
    datasets, voc, city = data.dataset, f"{root}/voc", f"{root}/city"
    coco = f"{root}/coco", f"{root}/coco/annotations.json"
    detection = ("image", "boxes", "boxes_category", "info")
    instances = {
        "ImageFolder": datasets.ImageFolder(f"{root}/imagenet/train", class_name=True),
        "VOC boxes": datasets.PascalVOC(voc, "train", order=detection),
        "VOC masks": datasets.PascalVOC(voc, "train", order=("image", "mask", "info")),
        "VOC labels": datasets.PascalVOC(voc, "trainaug", order=("mask",)),
        "Cityscapes": datasets.Cityscapes(city, "val", "gtFine", order=("image", "mask", "info")),
    }
    for flag in (False, True):
        for name in ("MNIST", "CIFAR10", "CIFAR100", "ImageNet"):
            directory = f"{root}/{name.lower().rstrip('01')}"
            instances[f"{name} {flag}"] = getattr(datasets, name)(directory, flag)
        instances[f"COCO {flag}"] = datasets.COCO(*coco, flag, order=(*detection, "keypoints"))
        instances[f"Objects365 {flag}"] = datasets.Objects365(*coco, flag, order=detection)
    results = {name: [x[i] for i in range(len(x))] for name, x in instances.items()}
    results["meta"] = [instances[f"{name} True"].meta for name in ("MNIST", "CIFAR100")]
    results["labels"] = datasets.PascalVOC.class_colors, datasets.COCO.classes_originID
    return results


def run_loaders(megengine):
    data = megengine.data
    images = np.stack([create_sample(20, 20)[0] + i for i in range(9)])
    dataset = data.dataset.ArrayDataset(images, np.arange(9))
    transform = data.transform.Compose([data.transform.RandomCrop(8), data.transform.ToMode()])

    class NoisyStream(data.dataset.StreamDataset):
        def __init__(self):
            pass

        def __iter__(self):
            while True:
                yield images[np.random.randint(9)], 0

    results = {}
    for worker_count in (0, 2):
        megengine.random.seed(4)
        np.random.seed(4)
        sampler = data.RandomSampler(dataset, 2, seed=4)
        loader = data.DataLoader(dataset, sampler, transform, num_workers=worker_count)
        results[f"map {worker_count}"] = list(loader), list(loader)
        for is_parallel in (False, True):
            options = {"num_workers": worker_count, "parallel_stream": is_parallel}
            loader = data.DataLoader(NoisyStream(), data.StreamSampler(3), transform, **options)
            batches = [batch for _, batch in zip(range(5), loader)]
            results[f"stream {worker_count} {is_parallel}"] = batches
    return results


def run_cases(root):
    import megengine
    import megengine.data

    data = megengine.data
    return {
        **run_transforms(data),
        **run_samplers(data),
        **run_datasets(data, root),
        **run_loaders(megengine),
    }


def _replace_shared_memory_queue():
    """MegEngine's workers require cgroup v1 and a Plasma server. Neither affects the batches."""
    import multiprocessing
    import types

    import megengine.data

    megengine.data.DataLoader.check_memory_rationality = lambda self: None

    def create_queue():
        queue = multiprocessing.Queue()
        queue.disconnect_client = queue.cancel_join_thread
        return queue

    queue_module = types.SimpleNamespace(PlasmaShmQueue=create_queue)
    sys.modules["megengine.data.tools._queue"] = queue_module


if __name__ == "__main__":
    _replace_shared_memory_queue()
    Path(sys.argv[1], "expected.pkl").write_bytes(pickle.dumps(run_cases(sys.argv[1])))
