"""Random operators. The distributions are MegEngine's, but each back end has its own generator."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BOOL, BYTE, FLOAT32, INT32, Array, DType
from mgekit.errors import GraphError
from mgekit.graph.interpreter import Context
from mgekit.graph.nodes import Operator, Var, apply
from mgekit.graph.registry import Rules, convert_kernel_inputs, register
from mgekit.graph.shapes import (
    Shape,
    Symbol,
    multiply_dims,
    to_static_shape,
    unify_dims,
    unify_shapes,
)
from mgekit.onnx_ir.emitter import Emitter
from mgekit.onnx_ir.nodes import Value
from mgekit.operators.core.arithmetic import promote_operands
from mgekit.operators.core.checks import check_float, check_input_count, check_rank
from mgekit.operators.core.shape import (
    ShapeLike,
    as_shape_var,
    broadcast_to,
    get_shape_dims,
    zeros_like,
)
from mgekit.operators.core.tensors import VarLike, as_var
from mgekit.operators.indexing.slicing import IndexItem, apply_index_operator
from mgekit.operators.random.distributions import Sampler

__all__ = [
    "dropout", "random_beta", "random_gamma", "random_normal", "random_permutation",
    "random_poisson", "random_shuffle", "random_uniform",
]  # fmt: skip

type Generator = "np.random.Generator"  # in quotes, since that module is slow to import


def _resolve_seed(seed: int | None) -> int:
    """Return `seed`, or a random one. Either way the seed is stored in the graph."""
    return int.from_bytes(os.urandom(8)) if seed is None else seed


def random_uniform(
    shape: ShapeLike, low: VarLike = 0, high: VarLike = 1, *, seed: int | None = None
) -> Var:
    """float32 values above `low` and up to `high`.

    Args:
        shape: The shape of the result, as integers or as an int32 `Var`.
        low: The lower bound.
        high: The upper bound.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    y = apply("UniformRNG", [as_shape_var(shape)], params.UniformRNG(_resolve_seed(seed)))
    is_unit_interval = type(low) is type(high) is int and (low, high) == (0, 1)
    return y if is_unit_interval else y * (high - low) + low


def random_normal(
    shape: ShapeLike, mean: float = 0, std: float = 1, *, seed: int | None = None
) -> Var:
    """float32 values from the normal distribution.

    Args:
        shape: The shape of the result, as integers or as an int32 `Var`.
        mean: Its mean.
        std: Its standard deviation.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply(
        "GaussianRNG", [as_shape_var(shape)], params.GaussianRNG(_resolve_seed(seed), mean, std)
    )


def random_gamma(concentration: VarLike, scale: VarLike = 1, *, seed: int | None = None) -> Var:
    """A draw from the gamma distribution for each element of the arguments, which broadcast.

    Args:
        concentration: Its shape parameter.
        scale: Its scale.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply(
        "GammaRNG",
        _broadcast_parameters(concentration, scale),
        params.GammaRNG(_resolve_seed(seed)),
    )


def random_beta(alpha: VarLike, beta: VarLike, *, seed: int | None = None) -> Var:
    """A draw from the beta distribution for each element of the arguments, which broadcast.

    Args:
        alpha: Its first parameter.
        beta: Its second parameter.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply("BetaRNG", _broadcast_parameters(alpha, beta), params.BetaRNG(_resolve_seed(seed)))


def random_poisson(rate: VarLike, *, seed: int | None = None) -> Var:
    """One count, as a float, for each rate.

    Args:
        rate: The mean of each count.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply(
        "PoissonRNG", promote_operands(rate, floating=True), params.PoissonRNG(_resolve_seed(seed))
    )


def random_permutation(n: int | Var, *, seed: int | None = None) -> Var:
    """The integers below `n`, in a random order.

    Args:
        n: The number of integers.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply("PermutationRNG", [as_shape_var(n)], params.PermutationRNG(_resolve_seed(seed)))


def random_shuffle(x: VarLike, *, seed: int | None = None) -> Var:
    """`x` in a random order along its first axis.

    Args:
        x: The tensor.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    return apply("ShuffleRNG", [as_var(x)], params.ShuffleRNG(_resolve_seed(seed)))


def dropout(x: VarLike, drop_prob: float, training: bool = True, *, seed: int | None = None) -> Var:
    """Zero each element with that probability, and scale the rest to keep the mean.

    Args:
        x: The tensor.
        drop_prob: The probability of a zero.
        training: If false, the result is `x`.
        seed: The seed of the sequence. By default it is chosen at random.
    """
    x = as_var(x)
    return apply("Dropout", [x], params.Dropout(drop_prob, _resolve_seed(seed))) if training else x


def _broadcast_parameters(a: VarLike, b: VarLike) -> list[Var]:
    pair = promote_operands(a, b, floating=True)
    shape = apply("GetVarShape", pair, params.OptionalAxisV1())
    return [broadcast_to(x, shape) for x in pair]


class Random(Rules):
    """A subclass defines `draw` in place of `kernel`."""

    pure = False

    def is_random(self, op: Operator) -> bool:
        return True

    def draw(self, op: Operator, *generator_and_arrays: Any, **_: Any) -> Any:
        raise NotImplementedError

    def run(self, op: Operator, arrays: Sequence[Array], context: Context) -> Any:
        # Operators are copied when shapes change, so the generator is keyed by the seed. Operators
        # with one seed, as in a traced model, draw from it in sequence and so are independent.
        key = (Random, op.param.seed)
        if key not in context.state:
            context.state[key] = np.random.default_rng(op.param.seed)
        return self.draw(op, context.state[key], *convert_kernel_inputs(op, arrays))

    def gradient(self, op: Operator, *gradients: Any, **_: Any) -> Any:
        return []


class _ShapedRNG(Random):
    def dtypes(self, op: Operator, shape: Var) -> DType:
        dtype = DType(op.param.dtype)
        is_integer_permutation = dtype.is_integer and op.type == "PermutationRNG"
        if not dtype.is_float and not is_integer_permutation:
            raise GraphError(
                f"the dtype must be floating-point, or integer for PermutationRNG, got {dtype}"
            )
        return dtype

    def shapes(self, op: Operator, shape: Var) -> Shape:
        return get_shape_dims(shape)


@register()
class UniformRNG(_ShapedRNG):
    def draw(self, op: Operator, generator: Generator, shape: Array) -> Array:
        return 1 - generator.random(to_static_shape(op.output.dims), np.float32)

    def lower(self, op: Operator, g: Emitter, shape: Value) -> Value:
        return Sampler(op, g, g.index(shape)).sample_uniform()


@register()
class GaussianRNG(_ShapedRNG):
    def draw(self, op: Operator, generator: Generator, shape: Array) -> Array:
        return (
            generator.standard_normal(to_static_shape(op.output.dims)) * op.param.std
            + op.param.mean
        )

    def lower(self, op: Operator, g: Emitter, shape: Value) -> Value:
        y = Sampler(op, g, g.index(shape)).sample_normal()
        y = y if op.param.std == 1 else y * op.param.std
        return y + op.param.mean if op.param.mean else y


@register()
class PermutationRNG(_ShapedRNG):
    def shapes(self, op: Operator, shape: Var) -> Shape:
        dims, dtype = get_shape_dims(shape), op.output.dtype
        max_value = 2**24 if dtype.is_float else dtype.bounds[1]
        size = multiply_dims(dims)
        if not isinstance(size, Symbol) and size - 1 > max_value:
            raise GraphError(
                f"a permutation of {dtype} must have at most {max_value + 1} elements, got {size}"
            )
        return dims

    def draw(self, op: Operator, generator: Generator, shape: Array) -> Array:
        return generator.permutation(int(multiply_dims(op.output.dims))).reshape(
            to_static_shape(op.output.dims)
        )

    def lower(self, op: Operator, g: Emitter, shape: Value) -> Value:
        shape = g.index(shape)
        order = Sampler(op, g, g.op("ReduceProd", shape)).sample_permutation()
        return g.op("Reshape", order, shape, allowzero=1)


@register()
class ShuffleRNG(Random):
    def dtypes(self, op: Operator, x: Var) -> list[DType]:
        return [x.dtype, INT32]

    def shapes(self, op: Operator, x: Var) -> list[Shape]:
        return [x.dims, x.dims[:1]]

    def draw(self, op: Operator, generator: Generator, x: Array) -> list[Array]:
        order = generator.permutation(len(x))
        return [x[order], order]

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        return apply("ShuffleRNGBackward", [dy, op.outputs[1], op.inputs[0]], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> list[Value]:
        order = Sampler(op, g, g.op("Shape", x, end=1)).sample_permutation()
        return [g.op("Gather", x, order), order]


@register()
class ShuffleRNGBackward(Rules):
    def shapes(self, op: Operator, dy: Var, order: Var, x: Var) -> Shape:
        unify_shapes(order.dims, dy.dims[:1], "the lengths of order and dy")
        return unify_shapes(dy.dims, x.dims, "the shapes of dy and x")

    def decompose(self, op: Operator, dy: Var, order: Var, x: Var) -> Var:
        return apply_index_operator(
            "IndexingSetMultiAxisVec", [zeros_like(dy), dy], [IndexItem(0, idx=order)]
        )


@register("GammaRNG", "BetaRNG", "PoissonRNG", "ExponentialRNG")
class ParametrizedRNG(Random):
    """Generates one sample for each element of its inputs, the distribution's parameters."""

    def dtypes(self, op: Operator, *inputs: Var) -> DType:
        count = 2 if op.type in ("GammaRNG", "BetaRNG") else 1
        check_input_count(op, count)
        for x in inputs:
            check_float("each input", x)
        return inputs[0].dtype

    def shapes(self, op: Operator, *inputs: Var) -> Shape:
        return unify_shapes(inputs[0].dims, inputs[-1].dims, "the shapes of the inputs")

    def _is_valid(self, op: Operator, x: Any) -> Any:
        may_be_zero = op.type in ("GammaRNG", "PoissonRNG")
        return (x >= 0 if may_be_zero else x > 0) & (x < np.inf)

    def draw(self, op: Operator, generator: Generator, *arrays: Array) -> Array:
        for index, x in enumerate(arrays):
            invalid = x[~self._is_valid(op, x)]
            if invalid.size:
                raise GraphError(
                    f"{op!r}: input {index} must be positive and finite, got {invalid[0]}"
                )
        if op.type == "ExponentialRNG":
            return generator.standard_exponential(arrays[0].shape) / arrays[0]
        return getattr(generator, op.type.removesuffix("RNG").lower())(*arrays)

    def lower(self, op: Operator, g: Emitter, *values: Value) -> Value:
        wide = [g.cast(x, FLOAT32) for x in values]
        first, *rest = (g.assert_all(x, self._is_valid(op, x)) for x in wide)
        sampler = Sampler(op, g, g.op("Shape", first))
        if op.type == "ExponentialRNG":
            return -g.op("Log", sampler.sample_uniform()) / first
        if op.type == "PoissonRNG":
            return sampler.sample_poisson(first)
        if op.type == "GammaRNG":
            return g.op("Exp", sampler.sample_log_gamma(first)) * rest[0]
        return 1 / (
            1 + g.op("Exp", sampler.sample_log_gamma(rest[0]) - sampler.sample_log_gamma(first))
        )


@register()
class MultinomialRNG(Random):
    """Samples classes for each row of weights, which need not sum to 1."""

    def dtypes(self, op: Operator, weights: Var) -> DType:
        return INT32

    def shapes(self, op: Operator, weights: Var) -> Shape:
        check_rank("weights", weights, 2)
        check_float("weights", weights)
        (rows, classes), count = weights.dims, op.param.num_samples
        has_enough_classes = op.param.replacement or isinstance(classes, Symbol) or count <= classes
        if not has_enough_classes:
            raise GraphError(
                f"without replacement, num_samples must be at most the class count {classes}, "
                f"got {count}"
            )
        return rows, count

    def draw(self, op: Operator, generator: Generator, weights: Array) -> Array:
        count, totals = op.param.num_samples, weights.sum(1, np.float64, keepdims=True)
        is_valid = (weights >= 0).all() and ((totals > 0) & (totals < np.inf)).all()
        if not is_valid:
            raise GraphError(
                f"{op!r}: each row of weights must be finite and non-negative with a positive sum, "
                f"got values from {weights.min(initial=np.inf)} to {weights.max(initial=-np.inf)}"
            )
        if not op.param.replacement:  # the exponential race: the smallest E / weight wins
            race_times = generator.standard_exponential(weights.shape) / weights
            return np.argsort(race_times, 1, kind="stable")[:, :count]
        class_counts = generator.multinomial(count, weights / totals)
        classes = np.repeat(np.indices(weights.shape)[1].ravel(), class_counts.ravel())
        return generator.permuted(classes.reshape(len(weights), count), axis=1)

    def lower(self, op: Operator, g: Emitter, weights: Value) -> Value:
        weights, count = g.cast(weights, FLOAT32), op.param.num_samples
        totals = g.reduce("ReduceSum", weights, [1])
        weights = g.assert_all(weights, (weights >= 0) & (totals > 0) & (totals < np.inf))
        sampler = Sampler(op, g, g.op("Shape", weights))
        if op.param.replacement:
            logits, seed = g.op("Log", weights), sampler.create_seed()
            return g.op("Multinomial", logits, result="int32", sample_size=count, seed=seed)
        race_times = g.op(
            "Where", weights > 0, -g.op("Log", sampler.sample_uniform()) / weights, np.inf
        )
        return g.ops("TopK", race_times, [count], results=[None, "int64"], largest=0)[1]


def _get_dropout_scale(op: Operator) -> float:
    probability = op.param.drop_prob
    if not 0 <= probability <= 1:
        raise GraphError(f"drop_prob must be in [0, 1], got {probability}")
    return 0.0 if probability == 1 else float(1 / (1 - np.float32(probability)))


@register()
class Dropout(Random):
    """The second output is a flat byte mask, with 1 for each element that was kept."""

    def is_random(self, op: Operator) -> bool:
        return bool(op.param.drop_prob)

    def dtypes(self, op: Operator, x: Var) -> list[DType]:
        check_float("x", x)
        return [x.dtype, BYTE]

    def shapes(self, op: Operator, x: Var) -> list[Shape]:
        _get_dropout_scale(op)
        return [x.dims, (multiply_dims(x.dims),)]

    def draw(self, op: Operator, generator: Generator, x: Array) -> list[Array]:
        kept = generator.random(x.shape, np.float32) >= op.param.drop_prob
        return [np.where(kept, x * _get_dropout_scale(op), 0), kept.ravel()]

    def gradient(self, op: Operator, dy: Var, _: None) -> Var:
        return apply("DropoutBackward", [dy, op.outputs[1]], op.param)

    def lower(self, op: Operator, g: Emitter, x: Value) -> list[Value]:
        # Not ONNX's Dropout, which back ends remove from an inference graph.
        kept = Sampler(op, g, g.op("Shape", x)).sample_uniform() > op.param.drop_prob
        y = g.op("Where", kept, g.cast(x, FLOAT32) * _get_dropout_scale(op), 0)
        return [y, g.op("Reshape", kept, [-1])]


@register()
class DropoutBackward(Rules):
    def shapes(self, op: Operator, dy: Var, mask: Var) -> Shape:
        _get_dropout_scale(op)
        unify_dims(
            multiply_dims(dy.dims), multiply_dims(mask.dims), "the element counts of dy and mask"
        )
        return dy.dims

    def kernel(self, op: Operator, dy: Array, mask: Array) -> Array:
        return np.where(mask.reshape(dy.shape), dy * _get_dropout_scale(op), 0)

    def gradient(self, op: Operator, gradient: Var) -> Var:
        return apply("DropoutBackward", [gradient, op.inputs[1]], op.param)

    def lower(self, op: Operator, g: Emitter, dy: Value, mask: Value) -> Value:
        kept = g.op("Reshape", g.cast(mask, BOOL), g.op("Shape", dy), allowzero=1)
        return g.op("Where", kept, g.cast(dy, FLOAT32) * _get_dropout_scale(op), 0)
