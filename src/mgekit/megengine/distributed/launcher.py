"""`launcher`, which runs a function in one process for each device."""

import functools
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from mgekit.megengine.distributed.group import group_barrier, init_process_group
from mgekit.megengine.distributed.helper import get_device_count_by_fork
from mgekit.megengine.distributed.server import Server, import_torch_distributed
from mgekit.megengine.lazy.lazy_tensor import materialize_if_idle


class launcher:
    """Decorator: call `func` in `n_gpus` forked processes, and return the list of their results.

    They get the ranks from `rank_start`, out of `world_size`. The machine with rank 0 serves the
    store at `master_ip` and `port`. With a world size of 1, `func` runs in the calling process.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        has_function = args or "func" in kwargs
        return super().__new__(cls) if has_function else functools.partial(cls, **kwargs)

    def __init__(
        self,
        func: Callable[..., Any],
        n_gpus: int | None = None,
        world_size: int | None = None,
        rank_start: int = 0,
        master_ip: str = "localhost",
        port: int = 0,
        device_type: str = "xpu",
        backend: str = "nccl",
    ) -> None:
        self.n_gpus = get_device_count_by_fork(device_type) if n_gpus is None else n_gpus
        self.world_size = self.n_gpus if world_size is None else world_size
        if not 0 <= rank_start < rank_start + self.n_gpus <= self.world_size:
            raise ValueError(
                f"n_gpus must be positive and rank_start + n_gpus at most world_size="
                f"{self.world_size}, got n_gpus={self.n_gpus} and rank_start={rank_start}"
            )
        if not port and self.world_size > self.n_gpus:
            raise ValueError(f"port must be set if world_size exceeds n_gpus={self.n_gpus}, got 0")
        self.func, self.rank_start, self.master_ip, self.port = func, rank_start, master_ip, port
        self.device_type, self.backend = device_type, backend

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        if self.world_size == 1:
            return [self.func(*args, **kwargs)]
        import_torch_distributed()
        materialize_if_idle()
        is_local = self.world_size == self.n_gpus or self.master_ip in ("localhost", "127.0.0.1")
        host = "127.0.0.1" if is_local else "0.0.0.0"
        server = None if self.rank_start else Server(self.port, host)
        address = (
            host if is_local else self.master_ip,
            server.py_server_port if server else self.port,
        )
        function = functools.partial(self.func, *args, **kwargs)
        context = multiprocessing.get_context("fork")  # a decorated function cannot be pickled
        pipes = [context.Pipe(duplex=False) for _ in range(self.n_gpus)]
        processes = [
            context.Process(target=self._run_worker, args=(function, address, device, sender))
            for device, (_, sender) in enumerate(pipes)
        ]

        def start_processes() -> None:
            for process in processes:
                process.start()

        # OpenMP keeps a pool for each thread. A child that inherits one waits for it forever.
        starter = threading.Thread(target=start_processes)
        starter.start()
        starter.join()
        try:
            return self._collect_results(processes, [receiver for receiver, _ in pipes])
        finally:
            for process in processes:
                if process.is_alive():
                    process.terminate()
                    process.join()

    def _run_worker(
        self, function: Callable[[], Any], address: tuple[str, int], device: int, pipe: Connection
    ) -> None:
        rank = self.rank_start + device
        init_process_group(*address, self.world_size, rank, device, self.backend, self.device_type)
        if "OMP_NUM_THREADS" not in os.environ:
            torch = sys.modules["torch"]
            torch.set_num_threads(max(1, torch.get_num_threads() // self.n_gpus))
        # The pickler of `multiprocessing` would share memory that ends with this process.
        pipe.send_bytes(pickle.dumps(function()))
        if self.world_size > self.n_gpus:  # the store must outlive the other machines' workers
            group_barrier()

    def _collect_results(self, processes: Sequence[Any], pipes: Sequence[Connection]) -> list[Any]:
        """Raise as soon as one worker fails, since the others may be waiting for it."""
        results: list[Any] = [None] * len(processes)
        running = {process.sentinel: index for index, process in enumerate(processes)}
        while running:
            ready = wait([*pipes, *running])
            for index, pipe in enumerate(pipes):
                if pipe.poll():
                    results[index] = pickle.loads(pipe.recv_bytes())
            for index in [running.pop(handle) for handle in ready if handle in running]:
                processes[index].join()
                if exit_code := processes[index].exitcode:
                    raise RuntimeError(
                        f"the worker with rank {self.rank_start + index} exited with the code "
                        f"{exit_code}"
                    )
        return results
