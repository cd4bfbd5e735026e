"""`megengine.optimizer`. An update is tensor arithmetic, and so part of the step's graph."""
# ruff: noqa: F401

from mgekit.megengine.optimizer.algorithms import (
    LAMB,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    LAMBFp16,
    _inplace_add_,
)
from mgekit.megengine.optimizer.clip_grad import clip_grad_norm, clip_grad_value
from mgekit.megengine.optimizer.lr_scheduler import LRScheduler, MultiStepLR
from mgekit.megengine.optimizer.optimizer import Optimizer, required
