"""`megengine.jit`."""
# ruff: noqa: F401

from dataclasses import dataclass

from mgekit.megengine.jit.tracing import (
    TraceError,
    exclude_from_trace,
    is_tracing,
    partial_trace,
    trace,
)


@dataclass
class SublinearMemoryConfig:
    """This class and the following tune the memory and the kernels of MegEngine's compiler."""

    thresh_nr_try: int = 10
    genetic_nr_iter: int = 0
    genetic_pool_size: int = 20
    lb_memory_mb: int = 0
    num_worker: int = 1


@dataclass
class DTRConfig:
    eviction_threshold: int = 0
    evictee_minimum_size: int = 1 << 20
    recomp_memory_factor: float = 1
    recomp_time_factor: float = 1


@dataclass
class GraphOptimizationConfig:
    jit_fuse_dimshuffle: bool | None = None
    jit_fuse_reduce: bool | None = None
