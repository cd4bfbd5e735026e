"""Batch inference with Ray Data: classify the example's digits on two local workers.

    pip install "ray[data]"
    python examples/ray_batch.py

A `Session` pickles, so Ray can send it to each worker, which compiles it once. For a real
cluster, replace `start_local_ray` with `ray.init(address=...)` and read your own data set.
"""

import os
import site
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import mgekit

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: use the loopback address

import ray

DIGITS = Path(__file__).parent / "digits"
WORKERS = 2


class Classifier:
    def __init__(self, session):
        self.session = session

    def __call__(self, batch):
        scores = self.session.run({"data": batch["image"]})["scores"]
        return {"label": batch["label"], "guess": scores.argmax(axis=1)}


def start_local_ray(home):
    # Even with usage statistics off, Ray queries the cloud metadata servers, unless its home
    # directory has a cluster configuration. Its processes therefore get a home that has one.
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with mock.patch.dict(
        os.environ, HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase()
    ):
        ray.init(address="local", num_cpus=WORKERS + 1, include_dashboard=False)


def main():
    session = mgekit.Session(mgekit.load(DIGITS / "digits.mge"), threads=1)
    images, labels = np.load(DIGITS / "images.npy"), np.load(DIGITS / "labels.npy")
    with tempfile.TemporaryDirectory() as home:
        start_local_ray(home)
        items = [{"image": image, "label": label} for image, label in zip(images, labels)]
        results = ray.data.from_items(items).map_batches(
            Classifier,
            fn_constructor_args=[session],
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=WORKERS),
            num_cpus=1,
        )
        rows = results.take_all()
        ray.shutdown()
    print(f"{sum(row['guess'] == row['label'] for row in rows)} of {len(rows)} digits are right")


if __name__ == "__main__":
    main()
