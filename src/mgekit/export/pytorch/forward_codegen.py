"""Code generation of one `forward` method from statements with placeholders."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from mgekit.export.pytorch.translator import VARIABLE, Statement

#: An expression is inlined only if the resulting statement has at most this many characters.
_MAX_INLINED_LENGTH = 56


def generate_forward(
    arguments: Mapping[str, str | None],
    lines: Sequence[Statement],
    results: Sequence[str],
    scalar_variables: Container[str],
    members: Mapping[str, str],
) -> list[str]:
    """`arguments` maps each parameter to its name or None, and `members` resolves placeholders."""

    def resolve_members(source_code: str) -> str:
        source_code = re.sub(r"\$\[[\w.]+\]|\$c\d+", lambda match: members[match[0]], source_code)
        return source_code.replace("$device", "device")

    return_statement = Statement([], f"return {', '.join(results)}", is_block=True)
    lines = _inline_single_uses(
        [replace(x, expression=resolve_members(x.expression)) for x in (*lines, return_statement)]
    )
    names, body = _allocate_names(arguments, lines, scalar_variables), []
    for line in lines:
        source_code = VARIABLE.sub(lambda match: names[match[0]], line.text)
        # Unparsing drops redundant parentheses, and parsing verifies the syntax.
        body += ast.unparse(ast.parse(source_code)).replace("'", '"').splitlines()
    body[-1] = re.sub(r"^return \((.*)\)$", r"return \1", body[-1]) if results[1:] else body[-1]
    if any("device=device" in source_code for source_code in body):
        tensors = [names[variable] for variable in arguments if variable not in scalar_variables]
        body.insert(0, f"device = {tensors[0]}.device" if tensors else "device = None")
    head = f"def forward({', '.join(['self', *(names[variable] for variable in arguments)])}):"
    return [head, *(f"    {source_code}" for source_code in body)]


def _inline_single_uses(lines: Sequence[Statement]) -> list[Statement]:
    """Inline each value whose only use is in the next statement."""
    uses = Counter(name for line in lines for name in line.uses)
    result: list[Statement] = []
    for line in lines:
        while result and not (line.is_block and line.targets):
            last = result[-1]
            name, *others = last.targets
            if others or last.is_block or uses[name] != 1 or name not in line.uses:
                break
            if last.is_standalone and line.expression != f"return {name}":
                break
            inlined = f"({last.expression})"
            merged = VARIABLE.sub(lambda x: inlined if x[0] == name else x[0], line.expression)  # noqa: B023
            is_trivial = re.fullmatch(r"\$v\d+(\.shape\[\d\])?", last.expression)
            if len(re.sub(r"\$v\d+|[()]", "", merged)) > _MAX_INLINED_LENGTH and not is_trivial:
                break
            line = replace(line, expression=merged)
            result.pop()
        result.append(line)
    return result


def _allocate_names(
    arguments: Mapping[str, str | None],
    lines: Sequence[Statement],
    scalar_variables: Container[str],
) -> dict[str, str]:
    """Allocate a name for each variable. A name is reused once its variable is dead."""
    last_use = {name: i for i, line in enumerate(lines) for name in line.uses}
    names = {variable: name for variable, name in arguments.items() if name}
    alive = dict(names)

    def allocate_name(variable: str) -> None:
        used_names, pool = set(alive.values()), _generate_names(variable in scalar_variables)
        name = next(name for name in pool if name not in used_names)
        names[variable] = alive[variable] = name

    for variable in (variable for variable in arguments if variable not in names):
        allocate_name(variable)
    for i, line in enumerate(lines):
        # A block may read a value after it has set one of its targets.
        limit = i if line.is_block else i + 1
        for variable in [variable for variable in alive if last_use.get(variable, -1) < limit]:
            del alive[variable]
        for variable in line.targets:
            allocate_name(variable)
    return names


def _generate_names(is_scalar: bool) -> Iterator[str]:
    yield from "nmk" if is_scalar else "xyz"
    yield from (f"{'n' if is_scalar else 'x'}{count}" for count in itertools.count(1))
