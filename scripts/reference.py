"""Generates the API reference from the docstrings. MkDocs calls the `on_*` hooks."""

import inspect
import re
import runpy
from pathlib import Path

import annotationlib

import mgekit
from mgekit import extend, lite, ops, params

ROOT = Path(__file__).parents[1]
MODULES = (mgekit, ops, extend, lite, params)
#: The public API test defines which members of a class are public.
PUBLIC = runpy.run_path(str(ROOT / "tests" / "test_public_api.py"))
NEVER_CONSTRUCTED, get_public_members = PUBLIC["NEVER_CONSTRUCTED"], PUBLIC["get_public_members"]


def format_signature(definition):
    function = definition.__init__ if inspect.isclass(definition) else definition
    if not inspect.isfunction(function) or definition.__name__ in NEVER_CONSTRUCTED:
        return ""
    # Some annotations use names that are imported only for the type checker.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = signature.parameters.values()
    unannotated = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(unannotated))


def to_markdown(docstring):
    """A section such as "Args:" becomes a heading in bold, and its entries a list."""
    markdown = re.sub(r"^(Args|Returns|Raises|Attributes):\n", r"**\1**\n\n", docstring, flags=re.M)
    markdown = re.sub(r"^    ([*\w, ]+): ", r"- `\1`: ", markdown, flags=re.M)
    return re.sub(r"(?<=\*\*\n\n)    ", "", markdown)


def generate_entry(name, definition, level):
    yield f"{'#' * level} {name}"
    if signature := format_signature(definition):
        yield f"```python\n{name}{signature}\n```"
    yield to_markdown(inspect.getdoc(definition) or "")
    if inspect.isclass(definition) and not issubclass(definition, Exception):
        for member in get_public_members(definition):
            if inspect.isfunction(method := getattr(definition, member, None)):
                yield from generate_entry(f"{name}.{member}", method, level + 1)


def generate_page(module):
    yield f"# {module.__name__}\n\n{module.__doc__}"
    for name in sorted(module.__all__, key=str.lower):
        if callable(definition := getattr(module, name)):
            yield from generate_entry(name, definition, 2)


def on_files(files, config):
    from mkdocs.structure.files import File

    for module in MODULES:
        content = "\n\n".join(generate_page(module))
        files.append(File.generated(config, f"reference/{module.__name__}.md", content=content))
    for path in (ROOT / "examples").rglob("*.py"):
        site_path = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, site_path, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    """The examples are beside the manual in a clone, but inside it in the site."""
    return markdown.replace("../examples/", "examples/")
