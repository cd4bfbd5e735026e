"""Lite's diagnostic outputs: the profile, and the text and binary dumps of all tensors.

Each is produced by a separate run, so that enabling one never changes the network's outputs.
"""

import json
import os
import struct
from collections.abc import Mapping

import numpy as np

from mgekit.dtypes import Array
from mgekit.formats import files
from mgekit.formats.mge.wire.schema import RAW_DTYPE_CODES
from mgekit.graph import formatting
from mgekit.graph.nodes import Var
from mgekit.graph.shapes import MAX_RANK
from mgekit.runtime.profiler import profile_operators
from mgekit.runtime.session import Session
from mgekit.transforms import intermediates


def write_profile(path: str, session: Session, feeds: Mapping[str, Array]) -> None:
    """Write the JSON that MegEngine's `profile_analyze` reads, with operators timed in sequence."""
    operators, times, start = {}, {}, 0.0
    for index, row in enumerate(profile_operators(session, feeds, runs=1)):
        key, end = str(index), start + row.ms / 1000
        operators[key] = {"id": key, "name": row.name, "type": row.type, "input": [], "output": []}
        times[key] = {"cpu0:0": {"start": start, "kern": start, "end": end}}
        start = end
    report = {
        "graph_exec": {"operator": operators, "var": {}, "comp_seq": list(operators)},
        "profiler": {"device": times, "host": times},
    }
    with files.atomic_write(path) as file:
        file.write(json.dumps(report).encode())


def write_text_dump(path: str, session: Session, feeds: Mapping[str, Array]) -> None:
    """Write the producer, the first values and the statistics of each tensor."""
    var_ids = {var: i for i, var in enumerate(formatting.assign_var_ids(session.model))}
    with files.atomic_write(path) as file, np.errstate(all="ignore"):
        for var, name, array in _compute_all_tensors(session, feeds):
            values = array.ravel().astype(np.float64)
            preview = ", ".join(f"{x:.4g}" for x in values[:5]) + ", ..." * (values.size > 5)
            statistics = (
                f"min={values.min():.3g} max={values.max():.3g} mean={values.mean():.3g} "
                f"l2={np.sqrt(np.mean(values**2)):.3g} sd={values.std():.3g}"
                if values.size
                else ""
            )
            lines = (
                f"var{var_ids[var]} produced: name={formatting.escape_unprintable(name)} "
                f"layout={{{','.join(map(str, array.shape))} {var.dtype}}} "
                f"owner_opr={{{formatting.escape_unprintable(var.owner.type)}}}\n"
                f" deps: {' '.join(f'var{var_ids[x]}' for x in var.owner.inputs)}\n"
                f" val: [{preview}]{statistics}\n"
            )
            file.write(lines.encode())


def write_binary_dump(directory: str, session: Session, feeds: Mapping[str, Array]) -> None:
    """Write each tensor in Lite's binary format, to a file named by its hexadecimal id."""
    var_ids = {var: i for i, var in enumerate(formatting.assign_var_ids(session.model))}
    for var, name, array in _compute_all_tensors(session, feeds):
        label = f"var={{id:{var_ids[var]}, name:{name}, slot:{var.index}}}".encode()
        padded_shape = (*array.shape, *[0] * (MAX_RANK - array.ndim))
        header = struct.pack(
            "<10I", len(label), RAW_DTYPE_CODES[var.dtype.type], MAX_RANK, *padded_shape
        )
        with files.atomic_write(os.path.join(directory, f"{var_ids[var]:06x}")) as file:
            file.write(header + label + array.tobytes())


def _compute_all_tensors(
    session: Session, feeds: Mapping[str, Array]
) -> list[tuple[Var, str, Array]]:
    model = session.model
    intermediate_vars, labels = (
        intermediates.list_intermediates(model),
        formatting.assign_var_labels(model),
    )
    arrays = Session(intermediates.expose_as_outputs(model, intermediate_vars)).run(feeds)[
        len(model.outputs) :
    ]
    return [(var, labels[var], array) for var, array in zip(intermediate_vars, arrays)]
