"""`megengine.distributed`, over `torch.distributed`. A single process needs no PyTorch."""
# ruff: noqa: F401, F403

from mgekit.megengine.distributed.functional import *
from mgekit.megengine.distributed.group import (
    WORLD,
    Group,
    get_backend,
    get_client,
    get_py_server_addr,
    get_rank,
    get_world_size,
    group_barrier,
    init_process_group,
    is_distributed,
    new_group,
)
from mgekit.megengine.distributed.helper import (
    bcast_list_,
    get_device_count_by_fork,
    make_allreduce_cb,
    synchronized,
)
from mgekit.megengine.distributed.launcher import launcher
from mgekit.megengine.distributed.server import Client, Server
