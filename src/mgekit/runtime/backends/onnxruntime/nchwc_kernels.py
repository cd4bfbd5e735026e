"""ONNX Runtime's NCHWc kernels, its fastest on x86, which store channels in blocks.

A block is as wide as a vector register. An image is stored as (batch, blocks, height, width,
block), with its last block padded, but its declared shape is (batch, channels, height, width).
Filters are blocked in the same way.
"""

import math
import mmap
from collections.abc import Callable
from threading import Thread
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.formats.mapped import drop_pages
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Graph, Value
from mgekit.runtime.backends.protocol import OPSET

DOMAIN = "com.microsoft.nchwc"
_ALIGNMENT = 64
#: Packing fewer bytes takes less time than starting a thread.
_SMALL_BYTES = 1 << 20
#: Each thread keeps the pages of the file that it reads resident.
_MAX_THREADS = 4


def emit_nchwc_node(g: Emitter, name: str, *inputs: Any, **attributes: Any) -> Value:
    return g.op(f"{DOMAIN}:{name}", *inputs, **attributes)


def get_channel_count(image: Value) -> int:
    return int((image.dims or ())[1])


def emit_reorder_input(g: Emitter, x: Value) -> Value:
    """Convert an NCHW image to NCHWc."""
    extra = -get_channel_count(x) % 4  # the kernel requires a multiple of 4
    padded = g.op("Pad", x, [0, 0, 0, 0, 0, extra, 0, 0]) if extra else x
    return emit_nchwc_node(g, "ReorderInput", padded)


def detect_block_size(run: Callable[[Graph], Array]) -> int | None:
    """Detect the block size by a small convolution, since the layout is undocumented."""
    g, size = Emitter(OPSET), 32
    x = np.arange(size * 2, dtype=np.float32).reshape(1, size, 1, 2)
    stored = np.arange(size * x.size, dtype=np.float32).reshape(size, size, 1, 2) % 251
    y = emit_nchwc_node(g, "Conv", emit_nchwc_node(g, "ReorderInput", x), stored)
    result = run(Graph([], [emit_nchwc_node(g, "ReorderOutput", y, channels=size)], g.nodes))
    for block in (8, 16):
        w = np.empty_like(stored)
        view_blocked_filters(w, block, block).flat[:] = stored
        if (result.ravel() == (w * x).sum((1, 2, 3))).all():
            return block
    return None


def pad_to_multiples(array: Array, *multiples: int) -> Array:
    """Zero-pad the first axes of `array` at their ends, to multiples of `multiples`."""
    shape = [size + -size % multiple for size, multiple in zip(array.shape, multiples)]
    if shape == list(array.shape[: len(shape)]):
        return array
    result = np.zeros((*shape, *array.shape[len(shape) :]), array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def view_blocked_filters(w: Array, outputs: int, inputs: int) -> Array:
    """A view of `w` in the kernels' order. `outputs` and `inputs` are block sizes."""
    w = w.reshape(-1, outputs, w.shape[1] // inputs, inputs, *w.shape[2:])
    return w.transpose(0, 2, 4, 5, 3, 1)


def pack_filters(result: Array, w: Array, outputs: int, inputs: int) -> None:
    """Every block of outputs has the same permutation, and a gather beats a transposing copy."""
    blocks = pad_to_multiples(w, outputs, inputs).reshape(-1, outputs, *result.shape[1:])
    order = view_blocked_filters(
        np.arange(blocks[0].size).reshape(blocks[0].shape), outputs, inputs
    )
    rows = len(blocks), order.size
    np.take(blocks.reshape(rows), order.ravel(), 1, result.reshape(rows), "wrap")  # unbuffered


class FilterPacker:
    """Packs filters on several threads, once for all layers that share them."""

    def __init__(self) -> None:
        self._tasks: dict[Any, tuple[Any, ...]] = {}

    def schedule_packing(
        self, shape: tuple[int, ...], fill: Callable[..., None], w: Array, *arguments: Any
    ) -> Array:
        """Return an array that `finish` fills by calling `fill(array, w, *arguments)`."""
        key = fill, w.ctypes.data, w.shape, w.strides, arguments
        if key not in self._tasks:
            self._tasks[key] = fill, _allocate_aligned(shape), w, *arguments
        array: Array = self._tasks[key][1]
        return array

    def run_packing(self, threads: int) -> None:
        """An executor would reject the tasks once the program's main thread has ended."""
        tasks, errors = iter([*self._tasks.values()]), []

        def run_tasks() -> None:
            try:
                for fill, array, w, *arguments in tasks:
                    fill(array, w, *arguments)
                    drop_pages(w)
            except Exception as error:
                errors.append(error)

        chunk_count = sum(task[1].nbytes for task in self._tasks.values()) // _SMALL_BYTES
        workers = [
            Thread(target=run_tasks) for _ in range(min(threads, chunk_count, _MAX_THREADS) - 1)
        ]
        for worker in workers:
            worker.start()
        run_tasks()
        for worker in workers:
            worker.join()
        if errors:
            raise errors[0]


def _allocate_aligned(shape: tuple[int, ...]) -> Array:
    size = 4 * math.prod(shape)
    if size >= _SMALL_BYTES:  # NumPy would ask for huge pages, which are slow in a virtual machine
        return np.ndarray(shape, np.float32, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, buffer, -buffer.ctypes.data % _ALIGNMENT)
