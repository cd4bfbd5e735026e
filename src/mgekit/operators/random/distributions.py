"""Lowers random distributions to ONNX, which has only the uniform and normal distributions."""

import math
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from mgekit.graph.nodes import Operator
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import ElementType, Value

#: Each round accepts most remaining samples, so a rejection loop ends long before this limit.
_MAX_ROUNDS = 1000
#: Below this rate, Poisson sampling counts arrivals. The rejection method requires this rate.
_LOW_RATE = 10


class Sampler:
    """Emits the random samples of one operator. `shape` is their shape, as an int64 vector."""

    def __init__(self, op: Operator, g: Emitter, shape: Value) -> None:
        self.op, self.g, self.shape = op, g, shape
        self.blank = g.op("ConstantOfShape", shape, result="float32")

    def create_seed(self) -> float:
        """Return a distinct seed for each node, since equal nodes would generate equal values."""
        seed_key = repr((self.op.param.seed, next(self.g.random_node_ids)))
        return float(zlib.crc32(seed_key.encode()) % (2**24 - 1) + 1)  # ONNX keeps it as a float

    def sample_uniform(self, dtype: str = "float32") -> Value:
        """Sample from (0, 1], so that the logarithm is finite."""
        wide = None if dtype == "float32" else ElementType(dtype)
        return 1 - self.g.op(
            "RandomUniformLike", self.blank, result=dtype, dtype=wide, seed=self.create_seed()
        )

    def sample_normal(self) -> Value:
        return self.g.op("RandomNormalLike", self.blank, seed=self.create_seed())

    def sample_permutation(self) -> Value:
        keys = self.sample_uniform("float64")  # float32 would tie in a long vector
        return self.g.ops("TopK", keys, self.shape, results=[None, "int64"])[1]

    def sample_log_gamma(self, concentration: Value) -> Value:
        """Sample log(gamma), since gamma itself may underflow (Marsaglia and Tsang, 2000)."""
        g = self.g
        # The method requires a concentration of at least 1. Add 1, and scale the result down.
        d = concentration + 2 / 3
        shrink = g.op(
            "Where", concentration > 0, g.op("Log", self.sample_uniform()) / concentration, -np.inf
        )
        slope, d64 = 1 / g.op("Sqrt", 9 * d), g.cast(d, "float64")

        def propose() -> tuple[Value, Value]:
            x = self.sample_normal()
            root, x = 1 + g.cast(slope * x, "float64"), g.cast(x, "float64")
            v = root * root * root
            bound = x * x / 2 + d64 * (1 - v + g.op("Log", v))
            return g.op("Log", d64 * v), (root > 0) & (
                g.op("Log", self.sample_uniform("float64")) < bound
            )

        return g.cast(self._sample_by_rejection(propose), "float32") + shrink

    def sample_poisson(self, rate: Value) -> Value:
        g = self.g
        rate = g.cast(rate, "float64")
        low = rate < _LOW_RATE
        low_rate_samples = self._count_arrivals(g.op("Where", low, rate, 0))
        return g.op(
            "Where",
            low,
            low_rate_samples,
            self._sample_large_poisson(g.op("Where", low, _LOW_RATE, rate)),
        )

    def _count_arrivals(self, time: Value) -> Value:
        """Count the exponential inter-arrival times that sum to less than `time`."""

        def add_arrival(count: Value, remaining_time: Value) -> tuple[list[Value], Value]:
            remaining_time = remaining_time + self.g.op("Log", self.sample_uniform("float64"))
            return [
                count + self.g.cast(remaining_time > 0, "float64"),
                remaining_time,
            ], remaining_time > 0

        return self._emit_loop(add_arrival, [self.g.cast(self.blank, "float64"), time])

    def _sample_large_poisson(self, rate: Value) -> Value:
        """Transformed rejection (Hörmann, 1993)."""
        g = self.g
        b = 0.931 + 2.53 * g.op("Sqrt", rate)
        a, spread = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4)

        def propose() -> tuple[Value, Value]:
            u = self.sample_uniform("float64") - 0.5
            edge = 0.5 - g.op("Abs", u)
            candidate = (2 * a / edge + b) * u + rate + 0.43
            k = g.cast(g.cast(candidate, "int64"), "float64")
            z = k + 1  # Stirling's series gives the logarithm of k!
            series = (1 / 12 - 1 / (360 * z * z)) / z + math.log(2 * math.pi) / 2
            log_probability = (
                k * g.op("Log", rate) - rate - ((z - 0.5) * g.op("Log", z) - z + series)
            )
            height = g.op("Log", self.sample_uniform("float64") * spread / (a / (edge * edge) + b))
            return k, (candidate >= 0) & (edge > 0) & (height <= log_probability)

        return self._sample_by_rejection(propose)

    def _sample_by_rejection(self, propose: Callable[[], tuple[Value, Value]]) -> Value:
        """Repeat `propose`, which returns float64 samples and a mask, until all are accepted."""

        def run_rejection_round(value: Value, done: Value) -> tuple[list[Value], Value]:
            proposal, accepted = propose()
            return [self.g.op("Where", done, value, proposal), done | accepted], ~(done | accepted)

        return self._emit_loop(
            run_rejection_round, [self.g.cast(self.blank, t) for t in ("float64", "bool")]
        )

    def _emit_loop(
        self, step: Callable[[Value, Value], tuple[list[Value], Value]], start: Sequence[Value]
    ) -> Value:
        """Loop while the mask that `step` returns has a true element. Return the first state."""
        g = self.g
        states = [g.placeholder(x.dtype) for x in start]

        def build_body() -> list[Value]:
            results, unfinished = step(*states)
            return [g.op("ReduceSum", g.index(unfinished), keepdims=0) > 0, *results]

        body = g.subgraph(
            [g.placeholder("int64", ()), g.placeholder("bool", ()), *states], build_body
        )
        rounds, types = g.const(_MAX_ROUNDS, "int64"), [x.dtype for x in start]
        return g.ops("Loop", rounds, np.array(True), *start, results=types, body=body)[0]
