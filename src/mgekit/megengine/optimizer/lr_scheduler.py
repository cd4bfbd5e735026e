"""Learning rate schedulers."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from mgekit.megengine.optimizer.optimizer import Optimizer


class LRScheduler:
    """The base of schedulers, which set each group's `lr` to the result of `get_lr`."""

    def __init__(self, optimizer: Optimizer, current_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, got {type(optimizer).__name__}")
        self.optimizer, self.current_epoch = optimizer, current_epoch
        for index, group in enumerate(optimizer.param_groups):
            if current_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(
                    f"current_epoch={current_epoch} requires 'initial_lr' in param_groups[{index}]"
                )
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Return the learning rate of each group at `current_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError(f"{type(self).__name__} must define state_dict")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define load_state_dict")

    def step(self, epoch: int | None = None) -> None:
        """Advance to `epoch`, by default the next one."""
        self.current_epoch = self.current_epoch + 1 if epoch is None else epoch
        for group, lr in zip(self.optimizer.param_groups, self.get_lr()):
            group["lr"] = lr


class MultiStepLR(LRScheduler):
    """Multiplies the initial learning rate by `gamma` at each of the epochs in `milestones`."""

    _STATE_KEYS = "milestones", "gamma", "current_epoch"

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Sequence[int],
        gamma: float = 0.1,
        current_epoch: int = -1,
    ) -> None:
        if list(milestones) != sorted(milestones):
            raise ValueError(f"milestones must be in increasing order, got {milestones}")
        self.milestones, self.gamma = milestones, gamma
        super().__init__(optimizer, current_epoch)

    def get_lr(self) -> list[float]:
        factor = self.gamma ** bisect.bisect_right(self.milestones, self.current_epoch)
        return [lr * factor for lr in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._STATE_KEYS}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update({key: state_dict[key] for key in self._STATE_KEYS})
