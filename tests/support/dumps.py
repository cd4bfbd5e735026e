"""Helpers for the tests of the file formats."""

import io
import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

import mgekit
from mgekit.dtypes import as_dtype
from mgekit.formats.mge.wire import schema, values
from mgekit.formats.mge.wire.records import Dump, Record, Records, UnknownParam
from mgekit.formats.mge.wire.writer import write_dump
from mgekit.graph.tensor import Tensor

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format"
FORMATS = ("v0", "v1", "v2")


def save_to_bytes(model, format="v2", **options):
    file = io.BytesIO()
    mgekit.save(model, file, format=format, **options)
    return file.getvalue()


def run_json_command(*command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr[:2000]
    return json.loads(process.stdout.splitlines()[-1])


def snapshot_model(model):
    """Everything that a file must preserve, as comparable built-in values."""
    var_ids = {var: i for i, var in enumerate(v for op in model.operators for v in op.outputs)}

    def describe_tensor(t):
        value = None if t.source is None else (t.array.dtype, t.array.tobytes())
        return t.dtype, t.shape, t.name, t.device, t.format, value

    operators = [
        (
            op.type,
            op.params,
            op.config,
            [var_ids[var] for var in op.inputs],
            [(var.name, var.dtype, var.shape) for var in op.outputs],
            [describe_tensor(t) for t in op.data] if isinstance(op.data, tuple) else None,
        )
        for op in model.operators
    ]
    return (
        operators,
        [var_ids[var] for var in model.outputs],
        model.raw_output_names,
        model.metadata,
    )


def build_raw_dump(container, operators, outputs, version=101300, metadata=None, aliases=None):
    """Build a file that `save` would not write. Each operator is (type or id, record fields)."""
    records = []
    for type, fields in operators:
        identity = schema.TYPES[type].written[container] if isinstance(type, str) else type
        records.append(Record(*identity, **fields))
    dump = Dump(container, version, Records.from_rows(records), outputs, aliases, metadata)
    dump.output_counts = [len(record.names or [None]) for record in records]
    dump.shapes = [None] * sum(dump.output_counts)
    return b"".join(write_dump(dump).chunks())


def build_input_record(name="x", shape=(2,), **fields):
    tensors = [(Tensor(as_dtype("float32"), shape, None, name), None)]
    param = mgekit.params.Host2DeviceCopy()
    return "Host2DeviceCopy", {"params": [param], "tensors": tensors, **fields}


def build_constant_record(array, **fields):
    array = np.asarray(array)
    tensor = Tensor(as_dtype(array.dtype), array.shape, array)
    return "ImmutableTensor", {"tensors": [(tensor, values.encode_tensor(tensor))], **fields}


def build_param_table(tag, slots):
    """A param table with a u32 in each of the given slots, whatever the schema says."""
    tag = schema.PARAM_TAGS.get(f"param.{tag}", tag)
    order = list(slots)
    offsets = [4 + 4 * order.index(s) if s in slots else 0 for s in range(max(slots) + 1)]
    return UnknownParam(
        tag, tuple(offsets), struct.pack(f"<{len(slots)}I", *slots.values()), 0, True
    )
