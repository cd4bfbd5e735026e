"""The statements of one `forward`, indexed by the keys and the variables that they use."""

import re
from collections import Counter
from collections.abc import Sequence

from mgekit.export.pytorch.state_dict_keys import group_keys_by_prefix
from mgekit.export.pytorch.translator import VARIABLE, Statement

KEY = re.compile(r"\$\[([\w.]+)\]")


class StatementIndex:
    """Finds and replaces the statements of a submodule in time proportional to their count.

    A replacement leaves the indices of all other statements unchanged.
    """

    def __init__(self, lines: Sequence[Statement], results: Sequence[str]) -> None:
        self._lines: list[Statement | None] = list(lines)
        self._keys = [KEY.findall(line.expression) for line in lines]
        self._indices_by_key: dict[str, list[int]] = {}
        for index, keys in enumerate(self._keys):
            for key in keys:
                self._indices_by_key.setdefault(key, []).append(index)
        self._keys_by_prefix = group_keys_by_prefix(self._indices_by_key)
        self._result_prefixes = group_keys_by_prefix(KEY.findall(" ".join(results)))
        #: The number of uses of each variable, in the statements and the results.
        self.use_counts = Counter(name for line in lines for name in line.uses)
        self.use_counts.update(VARIABLE.findall(" ".join(results)))

    def get_statements(self, span: slice = slice(None)) -> list[Statement]:
        return [line for line in self._lines[span] if line]

    def find_range(self, module_key: str, min_count: int = 2) -> slice | None:
        """Return the range of statements that belongs to the module `module_key`, or None."""
        prefix, lines, keys = f"{module_key}.", self._lines, self._keys
        indices = {
            index
            for key in self._keys_by_prefix.get(module_key, ())
            for index in self._indices_by_key[key]
            if lines[index]
        }
        if len(indices) < min_count or module_key in self._result_prefixes:
            return None
        ends = [min(indices), max(indices)]
        if not all(key.startswith(prefix) for i in range(ends[0], ends[1] + 1) for key in keys[i]):
            return None
        # Extend it over adjacent statements without weights whose tensor names have the prefix.
        for side, step in enumerate((-1, 1)):
            i = ends[side] + step
            while 0 <= i < len(lines) and not keys[i]:
                if (line := lines[i]) and line.origin.startswith(prefix):
                    ends[side] = i
                i += step
        return slice(ends[0], ends[1] + 1)

    def replace_range(self, span: slice, call: Statement) -> None:
        """Replace `span`, a result of `find_range`, by the call of its module."""
        self.use_counts.subtract(name for line in self.get_statements(span) for name in line.uses)
        self.use_counts.update(call.uses)
        # The enclosing modules find the call at an index that they already list.
        index = next(i for i in range(span.start, span.stop) if self._keys[i])
        for i in range(span.start, span.stop):
            self._lines[i], self._keys[i] = None, []
        self._lines[index], self._keys[index] = call, KEY.findall(call.expression)
