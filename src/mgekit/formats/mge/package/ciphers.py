"""The three ciphers of MegEngine Lite. They obfuscate a model, and are not secure."""

import os
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from mgekit.dtypes import Array
from mgekit.errors import FormatError, InputError, UnsupportedError

NONE, AES, RC4, FAST_RC4 = "NONE", "AES_default", "RC4_default", "SIMPLE_FAST_RC4_default"
_RC4_KEY = struct.pack("<2Q", 0x686B66676A65696C, 0x7A7B7D78797E7F7C)  # checksum key, stream key
DEFAULT_KEYS = {NONE: b"", AES: bytes(range(32)), RC4: _RC4_KEY, FAST_RC4: _RC4_KEY}

_STREAM_CHUNK = 2**18
#: A callback that receives the completed fraction of the work, from 0 to 1.
type Progress = Callable[[float], object]


def create_wrong_key_error(cipher: str, key: bytes | None) -> FormatError:
    if key is None:
        return FormatError(f"the default key of {cipher} is the wrong key; pass the file's key")
    return FormatError(f"wrong key for {cipher}, or the file is damaged or uses another cipher")


def validate_key(cipher: str, key: bytes | None) -> bytes:
    if cipher not in DEFAULT_KEYS:
        raise UnsupportedError(
            f"the cipher {str(cipher)[:100]!r} is not one of Lite's own ({', '.join(DEFAULT_KEYS)})"
            "; if an application registered it, decrypt the model with that application"
        )
    default = DEFAULT_KEYS[cipher]
    if key is None or cipher == NONE:
        return default
    if not isinstance(key, bytes | bytearray | memoryview):
        raise InputError(f"key must be bytes, got {type(key).__name__}")
    if re.fullmatch(rb"[0-9a-fA-F]*", key) and len(key) == 2 * len(default):
        key = bytes.fromhex(bytes(key).decode())  # a key file of 32 digits is raw only for AES
    if len(key) != len(default):
        raise InputError(f"wrong key for {cipher}: expected {len(default)} bytes, got {len(key)}")
    return bytes(key)


def decrypt(
    data: memoryview, cipher: str, key: bytes | None, progress: Progress | None = None
) -> memoryview:
    """The RC4 ciphers leave up to 7 trailing zeros. AES cannot detect a wrong key."""
    secret = validate_key(cipher, key)
    if cipher == NONE:
        return data
    if cipher == AES:
        size, blocks = int.from_bytes(data[-8:], "big"), len(data) - 24
        if blocks < 0 or blocks % 16 or size > blocks:
            raise FormatError(f"the {len(data):,} bytes are not {AES} data, or are cut short")
        return memoryview(
            _create_aes_cipher(secret, bytes(data[:16])).decryptor().update(data[16:-8])
        )[:size]
    if len(data) < 8 or len(data) % 8:
        raise FormatError(f"the {len(data):,} bytes are not {cipher} data, or are cut short")
    hash_key, stream_key = struct.unpack("<2Q", secret)
    words = np.frombuffer(data, "<u8")
    if cipher == FAST_RC4:
        if _compute_checksum(words[:-1], hash_key) != int(words[-1]):
            raise create_wrong_key_error(cipher, key)
        plaintext = _apply_key_stream(words[:-1], stream_key, progress, 0, 1)
    else:
        words = _apply_key_stream(words, stream_key, progress, 0, 2)
        checksum = int(words[-1]) ^ _compute_checksum(words[:-1], hash_key)
        plaintext = _apply_key_stream(words[:-1], checksum, progress, 1, 2)
        if _compute_checksum(plaintext, hash_key) != checksum:
            raise create_wrong_key_error(cipher, key)
    return memoryview(plaintext.tobytes())


def encrypt(data: bytes, cipher: str, key: bytes | None, progress: Progress | None = None) -> bytes:
    secret = validate_key(cipher, key)
    if cipher == NONE:
        return data
    if cipher == AES:
        iv, padding = os.urandom(16), 16 - len(data) % 16
        blocks = (
            _create_aes_cipher(secret, iv).encryptor().update(data + bytes([padding]) * padding)
        )
        return b"".join([iv, blocks, len(data).to_bytes(8, "big")])
    hash_key, stream_key = struct.unpack("<2Q", secret)
    words = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    if cipher == FAST_RC4:
        words = _apply_key_stream(words, stream_key, progress, 0, 1)
        return words.tobytes() + struct.pack("<Q", _compute_checksum(words, hash_key))
    checksum = _compute_checksum(words, hash_key)
    words = _apply_key_stream(words, checksum, progress, 0, 2)
    last = np.array([checksum ^ _compute_checksum(words, hash_key)], "<u8")
    return _apply_key_stream(np.concatenate([words, last]), stream_key, progress, 1, 2).tobytes()


def _create_aes_cipher(key: bytes, iv: bytes) -> Any:
    try:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    except ImportError:
        raise UnsupportedError(f"{AES} requires cryptography: pip install 'mgekit[aes]'") from None
    return Cipher(algorithms.AES(key), modes.CBC(iv))


def _compute_checksum(words: Array, key: int) -> int:
    """The rounds of FastHash64, starting from `key`."""
    for start in range(0, len(words), _STREAM_CHUNK):
        chunk = words[start : start + _STREAM_CHUNK]
        mixed = (chunk ^ chunk >> 23) * np.uint64(0x2127599BF4325C37)
        for word in (mixed ^ mixed >> 47).tolist():
            key = (key ^ word) * 0x880355F21E6D1965 & 0xFFFFFFFFFFFFFFFF
    return key


def _apply_key_stream(
    words: Array, key: int, progress: Progress | None, pass_index: int, pass_count: int
) -> Array:
    """XOR `words` with the key stream, which is serial and slow, as one of `pass_count` passes."""
    stream, mask = _KeyStream(key), bytearray()
    while len(mask) < words.nbytes:
        mask += stream.generate_bytes(min(_STREAM_CHUNK, words.nbytes - len(mask)))
        if progress is not None:
            progress((pass_index + len(mask) / words.nbytes) / pass_count)
    return words ^ np.frombuffer(mask, "<u8")


class _KeyStream:
    """RC4's state and state update, with Lite's own output function."""

    def __init__(self, key: int) -> None:
        state, j = list(range(256)), 0
        for i, byte in enumerate(key.to_bytes(8, "little") * 32):
            j = (j + state[i] + byte) & 255
            state[i], state[j] = state[j], state[i]
        self.state, self.i, self.j = state, 0, 0
        self.generate_bytes(768)
        self.generate_bytes(self.generate_bytes(1)[0])

    def generate_bytes(self, count: int) -> bytes:
        s, j = self.state, self.j
        up, down = [n << 5 & 255 for n in range(256)], [n >> 3 for n in range(256)]
        wrap = list(range(256)) * 2  # a lookup is quicker than `& 255`
        indices = (wrap[self.i + 1 : self.i + 257] * (count // 256 + 1))[:count]
        out = []
        for i in indices:
            a = s[i]
            j = wrap[j + a]
            s[i] = b = s[j]
            s[j] = a
            c = wrap[s[up[i] ^ down[j]] + s[up[j] ^ down[i]]]
            out.append(wrap[s[wrap[a + b]] + s[c ^ 0xAA]] ^ s[wrap[j + b]])
        self.i, self.j = (self.i + count) & 255, j
        return bytes(out)
