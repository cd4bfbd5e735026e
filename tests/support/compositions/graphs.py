"""A random graph of 5 to 25 operators for each seed."""

import math
import random
from dataclasses import dataclass

import numpy as np

import mgekit
from compositions.operator_samplers import (
    MAX_ELEMENTS,
    MOTIFS,
    STEPS,
    NotApplicable,
    assume_true,
    sample_float16_head,
    sample_float16_tail,
)
from mgekit import ops


@dataclass
class TensorPair:
    """A tensor, and its counterpart in a copy of the graph with other input shapes."""

    var: mgekit.Var
    resized: mgekit.Var
    description: str
    smooth: bool = True
    used: bool = False

    @property
    def shape(self):
        return self.var.shape

    @property
    def ndim(self):
        return self.var.ndim

    def is_fixed(self, axis):
        return self.var.shape[axis] == self.resized.shape[axis]


class RandomGraph:
    def __init__(self, seed):
        # The inputs are generated from the seed alone, and a constant must not equal them.
        self.random, self.numpy_rng = random.Random(seed), np.random.default_rng([seed, 1])
        self.choose_option, self.sample_integer = self.random.choice, self.random.randint
        self.discontinuities, self.ties, self.items = [], [], []
        self.exact = set()  # the outputs that must be bit-exact
        wide = self.sample_bool(0.06)  # wide enough for Winograd's algorithm
        channels = 128 if wide else self.choose_option([1, 2, 3, 4, 4, 6, 8, 16])
        self.template = self.choose_option(
            [("n", channels, "h", "w")] * 4 + [("n", "h", channels), ("n", channels)]
        )
        self.example_dims = {
            "n": self.choose_option([1, 1, 2, 3]),
            "h": self.sample_integer(4, 9),
            "w": self.sample_integer(4, 9),
        }
        if wide:
            self.template, self.example_dims = ("n", 128, "h", "w"), {"n": 2, "h": 17, "w": 17}
        other_dims = {
            name: size + increment
            for (name, size), increment in zip(self.example_dims.items(), (4, 7, 13))
        }
        self.names = ["x", "y"][: self.sample_integer(1, 2)]
        for name in self.names:
            pair = (
                ops.input(name, "float32", self.get_input_shape(s))
                for s in (self.example_dims, other_dims)
            )
            self.items.append(TensorPair(*pair, f"input {name}"))
        tensor_count = len(self.items) + self.sample_integer(5, 25)
        while len(self.items) < tensor_count:
            motif = (
                self.choose_option(MOTIFS) if self.sample_bool(0.5) else [self.choose_option(STEPS)]
            )
            x = self.items[-1] if self.sample_bool(0.7) else self.choose_option(self.items)
            for create_step in motif[: tensor_count - len(self.items)]:
                if not any(self.try_step(create_step, x) for _ in range(3)):
                    break
                x = self.items[-1]
        computed = self.items[len(self.names) :]
        unused = [item for item in computed if not item.used]
        self.outputs = [*unused, *self.random.sample(computed, self.sample_integer(0, 1))]
        if self.sample_bool(0.3) and self.try_step(sample_float16_head, self.items[0]):
            self.outputs.append(self.items[-1])
            self.exact.add(self.items[-1].var)
        if self.sample_bool(0.3) and self.try_step(
            sample_float16_tail, self.choose_option(computed)
        ):
            self.outputs.append(self.items[-1])

    def get_input_shape(self, sizes):
        return tuple(sizes.get(size, size) for size in self.template)

    def sample_bool(self, probability):
        return self.random.random() < probability

    def sample_normal(self, *shape, scale=1.0):
        return (self.numpy_rng.standard_normal(shape) * scale).astype(np.float32)

    def sample_axis(self, x):
        return self.sample_integer(-x.ndim, x.ndim - 1)

    def sample_constant(self, x, positive=False):
        """An array that broadcasts against `x` at any shape: usually a scalar or a vector."""
        axes = [axis for axis in range(x.ndim) if x.is_fixed(axis)]
        spanned = self.random.sample(axes, min(len(axes), self.choose_option([0, 1, 1, 1, 2, 4])))
        shape = [x.shape[axis] if axis in spanned else 1 for axis in range(x.ndim)]
        if self.sample_bool(0.1) and 1 in x.shape and x.is_fixed(x.shape.index(1)):
            shape[x.shape.index(1)] = 3
        while len(shape) > 1 and shape[0] == 1 and self.sample_bool(0.5):
            shape.pop(0)
        if self.sample_bool(0.04):
            shape.insert(0, 1)
        if self.sample_bool(0.1):
            return np.full(
                shape, self.choose_option([1, 2, 3, 6, 0.5] + [0, -1] * (not positive)), np.float32
            )
        return np.abs(self.sample_normal(*shape)) + 0.5 if positive else self.sample_normal(*shape)

    def sample_operand(self, x):
        """Choose a second operand, which is passed to the step's function after the first."""
        same_rank = [item for item in self.items if item.ndim == x.ndim]
        same = [item for item in same_rank if item.shape == x.shape]
        self.operands.append(self.choose_option(same if self.sample_bool(0.6) else same_rank))
        return self.operands[-1]

    def record_discontinuity(self, distance):
        """Record that the output is discontinuous where `distance` is 0."""
        self.pending_records.append((self.discontinuities, distance))

    def record_tie_candidate(self, var):
        """Record that the output has no gradient if elements of `var` are equal."""
        self.pending_records.append((self.ties, var))

    def try_step(self, create_step, x):
        self.operands, self.pending_records, self.smooth = [x], [], True
        try:
            function = create_step(self, x)
            resized = function(*(item.resized for item in self.operands))
            self.pending_records = []
            var = function(*(item.var for item in self.operands))
            assume_true(None not in var.shape + resized.shape and var.ndim <= 6)
            assume_true(0 < math.prod(var.shape) <= MAX_ELEMENTS)
        except (NotApplicable, mgekit.GraphError):
            return False
        for notes, noted in self.pending_records:
            notes.append(noted)
        used = ", ".join(f"v{[id(i) for i in self.items].index(id(o))}" for o in self.operands)
        for item in self.operands:
            item.used = True
        smooth = self.smooth and all(item.smooth for item in self.operands)
        self.items.append(TensorPair(var, resized, f"{create_step.__name__}({used})", smooth))
        return True
