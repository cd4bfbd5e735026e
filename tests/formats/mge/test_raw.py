"""The raw stream of C structs."""

import hashlib
import io
import struct

import numpy as np
import pytest

import mgekit
from mgekit import ops, params
from mgekit.extend import RawDumpContext, RawLoadContext
from mgekit.formats.mge.wire import schema

TABLES = [table for table, (_, size, _) in schema.PODS.items() if size]


def write_to_bytes(method, *arguments, tags=True):
    file = io.BytesIO()
    getattr(RawDumpContext(file, check_param_tag=tags), method)(*arguments)
    return file.getvalue()


@pytest.mark.parametrize("tags", [True, False])
def test_param_layouts_match_schema(tags):
    for table in TABLES:
        cls, (tag, size, offsets) = schema.get_param_class(table), schema.PODS[table]
        fields, expected = {}, bytearray(size)
        for (name, _, code, _), offset in zip(schema.TABLES[table], offsets, strict=True):
            field_type = cls._field_types[name]
            fields[name] = stored = (
                len(field_type) - 1 if isinstance(field_type, tuple) else offset + 1
            )
            if isinstance(field_type, tuple):
                code, stored = "I", schema.RAW_DTYPE_CODES.get(field_type[-1], stored)
            struct.pack_into(f"<{code}", expected, offset, stored)
        data = write_to_bytes("write_param", cls(**fields), tags=tags)
        assert data == struct.pack("<I", tag) * tags + expected, table
        assert RawLoadContext(io.BytesIO(data), tags).read_param(cls) == cls(**fields)


def test_tag_is_hash_of_class_name():
    data = write_to_bytes("write_param", params.Axis(3))
    assert data.hex() == "ae3cb73203000000"
    assert data[:4] == hashlib.sha256(b"Axis").digest()[:4][::-1]


ONE = params.PersistentDTypeScalar("Int32", b"\1\0\0\0")
ITEM = params.IndexDescMaskItem(-1, True, False, True, False)


@pytest.mark.parametrize(
    ("param", "size", "start"),
    [
        (params.MGBAddUpdate(ONE), 24, "01000000 01000000 04000000"),
        (params.Dimshuffle((1, -1), 2), 36, "02000000 02000000 01000000 ffffffff"),
        (
            params.AxisAddRemove([params.AxisDesc("REMOVE", 2)]),
            116,
            "03000000 01000000 01000000 02",
        ),
        (params.Host2DeviceCopy(), 3, "04000000 010001"),
        (params.IndexDescMaskDump([ITEM]), 36, "05000000 01 ff01000100"),
        (params.MGBSleep(seconds=2), 16, "08000000 0000000000000040 0100"),
        (params.NMSKeep(0.5, 9), 8, "30768a98 0000003f 09000000"),
    ],
)
def test_custom_layout_params_round_trip(param, size, start):
    data = write_to_bytes("write_param", param)
    assert len(data) == 4 + size and data.startswith(bytes.fromhex(start))
    assert RawLoadContext(data).read_param(type(param)) == param


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (np.dtype("bool"), "0c000000"),
        (ops.quantized_dtype("qint8", 0.5), "a2860100 0000003f"),
        (ops.quantized_dtype("quint8", 0.5, 7), "a0860100 0000003f 07000000"),
    ],
)
def test_dtypes_round_trip(dtype, stored):
    assert write_to_bytes("write_dtype", dtype, tags=False) == bytes.fromhex(stored)
    assert write_to_bytes("write_dtype", dtype) == bytes.fromhex("465f3db8" + stored)
    assert RawLoadContext(bytes.fromhex(stored), False).read_dtype() == dtype


def test_buffers_and_tensors_round_trip(tmp_path):
    data = write_to_bytes("write_buffer", b"abc") + write_to_bytes(
        "write_tensor", np.int16([[1, 2]])
    )
    assert data.startswith(b"\3\0\0\0abc")
    (tmp_path / "raw").write_bytes(data)
    with (tmp_path / "raw").open("rb") as file:
        for context in map(RawLoadContext, (data, io.BytesIO(data), file)):
            assert context.read_buffer() == b"abc"
            np.testing.assert_array_equal(context.read_tensor(), np.int16([[1, 2]]), strict=True)
    assert RawLoadContext(data).read_shared_buffer().obj is data
    assert RawLoadContext(io.BytesIO(data)).read_shared_buffer().obj is data


def test_invalid_streams_raise():
    axis = write_to_bytes("write_param", params.Axis(3))
    with pytest.raises(mgekit.FormatError, match=r"expected Pooling.*that of Axis"):
        RawLoadContext(axis).read_param(params.Pooling)
    with pytest.raises(mgekit.FormatError, match="cut short"):
        RawLoadContext(io.BytesIO(axis[:-1])).read_param(params.Axis)
    with pytest.raises(mgekit.FormatError, match="cut short"):
        RawLoadContext(io.BufferedReader(io.BytesIO(b"\xff" * 9))).read_buffer()
    with pytest.raises(mgekit.FormatError, match=r"Elemwise\.mode"):
        RawLoadContext(b"\xff" * 4, False).read_param(params.Elemwise)
    with pytest.raises(mgekit.GraphError, match="at most 7"):
        write_to_bytes("write_param", params.Dimshuffle(range(8), 8))
