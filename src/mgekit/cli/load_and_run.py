"""The flags of MegEngine's load_and_run, translated to mgekit's before parsing.

Its parser, gflags, accepts one dash or two, `_` for `-`, and `--flag=false` or `--noflag` to turn a
switch off.
"""

import os
from collections.abc import Iterator

import click

from mgekit.cli.terminal import print_diagnostic

#: Switches and settings that have an mgekit equivalent, by their names without dashes.
_SUPPORTED_SWITCHES = {
    "cpu": ["--device", "cpu"],
    "cpu-default": ["--device", "cpu"],
    "cuda": ["--device", "cuda"],
    "verbose": ["--verbose"],
}
_SUPPORTED_SETTINGS = {
    "input": "--input",
    "iter": "--iter",
    "multithread": "--threads",
    "multithread-default": "--threads",
    "profile": "--profile",
    "profile-host": "--profile",
    "warmup-iter": "--warmup-iter",
}
#: These name a directory, in which load_and_run writes one file per tensor in its own format.
_DUMP_SETTINGS = {
    "bin-io-dump": ("--dump", "tensors.npz"),
    "bin-out-dump": ("--output", "outputs.npz"),
}
#: These tune or debug MegEngine, and change no output.
_IGNORED_SWITCHES = """
    binary-equal-between-batch check-dispatch const-shape copy-to-host disable-assert-throw
    disable-mem-opt enable-chwn4 enable-fuse-conv-bias-nonlinearity enable-fuse-conv-bias-with-z
    enable-fuse-preprocess enable-jit enable-nchw32 enable-nchw4 enable-nchw44 enable-nchw44-dot
    enable-nchw64 enable-nchw88 enable-nhwcd4 fake-first fast-run fitting full-run fuse-grain lite
    mdl no-sanity-check optimize-for-inference record-comp-seq record-comp-seq2 reproducible
    share-param-mem tensorrt wait-gdb weight-preprocess
"""
_IGNORED_SETTINGS = """
    fast-run-algo-policy fast-run-shared-batch-size layout-transform multi-thread-core-ids
    tensorrt-cache workspace-limit
"""
#: Ignoring these would produce a result other than the requested one.
_UNSUPPORTED_SWITCHES = {
    "c-opr-lib-with-param": "mgekit loads no native plug-ins",
    "enable-ioc16": "the closest option is --precision bfloat16",
    "io-dump-stderr": "use `mgekit run --dump FILE.npz`",
    "io-dump-stdout": "use `mgekit run --dump FILE.npz`",
    "model-info": "use `mgekit info`",
}
_UNSUPPORTED_SETTINGS = {
    **dict.fromkeys(_DUMP_SETTINGS, "use `mgekit run`"),
    **dict.fromkeys(["c-opr-init-interface", "c-opr-lib"], "mgekit loads no native plug-ins"),
    **dict.fromkeys(["check-var-value", "io-dump", "range"], "use `mgekit run --dump FILE.npz`"),
    **dict.fromkeys(
        ["dump-fitting-model", "layout-transform-dump", "model-dump"], "use `mgekit convert`"
    ),
    **dict.fromkeys(
        ["pack-cache", "pack-info-cryption", "pack-info-json", "pack-model-cryption"],
        "use `mgekit convert --package`",
    ),
    "batch-size": "use --shape, as in --shape data=8,3,224,224",
    "get-static-mem-info": "use `mgekit info`",
    "packed-model-dump": "use `mgekit convert --package`",
    "thread": "mgekit runs one copy of a model; --threads sets its thread count",
}
#: At these values, a setting has no effect.
_DEFAULTS = {"thread": "1", "batch-size": "-1", "multithread": "-1", "multithread-default": "-1"}
_SWITCHES = {*_SUPPORTED_SWITCHES, *_IGNORED_SWITCHES.split(), *_UNSUPPORTED_SWITCHES}
_SETTINGS = {*_SUPPORTED_SETTINGS, *_IGNORED_SETTINGS.split(), *_UNSUPPORTED_SETTINGS}


class LoadAndRunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        translated: list[str] = []
        ignored: list[str] = []
        output_directories = []
        for name, value in _parse_gflags(args, ctx):
            if name is None:
                translated.append(value)
            elif name in _SUPPORTED_SWITCHES:
                translated += _SUPPORTED_SWITCHES[name]
            elif name in _SUPPORTED_SETTINGS:
                translated.append(f"{_SUPPORTED_SETTINGS[name]}={value}")
            elif name == "batch-size" and ctx.info_name == "run":  # its own flag, for a directory
                translated.append(f"--batch-size={value}")
            elif name in _DUMP_SETTINGS and ctx.info_name == "run":
                output_directories.append(value)
                translated += [
                    _DUMP_SETTINGS[name][0],
                    os.path.join(value, _DUMP_SETTINGS[name][1]),
                ]
            elif hint := (_UNSUPPORTED_SWITCHES | _UNSUPPORTED_SETTINGS).get(name):
                raise click.UsageError(f"load_and_run's --{name} is not supported: {hint}", ctx)
            else:
                ignored.append(f"--{name} {value}".strip())
        unparsed = super().parse_args(ctx, translated)
        for directory in output_directories:
            os.makedirs(directory, exist_ok=True)
        if ignored:
            print_diagnostic(
                f"Ignoring {', '.join(ignored)}: mgekit's back ends do their own tuning."
            )
        return unparsed


def _parse_gflags(arguments: list[str], ctx: click.Context) -> Iterator[tuple[str | None, str]]:
    """Yield each active load_and_run flag with its value. Other arguments have the name None."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        name = flag.lstrip("-").replace("_", "-") if flag.startswith("-") else ""
        if argument == "--":
            yield from ((None, positional) for positional in (argument, *remaining))
        elif name in _SWITCHES:
            if not has_value or click.BOOL(value, ctx=ctx):
                yield name, ""
        elif name in _SETTINGS and not has_value and _SUPPORTED_SETTINGS.get(name) == "--profile":
            yield None, "--profile"  # mgekit's flag has an optional value
        elif name in _SETTINGS:
            setting = value if has_value else next(remaining, None)
            if setting is None:
                raise click.UsageError(f"--{name} requires a value", ctx)
            if setting != _DEFAULTS.get(name) and (setting or name == "profile"):
                yield name, setting
        elif not (name.startswith("no") and name[2:].lstrip("-") in _SWITCHES):
            yield None, argument
