"""Small ONNX models with dynamic dimensions, in forms that ONNX's node tests do not cover.

Each is in ONNX's text format. ONNX Runtime computes its expected outputs at two sets of dimensions.
"""

import itertools
import zlib

import numpy as np
import onnx

DIM_BINDINGS = [{"N": 1, "H": 9, "W": 8, "T": 5}, {"N": 3, "H": 12, "W": 17, "T": 2}]
IMAGE = "float[N,4,H,W] x"
CASES = {}


def create_model(inputs, body, outputs="y", opset=21, constants="", functions="", **weights):
    """Parse a model from ONNX text. `weights` are arrays, or shapes of random floats."""
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
        f"main ({inputs}) => ({outputs}) {f'<{constants}>' if constants else ''} {{ {body} }}"
        f"{functions}"
    )
    random = np.random.default_rng(0)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.uniform(-1, 1, value).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return proto


def generate_feeds(proto, dim_bindings):
    """Generate inputs. Floats are multiples of 0.25 from -4 to 4, so that ties are common."""
    feeds = {}
    for info in proto.graph.input:
        tensor_type = info.type.tensor_type
        shape = [dim_bindings.get(dim.dim_param, dim.dim_value) for dim in tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        integers = np.random.default_rng(zlib.crc32(info.name.encode())).integers(-16, 17, shape)
        if info.name == "lengths":
            integers = integers % dim_bindings["T"] + 1
        values = (
            integers / 4 if dtype.kind == "f" else integers > 0 if dtype.kind == "b" else integers
        )
        feeds[info.name] = np.asarray(values).astype(dtype)
    return feeds


def add_case(name, *args, **kwargs):
    assert name not in CASES
    CASES[name] = lambda: create_model(*args, **kwargs)


def to_float32(*values):
    return np.array(values, np.float32)


INT64_MAX = 2**63 - 1

# Convolution and pooling
for name, attributes in {
    "plain": "pads=[1,1,1,1]",
    "asymmetric": "pads=[0,2,1,1], strides=[2,1]",
    "same_upper": 'auto_pad="SAME_UPPER", strides=[2,3]',
    "same_lower": 'auto_pad="SAME_LOWER", strides=[2,2]',
    "dilated": "pads=[2,0,1,0], dilations=[2,2]",
}.items():
    conv = f"y = Conv<group=2, {attributes}>(x, w, b)"
    add_case(f"conv_{name}", IMAGE, conv, w=(6, 2, 3, 3), b=(6,))
    add_case(f"deconv_{name}", IMAGE, conv.replace("Conv", "ConvTranspose"), w=(4, 3, 3, 3), b=(6,))
    for ceil in (0,) if "same" in name else (0, 1):
        window = f"kernel_shape=[3,3], ceil_mode={ceil}, {attributes}"
        add_case(f"max_pool_{name}_{ceil}", IMAGE, f"y = MaxPool<{window}>(x)")
        add_case(f"max_pool_indices_{name}_{ceil}", IMAGE, f"y, i = MaxPool<{window}>(x)", "y, i")
        for count in (0,) if ceil and name == "dilated" else (0, 1):
            pool = f"y = AveragePool<{window}, count_include_pad={count}>(x)"
            add_case(f"average_pool_{name}_{ceil}_{count}", IMAGE, pool)
add_case(
    "pool_ceil_drops_window",
    IMAGE,
    "y = MaxPool<kernel_shape=[2,2], strides=[3,2], pads=[1,1,1,1], ceil_mode=1>(x)",
)
add_case(
    "deconv_output_padding",
    IMAGE,
    "y = ConvTranspose<strides=[2,3], pads=[1,0,1,0], output_padding=[1,2]>(x, w)",
    w=(4, 2, 3, 2),
)
for rank, shape in {1: "N,4,W", 3: "N,4,T,H,W"}.items():
    ones, twos, window = [1] * (2 * rank), [2] * rank, (3,) * rank
    for op, weight in {"Conv": (6, 2, *window), "ConvTranspose": (4, 3, *window)}.items():
        conv = f"y = {op}<group=2, pads={ones}, strides={twos}>(x, w, b)"
        add_case(f"{op}_{rank}d", f"float[{shape}] x", conv, w=weight, b=(6,))
    for op in ("MaxPool", "AveragePool", "LpPool"):
        pool = f"y = {op}<kernel_shape={list(window)}, pads={ones}, strides={twos}>(x)"
        add_case(f"{op}_{rank}d", f"float[{shape}] x", pool)
add_case(
    "conv_norm_relu",
    IMAGE,
    "c = Conv(x, w, b) n = BatchNormalization(c, s, t, m, v) y = Relu(n)",
    w=(3, 4, 3, 3),
    b=(3,),
    s=(3,),
    t=(3,),
    m=(3,),
    v=to_float32(1, 2, 3),
)
add_case(
    "shared_conv_norm",
    IMAGE,
    "c = Conv<group=2>(x, w) n = BatchNormalization(c, s, s, s, v) y = Add(n, c)",
    w=(2, 2, 1, 1),
    s=(2,),
    v=to_float32(1, 2),
)
add_case("classifier", IMAGE, "p = GlobalAveragePool(x) f = Flatten(p) y = Gemm(f, w)", w=(4, 3))
add_case("lrn", IMAGE, "y = LRN<size=3, alpha=0.5>(x)")
add_case("instance_norm", IMAGE, "y = InstanceNormalization(x, s, b)", s=(4,), b=(4,))
add_case("group_norm", IMAGE, "y = GroupNormalization<num_groups=2>(x, s, b)", s=(4,), b=(4,))

# Resampling
COORDINATE_MODES = (
    "half_pixel",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "half_pixel_symmetric",
)
TARGETS = {
    "double": ("s", to_float32(1, 1, 2, 2)),
    "triple": ("s", to_float32(1, 1, 3, 1)),
    "odd": ("s", to_float32(1, 1, 0.75, 1.5)),
    "sized": (", s", np.array([5, 20])),
}
for mode, coordinate_mode, target in itertools.product(
    ("nearest", "linear", "cubic"), COORDINATE_MODES, TARGETS
):
    if mode == "cubic" and target in ("double", "triple"):
        continue
    axes = ", axes=[2,3]" if target == "sized" else ""
    attributes_text = f'mode="{mode}", coordinate_transformation_mode="{coordinate_mode}"{axes}'
    inputs, value = TARGETS[target]
    add_case(
        f"resize_{mode}_{coordinate_mode}_{target}",
        IMAGE,
        f"y = Resize<{attributes_text}>(x, , {inputs})",
        s=value,
    )
for mode, target in itertools.product(("floor", "ceil", "round_prefer_ceil"), ("double", "odd")):
    attributes_text = f'nearest_mode="{mode}", coordinate_transformation_mode="asymmetric"'
    add_case(
        f"resize_{mode}_{target}",
        IMAGE,
        f"y = Resize<{attributes_text}>(x, , s)",
        s=TARGETS[target][1],
    )
for mode in ("nearest", "linear"):
    scales = to_float32(1, 1, 2, 1.5)
    add_case(f"upsample_{mode}", IMAGE, f'y = Upsample<mode="{mode}">(x, s)', opset=9, s=scales)
    add_case(
        f"resize_10_{mode}", IMAGE, f'y = Resize<mode="{mode}">(x, s)', opset=10, s=scales / 2 + 0.5
    )
add_case("resize_10_down", IMAGE, "y = Resize(x, s)", opset=10, s=to_float32(1, 1, 0.75, 0.5))
add_case(
    "resize_antialias",
    IMAGE,
    'y = Resize<mode="linear", antialias=1, axes=[2,3]>(x, , , s)',
    s=[4, 3],
)
add_case(
    "resize_like",
    f"{IMAGE}, float[N,4,W,T] other",
    's = Shape(other) y = Resize<mode="linear">(x, , , s)',
)
for mode, border, corners in itertools.product(
    ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
):
    attributes_text = f'mode="{mode}", padding_mode="{border}", align_corners={corners}'
    body = f"g = Mul(grid, k) y = GridSample<{attributes_text}>(x, g)"
    inputs = f"{IMAGE}, float[N,T,6,2] grid"
    add_case(f"grid_sample_{mode}_{border}_{corners}", inputs, body, k=to_float32(0.3713))
for mode, ratio, coordinate_mode in itertools.product(("avg", "max"), (0, 2), ("", "output_")):
    attributes_text = f'mode="{mode}", sampling_ratio={ratio}, output_height=2, output_width=3'
    add_case(
        f"roi_align_{mode}_{ratio}_{coordinate_mode}",
        IMAGE,
        f"y = RoiAlign<{attributes_text}, "
        f'coordinate_transformation_mode="{coordinate_mode}half_pixel">(x, r, b)',
        r=to_float32([0.3, 1, 7, 5.2], [-3.1, -2.2, 20, 6], [2, 2, 2.4, 2.3]),
        b=[0, 0, 0],
    )
for name, max_boxes in {"few": 3, "unbounded": INT64_MAX}.items():
    add_case(
        f"nms_{name}",
        "float[N,W,4] boxes, float[N,2,W] scores",
        "y = NonMaxSuppression(boxes, scores, most, overlap, lowest)",
        most=[max_boxes],
        overlap=to_float32(0.11),
        lowest=to_float32(-1),
    )
add_case(
    "nms_of_nothing",
    "float[N,W,4] boxes, float[N,2,W] scores",
    "y = NonMaxSuppression(boxes, scores, most, overlap, lowest)",
    most=[5],
    overlap=to_float32(0.5),
    lowest=to_float32(9),
)

# Shapes, slices and indices
for i, bounds in enumerate(
    [
        (1, INT64_MAX, 1),
        (-100, -2, 2),
        (-1, -INT64_MAX - 1, -1),
        (100, -100, -3),
        (-100, -INT64_MAX, -1),
        (7, 3, 1),
    ]
):
    limits = {name: [bound] for name, bound in zip("abc", bounds)}
    add_case(f"slice_{i}", IMAGE, "y = Slice(x, a, b, axes, c)", axes=[3], **limits)
add_case("slice_9", IMAGE, f"y = Slice<starts=[-3], ends=[{INT64_MAX}], axes=[2]>(x)", opset=9)
add_case(
    "slice_sentinel_beside_size",
    IMAGE,
    "n = Shape<end=1>(x) far = Unsqueeze(big, zero) ends = Concat<axis=0>(n, far)"
    "y = Slice(x, starts, ends, axes)",
    big=INT64_MAX,
    zero=[0],
    starts=[0, 1],
    axes=[2, 3],
)
add_case("min_of_sentinel", "int64[N] x", "y = Min(x, big)", big=INT64_MAX)
add_case("clip_to_sentinel", "int64[W] x", "y = Clip(x, zero, big)", zero=0, big=INT64_MAX)
add_case("huge_constants_cancel", "int64[W] x", "k = Div(a, b) y = Mul(x, k)", a=2**40, b=2**38)
for mode in ("constant", "reflect", "edge", "wrap"):
    add_case(f"pad_{mode}", IMAGE, f'y = Pad<mode="{mode}">(x, p)', p=[0, 0, 2, 0, 0, 0, 1, 3])
add_case("pad_cuts", IMAGE, "y = Pad(x, p)", p=[0, 0, -2, 1, 0, 1, 1, -3])
add_case("pad_9", IMAGE, "y = Pad<pads=[0,0,1,1,0,0,0,2], value=1.5>(x)", opset=9)
add_case("reshape_zero", IMAGE, "y = Reshape(x, s)", s=[0, 2, -1, 0])
add_case(
    "reshape_computed",
    IMAGE,
    "n = Shape<end=1>(x) m = Sub(n, n) k = Sub(m, one) s = Concat<axis=0>(m, k) y = Reshape(x, s)",
    one=[1],
)
add_case("expand_to_one", "float[N,1,W] x", "y = Expand(x, s)", s=[2, 1, 3, 1])
add_case(
    "expand_either_way",
    "float[N,3] x, float[T] t",
    "s = Shape(x) u = Expand(x, one) y = Expand(u, s) z = Neg(t)",
    "y, z",
    one=[1, 1],
)
add_case("tile", IMAGE, "y = Tile(x, r)", r=[2, 1, 1, 3])
add_case("split_uneven", IMAGE, "y, z = Split<axis=3, num_outputs=2>(x)", "y, z")
add_case(
    "rank_9",
    "float[N,48,W] x",
    "a = Reshape(x, s) b = Transpose<perm=[0,5,1,7,2,6,8,3,4]>(a) y = Flatten<axis=2>(b)",
    s=[0, 2, 1, 2, 3, 2, 1, 2, -1],
)
add_case("softmax_11", IMAGE, "y = Softmax<axis=2>(x)", opset=11)
add_case(
    "scalars",
    "float x, int64 k",
    "c = Cast<to=1>(k) p = Mul(x, c) y = Unsqueeze(p, a)",
    "p, y",
    a=[0, 1],
)
add_case("gather_negative", IMAGE, "y = Gather<axis=3>(x, i)", i=[[-1, 0], [2, -3]])
add_case("gather_nd", IMAGE, "y = GatherND(x, i)", i=[[[0, -1, 3]], [[-1, 2, -2]]])
add_case("range_of_size", IMAGE, "n = Size(x) y = Range(n, a, b)", a=3, b=-7)
add_case("trilu", IMAGE, "y = Trilu<upper=0>(x, k)", k=-1)
for largest in (0, 1):
    add_case(
        f"top_k_ties_{largest}",
        IMAGE,
        f"y, i = TopK<axis=2, largest={largest}>(x, k)",
        "y, i",
        k=[5],
    )
    add_case(
        f"arg_max_ties_{largest}", IMAGE, f"y = ArgMax<axis=3, select_last_index={largest}>(x)"
    )
    add_case(
        f"unique_{largest}",
        "int64[H,W] x",
        f"y, a, b, c = Unique<sorted={largest}>(x)",
        "y, a, b, c",
    )
for reduction in ("add", "mul", "max", "min"):
    add_case(
        f"scatter_{reduction}",
        "float[N,17] x, int64[N,W] i, float[N,W] u",
        f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)',
    )
add_case(
    "mask_then_max",
    "float[W] x",
    "m = Greater(x, k) s = Compress(x, m) y = ReduceMax(s)",
    k=to_float32(9),
)
add_case("non_zero", "bool[N,W] x", "y = NonZero(x)")
add_case(
    "sequence",
    IMAGE,
    "s = SplitToSequence<axis=1, keepdims=0>(x) e = SequenceErase(s, k) a = SequenceAt(s, k)"
    "t = SequenceInsert(e, a) y = ConcatFromSequence<axis=-1, new_axis=1>(t)",
    k=1,
)

# Arithmetic
add_case("round_ties", IMAGE, "y = Round(x)")
add_case(
    "integer_division",
    "int64[H,W] x",
    "y = Div(x, k) z = Mod(x, k) w = Mod<fmod=1>(x, k)",
    "y, z, w",
    k=-3,
)
add_case("integer_power", "int64[H,W] x", "y = Pow(x, k)", k=7)
add_case("integer_square", "int64[H,W] x", "s = Add(x, k) y = Mul(s, s)", k=40001)
add_case("integer_cube", "int64[H,W] x", "s = Add(x, k) q = Mul(s, s) y = Mul(q, s)", k=1001)
add_case("xor", "int32[H,W] x, int32[W] z", "y = BitwiseXor(x, z)")
add_case(
    "integer_twice",
    "int64[H,W] x, int64[W] z",
    "s = Add(z, k) a = Sub(x, s) y = Sub(a, s)",
    k=2**28 + 1,
)
add_case(
    "max_of_infinities",
    "bool[H,2] m",
    "w = Where(m, a, b) y = ReduceMax(w, k)",
    a=to_float32(1),
    b=to_float32(-np.inf),
    k=[1],
)
add_case(
    "strided_plus_row", "float[N,4,2,4] x", "g = Gather<axis=2>(x, k) y = Add(g, w)", k=1, w=(4, 4)
)
add_case(
    "sliced_times_row",
    "float[N,4,8] x",
    "a, b = Split<axis=2, num_outputs=2>(x) c = Add(a, b) y = Mul(c, w) z = Sub(a, w)",
    "y, z",
    w=(4,),
)
add_case("integer_mean", "int32[H,W] x", "y = ReduceMean(x, a)", a=[1])
add_case("integer_matmul", "int64[N,H,W] x, int64[W,3] w", "y = MatMul(x, w)")
add_case("matmul_broadcasts", "float[N,1,H,W] x, float[T,W,2] w", "y = MatMul(x, w)")
add_case("where_infinite", "float[H,W] x", "r = Reciprocal(x) m = IsInf(r) y = Where(m, x, r)")
add_case(
    "casts", "float[H,W] x", "y = Cast<to=7>(x) z = Cast<to=9>(x) w = Cast<to=10>(y)", "y, z, w"
)
for op in ("Elu", "Selu", "Softsign", "Softplus", "HardSigmoid", "ThresholdedRelu", "Shrink"):
    add_case(f"{op}_10", "float[N,W] x", f"y = {op}(x)", opset=10)
add_case("clip_9", "float[N,W] x", "y = Clip<min=-1.0, max=2.0>(x)", opset=9)
for i, equation in enumerate(["nhw,ntw->nth", "...hw,...tw", "nhw,ntw->", "nhw,ntv->hvt"]):
    add_case(
        f"einsum_{i}", "float[N,H,W] a, float[N,T,W] b", f'y = Einsum<equation="{equation}">(a, b)'
    )
add_case(
    "local_function",
    IMAGE,
    "a = local.Scaled<slope=0.5>(x) y = local.Scaled(a)",
    functions='<domain: "local", opset_import: ["" : 21]>'
    "Scaled <slope: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }",
)

# Quantized graphs
add_case(
    "quantize_ties",
    IMAGE,
    "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
    "q, y",
    s=to_float32(0.5, 0.015625, 1, 2),
    z=np.uint8([3, 128, 0, 255]),
)
add_case(
    "matmul_integer_long",
    "uint8[N,3000] x",
    "y = MatMulInteger(x, w, z)",
    w=np.full((3000, 2), 255, np.uint8),
    z=np.uint8(1),
)
add_case("dynamic_quantize", IMAGE, "y, s, z = DynamicQuantizeLinear(x)", "y, s, z")

# Recurrent layers and control flow
for (op, gates), lengths in itertools.product(
    {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("", "lengths")
):
    results = "y, h, c" if op == "LSTM" else "y, h"
    add_case(
        f"{op}_{lengths}",
        "float[T,N,3] x, float[2,N,2] first" + ", int32[N] lengths" * bool(lengths),
        f'{results} = {op}<hidden_size=2, direction="bidirectional">(x, w, r, b, {lengths}, first)',
        results,
        w=(2, 2 * gates, 3),
        r=(2, 2 * gates, 2),
        b=(2, 4 * gates),
    )
add_case(
    "gru_unrolled",
    "float[4,N,3] x",
    'y = GRU<hidden_size=2, linear_before_reset=1, direction="reverse", clip=0.5>(x, w, r, b)',
    w=(1, 6, 3),
    r=(1, 6, 2),
    b=(1, 12),
)
add_case(
    "if_shapes_differ",
    "float[N,W] x",
    "n = Size(x) c = Greater(n, k) y = If(c) <then_branch = a () => (float[?,?] p)"
    "{ p = Transpose(x) }, else_branch = b () => (float[?,?] q) { q = Concat<axis=0>(x, x) }>",
    k=10,
)
LOOP = (
    "y, z = Loop(n, go, x) <body = b (int64 i, bool c, float[N,W] s) =>"
    "(bool d, float[N,W] t, int64 u) { d = Less(i, stop) t = Add(s, x) u = Mul(i, i) }>"
)
add_case("loop_unrolled", "float[N,W] x", LOOP, "y, z", n=INT64_MAX, go=True, stop=3)
add_case(
    "loop_free",
    "float[N,W] x",
    f"m = Size(x) n = Sub(m, eight) {LOOP}",
    "y, z",
    eight=8,
    go=True,
    stop=20,
)
for name, shape in {"unrolled": "N,3", "free": "N,T"}.items():
    add_case(
        f"scan_{name}",
        f"float[N] s, float[{shape}] x",
        "y, z = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],"
        "scan_output_axes=[1], body = b (float[N] p, float[N] e) => (float[N] q, float[N] r)"
        "{ q = Add(p, e) r = Mul(q, e) }>",
        "y, z",
    )
