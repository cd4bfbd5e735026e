"""Recurrent networks and attention, with their backward operators."""

from harness import case
from mgekit import params
from mgekit.graph.nodes import Operator

SMALL = {"low": -0.6, "high": 0.6}
ACTIVATIONS = ("TANH", "RELU", "IDENTITY")


def create_cell_inputs(t, gates):
    batch, features, hidden = t.shape(3)
    width = gates * hidden
    create_tensor, bias = t.choice(t.input, t.constant), t.choice((width,), (1, width))
    x, h = t.input((batch, features)), t.input((batch, hidden))
    return [
        x,
        create_tensor((width, features)),
        create_tensor(bias),
        h,
        create_tensor((width, hidden)),
        create_tensor(bias),
    ]


@case(gradient=True)
def build_rnn_cell_case(t):
    return Operator(
        "RNNCell", create_cell_inputs(t, 1), [params.RNNCell(t.choice(*ACTIVATIONS))]
    ).output


@case(gradient=True)
def build_lstm_cell_case(t):
    inputs = create_cell_inputs(t, 4)
    return list(Operator("LSTMCell", [*inputs, t.input(inputs[3].shape)], [params.Empty()]).outputs)


def build_recurrent_operator(t, type, layers, directions, activation=None, dtype="float32"):
    time, batch, features, hidden = t.shape(4, high=4)
    bias = t.bool()
    form = (layers, directions == 2, bias, hidden)
    param = params.LSTM(*form) if type == "LSTM" else params.RNN(*form, nonlineMode=activation)
    gates, states = (4, 2) if type == "LSTM" else (1, 1)
    columns = features + (layers - 1) * directions * hidden + layers * (hidden + 2 * bias)
    inputs = [t.input((time, batch, features), dtype)]
    inputs += [t.input((layers * directions, batch, hidden), dtype) for _ in range(states)]
    create_tensor = t.choice(t.input, t.constant)
    inputs.append(create_tensor((gates * hidden, directions * columns), dtype, **SMALL))
    return Operator(type, inputs, [param])


def build_recurrent_backward(t, op):
    (x, *states, flat), (*results, reserve) = op.inputs, op.outputs
    inputs = [x, results[0], *states, *(t.input(y.shape) for y in results), flat, reserve]
    return list(Operator(f"{op.type}Backward", inputs, op.params).outputs)


@case(gradient=True)
def build_rnn_case(t):
    return list(
        build_recurrent_operator(
            t, "RNN", t.int(1, 2), t.int(1, 2), t.choice(*ACTIVATIONS)
        ).outputs[:-1]
    )


@case(gradient=True)
def build_lstm_case(t):
    return list(build_recurrent_operator(t, "LSTM", t.int(1, 2), t.int(1, 2)).outputs[:-1])


@case(tolerance=1e-2)  # MegEngine rounds after every step
def build_recurrent_half_case(t):
    type = t.choice("RNN", "LSTM")
    return list(
        build_recurrent_operator(t, type, t.int(1, 3), t.int(1, 2), "TANH", "float16").outputs[:-1]
    )


@case()
def build_rnn_backward_case(t):
    # MegEngine's kernel mixes up layers and directions, and takes IDENTITY for TANH.
    return build_recurrent_backward(
        t, build_recurrent_operator(t, "RNN", 1, 1, t.choice("TANH", "RELU"))
    )


@case(not_refereed="MegEngine's kernel permutes the gates and reads uninitialized memory")
def build_lstm_backward_case(t):
    return build_recurrent_backward(t, build_recurrent_operator(t, "LSTM", 1, 1))


def build_attention_operator(t, extras=False, **options):
    batch, heads, queries, keys, size, value_size = t.shape(6, high=3)
    fields, count = {}, 0

    def add_projection(name, features, outputs):
        nonlocal count
        bias = t.bool()
        fields.update({f"{name}proj_size": outputs, f"{name}bias": bias})
        count += (features + bias) * outputs

    features = {}
    for name, head_size in (("q", size), ("k", size), ("v", value_size)):
        features[name] = head_size
        if t.int(0, 3):
            features[name] = t.int(1, 4)
            add_projection(name, features[name], heads * head_size)
    if t.int(0, 3) or not count:
        add_projection("o", heads * value_size, t.int(1, 4))
    lengths = {"q": queries, "k": keys, "v": keys}
    inputs = [t.input((batch, lengths[name], features[name])) for name in "qkv"]
    inputs.append(t.choice(t.input, t.constant)((count,), **SMALL))
    masked = t.bool()
    if masked:
        inputs.append(t.input((batch * heads, queries, keys + 2 * extras)[t.int(0, 1) :]))
        fields["attn_mask_type"] = t.choice("DEFAULT_MASK", "USER_DEFINED_MASK")
    if extras:
        inputs += [t.input((1, 1, fields.get(f"{n}proj_size", features[n]))) for n in "kv"]
    param = params.MultiHeadAttn(
        heads,
        *features.values(),
        sm_scaler=t.choice(1, 0.4),
        tensor_combination_type=masked + 2 * extras,
        add_zero_attn=extras,
        need_weights=True,
        **fields | options,
    )
    return Operator("MultiHeadAttn", inputs, [param])


@case(gradient=True)
def build_multi_head_attention_case(t):
    # Named, because MegEngine makes up one name for both.
    return dict(zip(("y", "weights"), build_attention_operator(t, training=t.bool()).outputs))


@case(gradient=True, not_refereed="MegEngine has no CPU kernel for bias_k, bias_v or add_zero_attn")
def build_attention_with_extra_keys_case(t):
    return list(build_attention_operator(t, extras=True).outputs[:2])


@case()
def build_attention_backward_case(t):
    op = build_attention_operator(t)
    inputs = [t.input(op.output.shape), *op.inputs, *op.outputs[1:]]
    return list(Operator("MultiHeadAttnBackward", inputs, op.params).outputs[:4])
