"""The seeds of a `DataLoader`'s workers. After `random.seed`, they equal MegEngine's."""

import numpy as np

_generator = np.random.MT19937()


def reset_loader_seeds(seed: int) -> None:
    _generator.state = np.random.MT19937(seed).state


def generate_loader_seed() -> int:
    """Return the seed of the first worker, for one pass over a loader."""
    return int(_generator.random_raw())
