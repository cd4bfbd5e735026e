"""Selection of the operators that run in int8, and of the tensors that must share a scale."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from mgekit.dtypes import FLOAT32
from mgekit.graph.nodes import Operator, Var
from mgekit.graph.rewrite import build_consumer_map, sort_topologically
from mgekit.transforms.lite.region_conversion import get_data_inputs, is_convertible_data_movement
from mgekit.transforms.passes.pattern_matching import get_type_or_mode

#: The Elemwise modes for which MegEngine has a fast int8 kernel, named with the prefix Q.
_INT8_ARITHMETIC_MODES = ("ADD", "FUSE_ADD_RELU", "MUL", "SIGMOID", "H_SWISH")
#: These never increase a magnitude, and commute with rounding.
_CLIPPING_MODES = ("RELU", "MIN")
#: Beyond these bounds of its input, a function is constant, or within 1 LSB of it.
_SATURATION_BOUNDS = {"H_SWISH": (-3, math.inf), "HSIGMOID": (-3, 3), "SIGMOID": (-8, 8)}


class QuantizationScheme(NamedTuple):
    """What the int8 kernels of a target support."""

    #: Per-channel weights and asymmetric activations. Otherwise, MegEngine's symmetric dtypes.
    is_per_channel: bool
    #: Whether a matrix product must have an int8 output to compute in int8, as in TFLite.
    requantizes_products: bool
    #: Whether there is a kernel for H_SWISH. Without one, it is a product with HSIGMOID.
    has_hard_swish: bool
    #: Whether activations must be symmetric even with per-channel weights, as in TensorRT.
    is_symmetric: bool = False


MEGENGINE_SCHEME = QuantizationScheme(False, requantizes_products=False, has_hard_swish=True)
ONNX_SCHEME = QuantizationScheme(True, requantizes_products=False, has_hard_swish=False)
TENSORRT_SCHEME = ONNX_SCHEME._replace(is_symmetric=True)
TFLITE_SCHEME = QuantizationScheme(True, requantizes_products=True, has_hard_swish=True)


class DisjointSets:
    """A union-find structure over variables."""

    def __init__(self) -> None:
        self._parents: dict[Var, Var] = {}

    def merge_sets(self, variables: Iterable[Var]) -> None:
        first, *others = map(self.find_root, variables)
        self._parents.update((var, first) for var in others if var is not first)

    def find_root(self, var: Var) -> Var:
        """The representative of the set that contains `var`."""
        while var in self._parents:
            var = self._parents[var]
        return var


def get_variable_operands(op: Operator) -> list[Var]:
    """The non-constant data inputs of `op`, which are int8 if `op` is."""
    return [x for x in get_data_inputs(op, op.inputs) if not x.is_known]


def _has_per_channel_form(op: Operator) -> bool:
    """The operators of squeeze-excitation that ONNX and TFLite, unlike MegEngine, requantize."""
    if op.type in ("Reduce", "AdaptivePooling"):
        return op.param.mode in ("MEAN", "AVERAGE")
    return get_type_or_mode(op) == "HSIGMOID"


def is_scale_preserving(op: Operator) -> bool:
    """Whether each output element of `op` is an input element or a clipping bound."""
    if op.type == "Pooling":
        return bool(op.param.mode == "MAX")
    if get_type_or_mode(op) == "MIN":
        return any(x.value is not None and (x.value > 0).all() for x in op.inputs)
    return get_type_or_mode(op) == "RELU" or is_convertible_data_movement(op)


class QuantizationPlan:
    """An operator between layers runs in int8 if its output would be quantized anyway."""

    def __init__(
        self,
        outputs: Sequence[Var],
        layers: Collection[Operator],
        scheme: QuantizationScheme,
        rounds_outputs: bool = True,
    ) -> None:
        operators = sort_topologically(outputs)
        consumers = build_consumer_map(op for op in operators if op.type != "GetVarShape")
        self._scheme, self._layers, self._consumers = scheme, layers, consumers
        #: The operators with int8 inputs. All except matrix products also have int8 outputs.
        self.int8_operators = set(layers)
        candidates = _find_int8_candidates(operators, layers, scheme)
        self._outputs = output_set = set(outputs)
        #: The outputs of the graph that their layers can also return as floats.
        self.optional_tensors = {
            y
            for y in outputs
            if y.owner in layers and y.owner.type != "Linear" and y not in consumers
            if scheme in (ONNX_SCHEME, TENSORRT_SCHEME)
        }
        self._rounds_outputs = rounds_outputs
        for op in reversed(candidates):
            op_consumers = {consumer for y in op.outputs for consumer in consumers.get(y, ())}
            float_consumers = op_consumers - self.int8_operators
            # The last sum of a residual network may stay in float while the earlier ones are int8.
            may_round = (
                all(
                    get_type_or_mode(member) in _INT8_ARITHMETIC_MODES
                    for member in (op, *float_consumers)
                )
                or not float_consumers
            )
            if op_consumers != float_consumers and may_round and output_set.isdisjoint(op.outputs):
                self.int8_operators.add(op)
        for op in candidates:  # moving values that are already quantized adds no error
            if (
                is_scale_preserving(op)
                and op.type != "Concat"
                and self.has_int8_output(get_variable_operands(op)[0].owner)
            ):
                self.int8_operators.add(op)

        self.groups = DisjointSets()
        #: The tensors that are known to have no negative element.
        self.nonnegative: set[Var] = set()
        tensors: dict[Var, None] = {}
        for op in (op for op in operators if op in self.int8_operators):
            tensors.update(dict.fromkeys(get_variable_operands(op)))
            tensors.update(dict.fromkeys(op.outputs if self.has_int8_output(op) else ()))
            if is_scale_preserving(op):
                self.groups.merge_sets([*get_variable_operands(op), *op.outputs])
            is_rectified = "RELU" in (
                op.param.nonlineMode if op.type == "ConvBias" else get_type_or_mode(op)
            )
            if is_rectified or (
                is_scale_preserving(op) and self.nonnegative.issuperset(get_variable_operands(op))
            ):
                self.nonnegative.update(op.outputs)
        #: The tensors that are int8.
        self.tensors = list(tensors)
        #: The tensors that calibrate the scale of their group. A tensor whose only consumer is a
        #: ReLU6 or a MaxPool may saturate, so its range is measured after that operator.
        self.calibration_tensors = [
            x
            for x in tensors
            if x in output_set
            or not all(
                op in self.int8_operators and is_scale_preserving(op) for op in consumers.get(x, ())
            )
        ]

    def has_int8_output(self, op: Operator) -> bool:
        if not self._rounds_outputs and op.output in self.optional_tensors:
            return False
        return op in self.int8_operators and (
            op.type != "Linear" or self._scheme.requantizes_products
        )

    def find_saturation_bounds(self, x: Var) -> tuple[float, float] | None:
        """The range outside which the value of `x` makes no difference to its consumers."""
        consumers = self._consumers.get(x, [])
        modes = [get_type_or_mode(op) for op in consumers]
        if x in self._outputs:
            return None
        is_gated = modes in (["SIGMOID", "MUL"], ["HSIGMOID", "MUL"])
        if is_gated and self._consumers.get(consumers[0].output) == consumers[1:]:
            return _SATURATION_BOUNDS[modes[0]][0], math.inf  # SiLU or hard swish
        return _SATURATION_BOUNDS.get(modes[0]) if len(modes) == 1 else None

    def find_range_limits(self, root: Var) -> tuple[float, float]:
        """The bounds beyond which a wider range is useless to some tensor of a scale group."""
        low, high = -math.inf, math.inf
        for x in (x for x in self.tensors if self.groups.find_root(x) is root):
            bounds = self.find_saturation_bounds(x) or (low, high)
            low, high = max(low, bounds[0]), min(high, bounds[1])
            if get_type_or_mode(x.owner) in ("SIGMOID", "HSIGMOID"):
                high = min(high, 1)
            elif get_type_or_mode(x.owner) == "MIN":
                high = min([high, *(y.value.min() for y in x.owner.inputs if y.value is not None)])
        return low, float(high)

    def find_dependent_layers(self, x: Var) -> set[Operator]:
        """The layers that must all compute in float32 for `x` to be a float tensor."""
        source = x.owner
        while source in self.int8_operators and is_scale_preserving(source):
            source = get_variable_operands(source)[0].owner
        operators = [source] if source in self._layers and self.has_int8_output(source) else []
        frontier = [source.output if source is not x.owner and operators else x]
        for var in frontier:
            for op in self._consumers.get(var, ()):
                if op in self.int8_operators and op not in operators:
                    operators.append(op)
                    frontier += () if op in self._layers else op.outputs
        return {op for op in operators if op in self._layers}


def _find_int8_candidates(
    operators: Sequence[Operator], layers: Collection[Operator], scheme: QuantizationScheme
) -> list[Operator]:
    """The operators with an int8 form: data movement, and arithmetic on convolution outputs."""
    candidates: list[Operator] = []
    convolved = {op.output for op in layers if op.type != "Linear"}
    for op in operators:
        if op in layers or not all(x.shape for x in (*op.inputs, *op.outputs)):
            continue
        is_convolved = not convolved.isdisjoint(op.inputs)
        if is_convolved and (op.type == "Elemwise" or is_scale_preserving(op)):
            convolved.update(op.outputs)
        if op.output.dtype != FLOAT32 or not op.inputs or not get_variable_operands(op):
            continue
        has_constant = len(get_variable_operands(op)) < len(get_data_inputs(op, op.inputs))
        if get_type_or_mode(op) in _CLIPPING_MODES:
            is_candidate = is_convolved and is_scale_preserving(op)
        else:
            is_candidate = not has_constant and (
                is_scale_preserving(op)
                or (is_convolved and get_type_or_mode(op) in _INT8_ARITHMETIC_MODES)
                or (is_convolved and scheme.is_per_channel and _has_per_channel_form(op))
            )
        if is_candidate:
            candidates.append(op)
    return candidates
