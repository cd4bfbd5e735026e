"""The order in which Lite lists a model's inputs.

Programs set `get_input_name(0)` and `get_input_name(1)`, so another order would silently swap a
stereo pair. Lite iterates over a C++ `unordered_map`; this is its order on 64-bit Linux.
"""

from collections.abc import Sequence

_BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087)
_SEED, _FACTOR, _MODULUS = 0xC70F6907, 0xC6A4A7935BD1E995, 2**64


def sort_in_lite_order(names: Sequence[str]) -> list[str]:
    """Return `names`, which are in the order of the file, in Lite's order."""
    ordered_names: list[str] = []
    for bucket_count in _BUCKET_COUNTS:
        # A full table grows and reinserts its entries. Each entry goes to the front of its
        # bucket, and a previously empty bucket goes to the front of the list.
        buckets: dict[int, list[str]] = {}
        for name in [*ordered_names, *names[len(ordered_names) : bucket_count]]:
            buckets.setdefault(_hash_murmur64a(name.encode()) % bucket_count, []).append(name)
        ordered_names = [name for bucket in buckets.values() for name in bucket][::-1]
        if len(ordered_names) == len(names):
            break
    return ordered_names + list(names[len(ordered_names) :])


def _hash_murmur64a(data: bytes) -> int:
    """MurmurHash64A."""
    value = _SEED ^ len(data) * _FACTOR % _MODULUS
    for start in range(0, len(data), 8):
        word = int.from_bytes(data[start : start + 8], "little")
        if start + 8 <= len(data):
            word = _mix_high_bits(word * _FACTOR % _MODULUS) * _FACTOR % _MODULUS
        value = (value ^ word) * _FACTOR % _MODULUS
    return _mix_high_bits(_mix_high_bits(value) * _FACTOR % _MODULUS)


def _mix_high_bits(value: int) -> int:
    return value ^ value >> 47
