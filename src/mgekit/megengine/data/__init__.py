"""`megengine.data`: datasets, samplers, transforms and the loader that combines them."""

# ruff: noqa: F401
from mgekit.megengine.data import dataset, transform
from mgekit.megengine.data.collator import Collator
from mgekit.megengine.data.dataloader import DataLoader
from mgekit.megengine.data.dataset import ArrayDataset, Dataset, StreamDataset, VisionDataset
from mgekit.megengine.data.sampler import (
    Infinite,
    MapSampler,
    RandomSampler,
    ReplacementSampler,
    Sampler,
    SequentialSampler,
    StreamSampler,
)
