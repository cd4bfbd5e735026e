"""An RNN as a Loop: run it on sequences of any length, export it, and unroll it for MegEngine."""

from pathlib import Path

import numpy as np

import mgekit
from mgekit import ops

rng = np.random.default_rng(0)
w_in, w_hidden = rng.normal(0, 0.3, (4, 16)), rng.normal(0, 0.3, (16, 16))
sequence = ops.input("sequence", "float32", (5, 2, 4))  # time, batch, features


def build_loop_body(loop):
    hidden = loop.add_input(ops.zeros([ops.shape_of(sequence, 1), 16]), has_assign=True)
    new = ops.tanh(sequence[loop.counter] @ w_in + hidden @ w_hidden)
    loop.assign(hidden, new)
    loop.add_output(new, "all")
    loop.set_condition(loop.counter + 1 < ops.shape_of(sequence, 0))


(states,) = ops.loop(build_loop_body)
model = mgekit.Model({"states": states})
mgekit.save(model, "rnn.mge")  # any length, for mgekit
mgekit.save(model, "rnn_5_steps.mge", unroll=True)  # five steps, for MegEngine too
exported = mgekit.to_onnx(model, shapes={"sequence": ["T", "N", 4]})
Path("rnn.onnx").write_bytes(exported.SerializeToString())

values = rng.normal(size=(20, 3, 4))
(result,) = mgekit.Session(mgekit.load("rnn.mge")).run({"sequence": values})
expected = np.zeros((3, 16))
for row in values:
    expected = np.tanh(row @ w_in + expected @ w_hidden)
difference = np.abs(result[-1] - expected).max()
print(f"states of shape {result.shape}; the last differs from NumPy's by {difference:.0e}")
