"""Tables that the package fills with functions of higher layers. This module imports no NumPy."""

from collections.abc import Callable
from typing import Any

#: Functions that populate the operator registry. They are called only to look up a type that is
#: not yet registered, so that most programs never import the rare families.
RULE_PROVIDERS: list[Callable[[], None]] = []
#: By format, the function that renders a `Model` in a notebook.
NOTEBOOK_RENDERERS: dict[str, Callable[[Any], str | None]] = {}
