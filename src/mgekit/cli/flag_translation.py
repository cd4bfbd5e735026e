"""Translates the Python arguments that a message names to the flags of the running command.

The library writes `shapes=`, `check=False`, `picture='mask'` or `readings={'#10': READING}`. These
become `--shape`, `--no-check`, `--picture mask` and `--reading '#10=READING'`.
"""

import re

import click

#: The flag for each Python argument. A spelling with a value takes precedence over the bare name.
_FLAGS = {
    "allow_frozen=True": "--allow-frozen",
    "allow_missing=True": "--allow-missing",
    "arguments=": "--arg",
    "backend=": "--backend",
    "background=": "--background",
    "batch_size=": "--batch-size",
    "calibrator=": "--calibrator",
    "check=False": "--no-check",
    "cipher=": "--cipher",
    "class_names=": "--class-names",
    "compatible=True": "--compatible",
    "compute=": "--compute",
    "crop=": "--crop",
    "data_range=": "--data-range",
    "device=": "--device",
    "dump=": "--dump",
    "dump_bugs=": "--dump-bugs",
    "encrypt=": "--encrypt",
    "encrypt_key=": "--encrypt-key",
    "everything=True": "--all",
    "exact=True": "--exact",
    "executor=": "--executor",
    "flat=True": "--flat",
    "float16_weights=True": "--float16-weights",
    "format=": "--format",
    "frame=": "--frame",
    "from_tensors=": "--from-tensor",
    "granularity=": "--granularity",
    "graph=": "--graph",
    "import_paths=": "--path",
    "inputs=": "--input",
    "int8_io=True": "--int8-io",
    "integer=True": "--integer",
    "keep_float=": "--keep-float",
    "key=": "--key",
    "labels=": "--labels",
    "layout=": "--layout",
    "letterbox=": "--letterbox",
    "max_error=": "--max-error",
    "mean=": "--mean",
    "metrics=": "--metric",
    "nhwc=True": "--nhwc",
    "operators=True": "--operators",
    "opset=": "--opset",
    "output=": "--output",
    "package=True": "--package",
    "picture=": "--picture",
    "precision=": "--precision",
    "profile_path=": "--profile",
    "quantize=": "--quantize",
    "readings=": "--reading",
    "reference=": "--reference",
    "resize_shorter=": "--resize-shorter",
    "resume=True": "--resume",
    "runs=": "--iter",
    "runtime=": "--runtime",
    "scale=": "--scale",
    "shapes=": "--shape",
    "size=": "--resize",
    "std=": "--std",
    "strip=": "--strip",
    "tests=": "--tests",
    "threads=": "--threads",
    "to_tensors=": "--to-tensor",
    "tolerance=": "--tolerance",
    "unroll=True": "--unroll",
    "weights=": "--weights",
    "within=": "--within",
}

#: Tensor names are quoted. An apostrophe within a word opens no quotation.
_QUOTATION = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)"""
#: An argument is a separate word. Before ` [` it is an unquoted tensor name with its shape.
_ARGUMENT = r"""
    (?<![^\s(`]) (?P<name>[a-z][a-z0-9_]*=)
    (?P<value> True | False | \d+ | '(?P<string>[^']*)' | \{'(?P<key>[^']*)':\ (?P<item>[^{}]*)\} )?
    (?= $ | \ (?!\[) | [,;)`] | \.(?:\ |$) )
"""


def translate_arguments(message: str) -> str:
    """Replace each Python argument in `message` for which the running command has a flag.

    Quotations are left unchanged, and so are paths that appear on the command line.
    """
    context = click.get_current_context(silent=True)
    if context is None or "=" not in message:
        return message
    root = context.find_root()
    assert isinstance(root.command, click.Group)
    command = root.command.commands.get(root.invoked_subcommand or "", root.command)
    options = {flag: option for option in command.params for flag in option.opts}

    def translate_match(match: re.Match[str]) -> str:
        name, value = match["name"], match["value"]
        if name is None:
            return match[0]
        if _FLAGS.get(match[0]) in options:
            return _FLAGS[match[0]]
        if (flag := _FLAGS.get(name)) not in options:
            return match[0]
        if match["key"] is not None:
            item = match["item"].strip("'[]()").replace("'", "").replace(", ", ",")
            return f"{flag} '{match['key']}={item}'"
        # An operator's attribute may have an argument's name, as in format='NHWC' or size=3.
        option_type = options[flag].type
        if isinstance(option_type, click.Choice):
            is_valid = match["string"] in option_type.choices
        else:
            is_integer = isinstance(option_type, click.types.IntParamType)
            is_valid = value.isdecimal() if is_integer else match["string"] is not None
        return f"{flag} {match['string'] or value}" if is_valid else match[0]

    paths = sorted((word for word in root.obj or () if "=" in word), key=len, reverse=True)
    pattern = "|".join([*map(re.escape, paths), _QUOTATION, f"(?x:{_ARGUMENT})"])
    return re.sub(pattern, translate_match, message)
