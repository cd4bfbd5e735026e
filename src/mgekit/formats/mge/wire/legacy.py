"""Upgrading of the formats of older MegEngine releases to the current one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgekit import params
from mgekit.dtypes import BYTE
from mgekit.errors import FormatError, UnsupportedError
from mgekit.formats.mge.wire import schema
from mgekit.formats.mge.wire.flat import FlatBuffer
from mgekit.formats.mge.wire.records import Record
from mgekit.graph.nodes import Config, Operator, Var
from mgekit.operators.core.tensors import constant

_DEVELOPMENT = 1799900
_MEGBRAIN_WORDS = 800000  # words from here up count MegBrain's releases, and are the older ones
_FORMATS: tuple[str, ...] = params.Convolution._field_types["format"]
_FIRST_MOVED_FORMAT = 7
# HEURISTIC, HEURISTIC_REPRODUCIBLE, PROFILE, PROFILE_REPRODUCIBLE and PROFILE_HEURISTIC as bits.
_STRATEGIES = {0: 1, 1: 5, 2: 2, 3: 6, 4: 3}


def find_candidate_releases(container: str, word: int, has_metadata: bool) -> list[str]:
    """The releases that may have written a file, oldest first."""
    newest = [max(schema.RELEASES, key=schema.RELEASES.__getitem__)]
    if word < _MEGBRAIN_WORDS:
        return schema.VERSION_WORDS.get(word, newest)
    if container != "v0":  # a development build, since no such release had this container
        return newest
    if word == _DEVELOPMENT:  # the dumper has written metadata since 1.5.0
        candidates = schema.VERSION_WORDS[word]
        return [
            release for release in candidates if _is_not_after(release, "1.4.0") != has_metadata
        ]
    if word in schema.VERSION_WORDS:
        return schema.VERSION_WORDS[word]
    # A build between two releases may follow either.
    words = sorted(w for w in schema.VERSION_WORDS if _MEGBRAIN_WORDS <= w < _DEVELOPMENT)
    before = [schema.VERSION_WORDS[w][-1] for w in words if w < word][-1:]
    after = [schema.VERSION_WORDS[w][0] for w in words if w > word][:1]
    return before + (after or ["1.7.0"])


def _is_not_after(release: str, last: str) -> bool:
    return schema.RELEASES[release] <= schema.RELEASES[last]


def _create_ambiguity_error(description: str, releases: Sequence[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{description} differs between MegEngine {' and '.join(releases)}, "
        "and the file does not identify "
        "its release; dump the model again with MegEngine 1.7 or later"
    )


def read_param_fields(
    buffer: FlatBuffer, position: int, table: str, releases: list[str]
) -> dict[str, Any]:
    """Read the fields of a param table, upgraded to their current meaning."""
    fields = buffer.read_table(position, table)
    if table == "param.MultiHeadAttn" and releases == ["1.12.3"]:
        raise UnsupportedError(
            "the MegEngine 1.12.3 layout of MultiHeadAttn is not "
            "supported; dump the model with 1.13"
        )
    if table == "param.ConvBias":
        old = buffer.read_table(position, f"old.{table}")
        # Slot 10 was a Winograd block size, never 1. Now it is the compute mode, at most 1.
        stale = "compute_mode" in old or fields.get("compute_mode", 0) > 1
        if _is_not_after(releases[-1], "1.2.0") or (stale and _is_not_after(releases[0], "1.2.0")):
            fields = old
            if fields.pop("output_block_size", 0):
                raise UnsupportedError(
                    "a Winograd ConvBias is not supported; MegEngine removed it after 1.2.0"
                )
        elif "compute_mode" in old:
            fields["compute_mode"] = old["compute_mode"]
    if not _is_not_after(releases[0], "1.6.0"):
        return fields
    if table == "param.Images2Neibs" and fields.keys().isdisjoint({"window_h", "window_w"}):
        is_old = {_is_not_after(release, "1.4.0-rc1") for release in releases}
        if len(is_old) > 1 and not fields.keys().isdisjoint({"dilate_h", "dilate_w"}):
            raise _create_ambiguity_error("the window of Images2Neibs", releases)
        if True in is_old:
            fields = buffer.read_table(position, f"old.{table}")
    if (
        table == "param.ExecutionPolicy"
        and "strategy" in fields
        and _is_not_after(releases[-1], "1.2.0")
    ):
        fields["strategy"] = _STRATEGIES.get(fields["strategy"], 1)
    is_format = schema.get_param_class(table)._field_types.get("format") == _FORMATS
    if is_format and fields.get("format", 0) >= _FIRST_MOVED_FORMAT:
        fields["format"] = _resolve_convolution_format(fields["format"], releases)
    return fields


def _resolve_convolution_format(value: int, releases: list[str]) -> str:
    names: set[str] = set()
    for release in releases:
        known: Sequence[str] = _FORMATS
        for first, (last, old) in schema.OLD_FORMATS.items():
            if _is_not_after(first, release) and _is_not_after(release, last):
                known = old
        names.update(known[value : value + 1])
    if not names:
        raise FormatError(f"MegEngine {releases[-1]} has no convolution format {value}")
    if len(names) > 1:
        raise _create_ambiguity_error(
            f"convolution format {value} ({' or '.join(sorted(names))})", releases
        )
    (name,) = names
    if name not in _FORMATS:
        raise UnsupportedError(
            f"the format {name} is not supported; MegEngine removed it after 1.2.0"
        )
    return name


def get_output_conventions(container: str, releases: list[str]) -> list[str]:
    """The conventions for output counts that a file may follow, the most likely first."""
    if container != "v0":
        return ["today", "flag only"]
    conventions = ["today"] if not _is_not_after(releases[-1], "1.6.0") else []
    if _is_not_after(releases[0], "1.6.0") and not _is_not_after(releases[-1], "1.0.0-rc1"):
        conventions.append("no reserve")
    if _is_not_after(releases[0], "1.0.0-rc1"):
        conventions.append("always statistics")
    # Development builds kept the version word of 1.6.0 after BatchNorm had changed.
    return conventions + ["today"] * (releases[-1] == "1.6.0")


def get_legacy_output_count(type: str, record: Record, count: int, convention: str) -> int:
    """The stored output count, under `convention`, of an operator that now has `count`."""
    if type == "BatchNorm" and convention in ("no reserve", "always statistics"):
        return 5 if convention == "always statistics" and len(record.inputs) == 5 else count - 1
    if type == "CheckNonFinite" and (
        convention == "flag only" or params.Empty() in record.params[:1]
    ):
        return 1
    return count


def upgrade_record(
    type: str,
    inputs: Sequence[Var],
    op_params: Sequence[Any],
    config: Config,
    names: Sequence[str | None],
    count: int,
) -> Sequence[Var] | None:
    """Build the current operator for a legacy record, and return the record's outputs, or None."""

    def build_outputs(inputs: Sequence[Var], names: Sequence[str | None]) -> tuple[Var, ...]:
        return Operator(type, inputs, op_params, config=config, names=names).outputs

    if type == "BatchNorm" and len(names) == count - 1:
        *statistics, _reserve, y = build_outputs(inputs, [*names[:-1], None, names[-1]])
        return [*statistics, y]
    if type == "BatchNorm" and len(names) == len(inputs) == count + 1:
        # In inference mode, the running statistics pass through unchanged.
        mean, variance, _reserve, y = build_outputs(inputs, [*names[2:4], None, names[4]])
        return [*inputs[3:], mean, variance, y]
    if type == "BatchNormBackward" and len(inputs) == 5:
        forward = inputs[2].owner
        is_forward = forward.type == "BatchNorm"
        reserve = forward.outputs[-2] if is_forward else constant(np.zeros(1, np.uint8), BYTE)
        return build_outputs([*inputs, reserve], names)
    if type == "CheckNonFinite" and len(names) == 1 < count:
        return build_outputs(inputs, [*[None] * (count - 1), *names])[-1:]
    return None
