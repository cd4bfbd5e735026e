"""The key-value store through which processes find each other, which is PyTorch's `TCPStore`."""

import collections
import datetime
import ipaddress
import json
import socket
from importlib.util import find_spec
from typing import Any

from mgekit.errors import UnsupportedError
from mgekit.runtime.backends.fork_safety import leak_after_fork

#: How long a process waits for the others, in the store or in a collective.
TIMEOUT = datetime.timedelta(minutes=30)


def import_torch_distributed() -> Any:
    if find_spec("torch") is None:
        raise UnsupportedError("a world_size above 1 requires PyTorch: pip install torch")
    import torch.distributed

    return torch.distributed


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback


class Server:
    """Serves the store on `port`, or on a free one, for as long as this object is alive.

    As in MegEngine, it listens on every interface by default, and authenticates nobody.
    """

    def __init__(self, port: int = 0, host: str = "0.0.0.0") -> None:
        listener = socket.create_server((host, port))
        self.py_server_port = self.mm_server_port = listener.getsockname()[1]
        if find_spec("torch") is None:  # no client can connect, so only the port number is used
            listener.close()
            return
        self._store = import_torch_distributed().TCPStore(
            host,
            self.py_server_port,
            is_master=True,
            timeout=TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        leak_after_fork(self)


class Client:
    """A connection to a `Server`. Values are sent as JSON."""

    def __init__(self, master_ip: str, port: int) -> None:
        self.master_ip, self.port = master_ip, port
        self.store = import_torch_distributed().TCPStore(master_ip, port, timeout=TIMEOUT)
        self._broadcast_counts = collections.Counter[str]()

    def user_set(self, key: str, val: Any) -> None:
        self.store.set(f"user/{key}", json.dumps(val))

    def user_get(self, key: str) -> Any:
        """Wait until `key` is set, and return its value."""
        return json.loads(self.store.get(f"user/{key}"))

    def user_pop(self, key: str) -> Any:
        value = self.user_get(key)
        self.store.delete_key(f"user/{key}")
        return value

    def bcast_val(self, val: Any, key: str, size: int) -> Any:
        """Send `val` to the other `size - 1` callers, which pass None and get it as the result."""
        self._broadcast_counts[key] += 1
        key = f"broadcast/{key}/{self._broadcast_counts[key]}"
        if val is not None:
            self.store.set(key, json.dumps(val))
        result = json.loads(self.store.get(key)) if val is None else None
        if self.store.add(f"{key}/count", 1) == size:
            self.store.delete_key(key)
            self.store.delete_key(f"{key}/count")
        return result
