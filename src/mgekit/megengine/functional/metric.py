"""`megengine.functional.metric`."""

from typing import Any

from mgekit.megengine.functional import math
from mgekit.megengine.functional.operator_helpers import get_dim_tensor
from mgekit.megengine.tensor import Tensor, to_axes

__all__ = ["topk_accuracy"]


def topk_accuracy(logits: Tensor, target: Tensor, topk: Any = 1) -> Any:
    """The fraction of rows whose `target` is in the top k, or a list of them for several `topk`."""
    k_values = to_axes(topk)
    hits = math.topk(logits, max(k_values))[1] == target.reshape(-1, 1)
    accuracies = [hits[:, :k].astype("float32").sum() / get_dim_tensor(target, 0) for k in k_values]
    return accuracies[0] if len(accuracies) == 1 else accuracies
