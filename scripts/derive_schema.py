"""Write the `schema.json` of mgekit.formats.mge.wire from the description of MegEngine's format.

python scripts/derive_schema.py DIRECTORY_WITH_wire.json_AND_operators.json
"""

import json
import struct
import sys
from pathlib import Path
from typing import Any

TARGET = Path(__file__).parent.parent / "src/mgekit/formats/mge/wire/schema.json"
CODES = {"bool": "?", "i8": "b", "u8": "B", "i32": "i", "u32": "I", "u64": "Q"}
CODES |= {"f32": "f", "f64": "d", "u8[4]": "4s"}
CONTAINERS = {"MGBS": "v0", "MGBC": "v1", "v2": "v2"}
# One name for what the two containers name differently.
RENAMED = {"custom_data": "blobs", "mge_version": "version", "mgb_version": "version"}
# These have ids, but MegEngine's loader rejects them.
CONSTRUCTORS = ("AffineInt", "CondExecMarkIfNeed")
# mgekit's field in both root tables, far beyond MegEngine's slots.
EXTENSION = ["mgekit", 31, "bytes", None]


def get_field_type(wire: dict[str, Any], name: str) -> str:
    """A `struct` code, "string", "bytes", "table", a struct's name, or one of them in []."""
    if name == "[u8]":
        return "bytes"
    if name.startswith("["):
        return f"[{get_field_type(wire, name[1:-1])}]"
    if name in wire["enums"]:
        return CODES[wire["enums"][name]["type"]]
    if name in wire["tables"] or name in wire["unions"]:
        return "table"
    return CODES.get(name, name)


def convert_fields(wire: dict[str, Any], fields: list[dict[str, Any]]) -> list[list[Any]]:
    rows = []
    for field in fields:
        name = RENAMED.get(field["name"], field["name"])
        field_type = "bytes" if name == "user_info" else get_field_type(wire, field["type"])
        default = field.get("default")
        if field_type == "f":
            (default,) = struct.unpack("f", struct.pack("f", default))
        if "type_slot" in field:
            tags = ["[B]", None] if field_type.startswith("[") else ["B", 0]
            rows.append([f"{name}_type", field["type_slot"], *tags])
        rows.append([name, field["slot"], field_type, default])
    return rows


def get_struct_format(wire: dict[str, Any], description: dict[str, Any]) -> str:
    code = "<"
    for field in description["fields"]:
        code += "x" * (field["offset"] - struct.calcsize(code)) + get_field_type(
            wire, field["type"]
        )
    assert struct.calcsize(code) == description["size"]
    return code


def convert_operator(op: dict[str, Any]) -> dict[str, Any]:
    written = [entry for entry in op["ids"] if entry.get("write") or op["status"] == "removed"]
    cases = []
    for case in op["outputs"]:
        when = case.get("when", {})
        if "release" not in when and "param_table" not in when:  # see wire/legacy.py
            cases.append([when, {"plus": len(case["names"])} if "names" in case else case["count"]])
    return {
        "ids": sorted({int(entry["id"], 16) for entry in op["ids"]}),
        "written": {
            CONTAINERS[e["container"]]: [int(e["id"], 16), e.get("opr_version", 0), e["spelling"]]
            for e in written
            if op["name"] not in CONSTRUCTORS
        },
        "versions": sorted({e["opr_version"] for e in op["ids"] if "opr_version" in e}),
        "params": op["params"],
        "outputs": cases,
    }


def main(directory: Path) -> None:
    wire = json.loads((directory / "wire.json").read_text("utf-8"))
    operators = json.loads((directory / "operators.json").read_text("utf-8"))
    tables = {name: convert_fields(wire, table["fields"]) for name, table in wire["tables"].items()}
    tables["v1.Graph"].append(EXTENSION)
    tables["v2.Model"].append(EXTENSION)
    for name in ("param.ConvBias", "param.Images2Neibs"):
        (layout,) = wire["tables"][name]["older_layouts"]
        tables[f"old.{name}"] = convert_fields(wire, layout["fields"])
    tags = wire["unions"]["v1.OperatorParam"]["tags"] | {"21": "param.Winograd"}
    formats = wire["enums"]["param.ConvolutionFormat"]["older_values"]
    schema = {
        "tables": tables,
        "structs": {
            name: [get_struct_format(wire, s), s["align"]] for name, s in wire["structs"].items()
        },
        "param_tags": {name: int(tag) for tag, name in tags.items() if not name.startswith("v1.")},
        "pods": {
            name: [table["pod"]["tag"], table["pod"].get("size"), table["pod"].get("offsets")]
            for name, table in wire["tables"].items()
            if "pod" in table
        },
        "dtypes": {name: [d["value"], d["pod_value"]] for name, d in wire["dtypes"].items()},
        "releases": {release: index for index, release in enumerate(wire["releases"])},
        "version_words": operators["version_words"],
        "old_formats": {f["releases"][0]: [f["releases"][1], list(f["values"])] for f in formats},
        "operators": {
            op["name"].removesuffix("Forward"): convert_operator(op)
            for op in operators["operators"]
        },
    }
    # One entry a line, so that a change reads well in a diff.
    sections = []
    for section, entries in schema.items():
        lines = [f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in entries.items()]
        sections.append(f'"{section}":{{\n' + ",\n".join(lines) + "\n}")
    TARGET.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
