"""Seeded mutations of a file's bytes, or of the graph that it contains."""

import contextlib
import math
import random
import struct
from dataclasses import replace

import numpy as np

import mgekit
from mgekit.dtypes import FLOAT32, INT32, DType
from mgekit.formats.detection import CONTAINERS, detect_format
from mgekit.formats.mge.wire.flat import Budget
from mgekit.formats.mge.wire.reader import read_dump
from mgekit.formats.mge.wire.records import Records
from mgekit.formats.mge.wire.values import concatenate_pieces
from mgekit.formats.mge.wire.writer import write_dump

BOUNDARY_INTEGERS = (0, 1, 2, 4, 7, 8, 255, 256, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1)
BOUNDARY_FLOATS = (0.0, -1.0, 0.5, 1e-40, 1e9, 3e38, math.inf, -math.inf, math.nan)
UNQUANTIZED_TYPES = (
    "Float32",
    "Float16",
    "BFloat16",
    "Int8",
    "Int16",
    "Int32",
    "Uint8",
    "Uint16",
    "Bool",
)
DTYPES = (
    *map(DType, (*UNQUANTIZED_TYPES, "Complex64", "Byte", "IntB4")),
    *(DType(f"QuantizedS{bits}", 0.5) for bits in (1, 4, 8, 16, 32)),
    *(DType(f"Quantized{bits}Asymm", 0.25, 3) for bits in (4, 8)),
    *(DType("QuantizedS8", scale) for scale in (0.0, -1.0, 3e38)),
)


def mutate_bytes(data, seed):
    """Truncate `data`, or change a few bits, bytes, words or byte ranges."""
    rng, data = random.Random(seed), bytearray(data)
    if rng.random() < 0.1:
        return bytes(data[: rng.randrange(len(data))])
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        offset, mutation_type = rng.randrange(len(data)), rng.randrange(5)
        if mutation_type == 0:
            data[offset] ^= 1 << rng.randrange(8)
        elif mutation_type == 1:
            data[offset] = rng.randrange(rng.choice([16, 256]))
        elif mutation_type == 2:
            data[offset - offset % 4 : offset - offset % 4 + 4] = struct.pack(
                "<I", rng.choice(BOUNDARY_INTEGERS)
            )
        elif mutation_type == 3:
            start = rng.randrange(len(data))
            run = data[start : start + rng.choice([4, 8, 32])]
            data[offset : offset + len(run)] = run
        else:
            data[offset] = (data[offset] + rng.choice([-4, -1, 1, 4])) % 256
    return bytes(data)


def mutate_graph(data, seed):
    """A well-formed file with a few invalid operators, which byte mutations rarely produce."""
    rng, container = random.Random(seed), CONTAINERS[detect_format(data)]
    dump = read_dump(memoryview(data), 0, container, Budget(len(data)))
    records = list(dump.records)
    for record in records:
        record.params, record.tensors = list(record.params), list(record.tensors)
    if rng.random() < 0.15:  # all at once, so that operands still agree
        dtype = rng.choice(DTYPES)
        for record in records:
            record.tensors = [
                _retype_tensor(t, v, dtype) if t.dtype == FLOAT32 else (t, v)
                for t, v in record.tensors
            ]
    elif rng.random() < 0.15:  # one dimension, wherever it occurs
        dims = [n for r in records for t, _ in r.tensors for n in t.shape or ()]
        old = rng.choice(dims or [1])
        new = _perturb_integer(rng, old) % 2**32
        for record in records:
            record.tensors = [
                _reshape_tensor(t, v, [new if n == old else n for n in t.shape])
                if t.shape
                else (t, v)
                for t, v in record.tensors
            ]
    else:
        for record in rng.choices(records, k=rng.choice([1, 1, 1, 2, 3])):
            (_change_tensor if record.tensors else _change_operator)(rng, record)
    for record in records:
        record.tensors = [
            (t, v if v is None else concatenate_pieces([v])) for t, v in record.tensors
        ]
    dump.records = Records.from_rows(records)
    dump.output_counts = [len(record.names or ()) for record in records]
    dump.shapes = [None] * sum(dump.output_counts)
    return b"".join(write_dump(dump).chunks())


def _perturb_integer(rng, value):
    """Usually a plausible value, since the reader rejects most others."""
    return rng.choice(
        [value + 1, value - 1, 2 * value, 0, rng.randint(-8, 8), rng.choice(BOUNDARY_INTEGERS)]
    )


def _change_tensor(rng, record):
    index = rng.randrange(len(record.tensors))
    tensor, value = record.tensors[index]
    shape, mutation_type = list(tensor.shape or (1,)), rng.randrange(5)
    if mutation_type == 0:
        tensor, value = _retype_tensor(tensor, value, rng.choice(DTYPES))
    elif mutation_type == 1:
        shape = rng.choice([shape[1:] or [1, 1], [*shape, 1], [1, *shape], shape[::-1]])
        tensor, value = _reshape_tensor(tensor, value, shape[:7])
    elif mutation_type == 2 or not value or len(value) % 4:
        axis = rng.randrange(len(shape))
        shape[axis] = _perturb_integer(rng, shape[axis]) % 2**32
        tensor, value = _reshape_tensor(tensor, value, shape)
    else:
        words = np.frombuffer(value, "<i4" if tensor.dtype == INT32 else "<f4").copy()
        offset = rng.randrange(len(words))
        if tensor.dtype == INT32:
            words[offset] = (_perturb_integer(rng, int(words[offset])) + 2**31) % 2**32 - 2**31
        else:
            words[offset] = rng.choice(BOUNDARY_FLOATS)
        value = words.tobytes()
    record.tensors[index] = tensor, value


def _reshape_tensor(tensor, value, shape):
    """The bytes are repeated to fill `shape`, unless that takes over 1 MiB."""
    size = -(-math.prod(shape) * tensor.dtype.bits // 8)
    if value is not None and size <= 2**20:
        value = np.resize(np.frombuffer(value, "u1"), size).tobytes()
    return replace(tensor, shape=tuple(shape)), value


def _retype_tensor(tensor, value, dtype):
    return _reshape_tensor(replace(tensor, dtype=dtype), value, tensor.shape or (1,))


def _change_operator(rng, record):
    mutation_type, inputs = rng.randrange(10), list(record.inputs)
    known = [i for i, param in enumerate(record.params) if getattr(param, "_field_types", None)]
    if mutation_type == 0:
        record.inputs = rng.choice([inputs[:-1], inputs + inputs[-1:], inputs[::-1]])
    elif mutation_type == 1:
        record.config = replace(record.config, output_dtype=rng.choice([None, *DTYPES]))
    elif mutation_type > 2 and known:
        index = rng.choice(known)
        with contextlib.suppress(mgekit.GraphError):
            record.params[index] = _mutate_value(
                rng, type(record.params[index]), record.params[index]
            )
    elif inputs:
        inputs[rng.randrange(len(inputs))] = rng.randint(0, max(inputs))
        record.inputs = inputs


def _mutate_value(rng, field_type, value):
    """Another value of a param, or of a field with the type `field_type`."""
    if isinstance(field_type, tuple):
        return rng.choice(field_type)
    if isinstance(field_type, list):
        items = list(value)
        if items and rng.random() < 0.8:
            offset = rng.randrange(len(items))
            items[offset] = _mutate_value(rng, field_type[0], items[offset])
            return items
        return rng.choice([items[1:], items + items[-1:]])
    if isinstance(field_type, type):
        field, inner = rng.choice(list(field_type._field_types.items()))
        return replace(value, **{field: _mutate_value(rng, inner, getattr(value, field))})
    if isinstance(value, bool):
        return not value
    if isinstance(value, bytes):
        return rng.randbytes(len(value))
    return rng.choice(BOUNDARY_FLOATS) if isinstance(value, float) else _perturb_integer(rng, value)
