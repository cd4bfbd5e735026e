"""`megengine.random`. It uses NumPy's generator, so a seed does not give MegEngine's sequence."""

from mgekit.megengine.random.rng import RNG, _default, seed

uniform, normal, gamma, beta = _default.uniform, _default.normal, _default.gamma, _default.beta
poisson, permutation, shuffle = _default.poisson, _default.permutation, _default.shuffle

__all__ = ["RNG", "beta", "gamma", "normal", "permutation", "poisson", "seed", "shuffle", "uniform"]
