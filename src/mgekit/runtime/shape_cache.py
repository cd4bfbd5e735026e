"""The cache of a partition's executables, each specialized for some input shapes."""

import functools
import os
import threading
from collections.abc import Callable, Sequence

from mgekit.dtypes import Array
from mgekit.graph.interpreter import Runner
from mgekit.graph.shapes import Shape, Symbol, is_static

#: The shape of each input of a partition.
type Signature = tuple[Shape, ...]

#: Each executable may contain a copy of the weights.
_MAX_STATIC_EXECUTABLES = 3
_MAX_VALIDATED_SIGNATURES = 1024


class ShapeCache:
    """A runner that compiles for the shapes of its arguments.

    The first few signatures each get an executable with static shapes, which is the fastest. All
    later ones share an executable in which every dimension that has varied is dynamic. So varying
    shapes cause at most one compilation for each dimension, and memory stays bounded.
    """

    def __init__(
        self,
        compile_signature: Callable[[Signature], Runner],
        validate_signature: Callable[[Signature], object] | None,
    ) -> None:
        """`validate_signature` raises for invalid shapes. Without it, no dimension is dynamic."""
        self._compile = compile_signature
        self._validate = validate_signature and functools.lru_cache(_MAX_VALIDATED_SIGNATURES)(
            validate_signature
        )
        #: For signatures that no dynamic executable serves: empty shapes, or another rank.
        self._compile_evictable = functools.lru_cache(_MAX_STATIC_EXECUTABLES)(compile_signature)
        self._static: dict[Signature, Runner] = {}
        self._dynamic: tuple[Signature, Runner] | None = None
        #: By process id, since a fork may happen while another thread holds the lock.
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        signature = tuple([tuple(array.shape) for array in arrays])
        return (self._static.get(signature) or self._get_executable(signature))(arrays)

    def precompile(self, signature: Signature) -> None:
        """Compile ahead of time. The shapes in `signature` may contain symbols."""
        if all(map(is_static, signature)):
            self._get_executable(signature)
        elif self._validate:
            self._dynamic = signature, self._compile(signature)

    def _get_executable(self, signature: Signature) -> Runner:
        dynamic = self._dynamic
        if dynamic and self._validate and _matches_signature(dynamic[0], signature):
            self._validate(signature)
            return dynamic[1]
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if signature in self._static:
                return self._static[signature]
            if len(self._static) < _MAX_STATIC_EXECUTABLES:
                return self._static.setdefault(signature, self._compile(signature))
            previous = [*self._static, *([self._dynamic[0]] if self._dynamic else [])]
            symbolic = _generalize_signatures([signature, *previous])
            if not (symbolic and self._validate and _matches_signature(symbolic, signature)):
                return self._compile_evictable(signature)
            self._validate(signature)
            if not self._dynamic or self._dynamic[0] != symbolic:
                self._dynamic = symbolic, self._compile(symbolic)
            return self._dynamic[1]


def _matches_signature(symbolic: Signature, actual: Signature) -> bool:
    """A dynamic dimension never matches 0, since the simplifier may divide by it."""
    bindings: dict[Symbol, object] = {}
    return all(
        len(pattern) == len(shape)
        and all(
            dim != 0 and bindings.setdefault(expected, dim) == dim
            if isinstance(expected, Symbol)
            else expected == dim
            for expected, dim in zip(pattern, shape)
        )
        for pattern, shape in zip(symbolic, actual)
    )


def _generalize_signatures(signatures: Sequence[Signature]) -> Signature | None:
    """Return a signature with a symbol wherever `signatures` differ, or None if their ranks do."""
    if any(len(set(map(len, shapes))) > 1 for shapes in zip(*signatures)):
        return None
    return tuple(
        tuple(
            dims[0] if len(set(dims)) == 1 else Symbol(f"d{index}_{axis}")
            for axis, dims in enumerate(zip(*shapes))
        )
        for index, shapes in enumerate(zip(*signatures))
    )
