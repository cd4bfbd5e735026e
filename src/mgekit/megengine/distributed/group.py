"""The state of this process among the others, and groups of processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mgekit.megengine.distributed.server import Client
from mgekit.megengine.lazy import eager
from mgekit.megengine.random import rng
from mgekit.megengine.tensor import Tensor

if TYPE_CHECKING:
    from mgekit.megengine.distributed.communicator import Communicator

_BACKENDS = ("auto", "nccl", "rccl", "gloo")


@dataclass
class _ProcessState:
    client: Client
    world_size: int
    rank: int
    backend: str
    communicators: dict[tuple[int, ...], Communicator] = field(default_factory=dict)


_process: _ProcessState | None = None


class Group:
    """The processes `proc_ranks`, which include this one. Without any, it is all processes."""

    def __init__(self, proc_ranks: Sequence[int] = ()) -> None:
        ranks = self._ranks = list(proc_ranks)
        is_valid = set(ranks) <= set(range(get_world_size())) and len(set(ranks)) == len(ranks)
        if ranks and not (is_valid and get_rank() in ranks):
            raise ValueError(
                f"proc_ranks must be distinct, less than the world size {get_world_size()}, and "
                f"include this process's rank {get_rank()}, got {ranks}"
            )

    @property
    def proc_ranks(self) -> list[int]:
        return self._ranks or list(range(get_world_size()))

    @property
    def size(self) -> int:
        return len(self.proc_ranks)

    @property
    def rank(self) -> int:
        """The index of this process in `proc_ranks`."""
        return self.proc_ranks.index(get_rank())

    @property
    def key(self) -> str:
        return ",".join(map(str, self.proc_ranks))

    def get_communicator(self) -> Communicator:
        """The first call waits for every process of the group."""
        from mgekit.megengine.distributed.communicator import Communicator  # it imports PyTorch

        process, ranks = _get_process_state(), tuple(self.proc_ranks)
        if ranks not in process.communicators:
            arguments = process.client, ranks, self.rank, process.backend
            process.communicators[ranks] = Communicator(*arguments)
        return process.communicators[ranks]


def new_group(proc_ranks: Sequence[int]) -> Group:
    return Group(proc_ranks)


def get_group_size(group: Group | None) -> int:
    """As in MegEngine, a `group` of None stands for this process alone."""
    return 1 if group is None else group.size


def count_gpus() -> int:
    """Count the GPUs if `install` selected CUDA, without initializing it."""
    if not eager.get_selected_backend()[1].startswith("cuda"):
        return 0
    import torch

    return torch.cuda.device_count()


def init_process_group(
    master_ip: str,
    port: int,
    world_size: int,
    rank: int,
    device: int,
    backend: str | None = "auto",
    device_type: str = "xpu",
) -> None:
    """Connect to the `Server` at `master_ip` and `port`, as the process `rank` of `world_size`.

    If the compatibility layer computes on CUDA, this process takes the GPU with the index
    `device`, and uses NCCL unless `backend` is "gloo". On the CPU it always uses Gloo.
    """
    global _process
    if _process is not None:
        raise RuntimeError("init_process_group was called already in this process")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be in [0, world_size={world_size}), got {rank}")
    if backend not in (*_BACKENDS, None):
        raise ValueError(f"backend must be one of {', '.join(_BACKENDS)}, got {backend!r}")
    compute_backend, compute_device = eager.get_selected_backend()
    uses_gpu = compute_device.startswith("cuda")
    if device_type not in ("xpu", *(("gpu", "cuda") if uses_gpu else ("cpu",))):
        raise ValueError(
            f"device_type must be 'xpu' or match the device {compute_device!r} that install() "
            f"selected, got {device_type!r}"
        )
    if world_size == 1:
        return
    transport = "nccl" if uses_gpu and backend != "gloo" else "gloo"
    if uses_gpu:  # unlike NCCL, Gloo lets several processes share a GPU
        index = device if transport == "nccl" else device % max(1, count_gpus())
        eager.select_backend(compute_backend, f"cuda:{index}")
    _process = _ProcessState(Client(master_ip, port), world_size, rank, transport)
    rng.seed(rng.generate_seed() + rank)  # forked processes would draw the same dropout masks


def _get_process_state() -> _ProcessState:
    if _process is None:
        raise RuntimeError("call init_process_group with a world_size above 1 first")
    return _process


def is_distributed() -> bool:
    return _process is not None


def get_rank() -> int:
    return _process.rank if _process else 0


def get_world_size() -> int:
    return _process.world_size if _process else 1


WORLD = Group()


def get_backend() -> str:
    return _get_process_state().backend


def get_client() -> Client:
    return _get_process_state().client


def get_py_server_addr() -> tuple[str, int]:
    return get_client().master_ip, get_client().port


def group_barrier(group: Group = WORLD) -> None:
    """Wait until every process of `group` has called this."""
    if group.size > 1:
        group.get_communicator().reduce_tensors([Tensor(0)], "SUM")[0].item()
