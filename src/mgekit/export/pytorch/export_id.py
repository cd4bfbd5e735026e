"""The identifier that pairs generated source with its weights file.

The source stores it as `EXPORT_ID`, and the weights file in its metadata. It is a digest of the
code followed by a digest of the weights.
"""

import json
import re
from collections.abc import Mapping

import numpy as np
import xxhash

from mgekit.dtypes import Array

METADATA_KEY = "mgekit.export_id"


def compute_weights_digest(state_dict: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_64()
    for key, array in sorted(state_dict.items()):
        digest.update(json.dumps([key, array.dtype.name, array.shape]).encode())
        digest.update(np.ravel(array).view(np.uint8))
    return digest.hexdigest()


def compute_export_id(code: str, state_dict: Mapping[str, Array]) -> str:
    return f"{xxhash.xxh3_64_hexdigest(code.encode())}-{compute_weights_digest(state_dict)}"


def find_export_id(source_code: str) -> str:
    """Return the `EXPORT_ID` of generated source, or an empty string for other text."""
    match = re.search(r"""^EXPORT_ID = ["']([0-9a-f-]+)["']""", source_code, re.MULTILINE)
    return match[1] if match else ""
