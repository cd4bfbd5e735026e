"""The `mgekit` command: dispatch, process setup and exit statuses. Each subcommand is a module."""

import contextlib
import errno
import importlib
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from threading import current_thread, main_thread
from typing import Any

import click

import mgekit
from mgekit.cli.flag_translation import translate_arguments
from mgekit.cli.terminal import collect_warnings, print_diagnostic, print_warning
from mgekit.errors import InputError, MgekitError
from mgekit.formats.input_protection import protect_inputs

#: For each subcommand, the function in the module `mgekit.cli.NAME` that implements it.
COMMANDS = {
    "info": "describe_file",
    "run": "run_inference",
    "eval": "evaluate_model",
    "convert": "convert_model",
    "check": "check_model",
    "diff": "diff_models",
    "bench": "benchmark_model",
    "draw": "draw_model",
    "trace": "trace_model",
}
EXIT_FAILURE, EXIT_USAGE = 1, 2
#: The statuses that a shell reports for SIGINT and SIGPIPE.
EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 130, 141
_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def _create_common_options() -> list[click.Parameter]:
    """`main` detects --debug by itself, since parsing may be what fails."""
    flag: Any = {"is_flag": True, "expose_value": False}
    return [
        click.Option(
            ["--verbose"],
            callback=_set_verbosity,
            help="Log the passes that run, and the back end of each partition.",
            **flag,
        ),
        click.Option(["--debug"], help="Show a traceback for an error.", **flag),
    ]


def _set_verbosity(ctx: click.Context, param: click.Parameter, is_verbose: bool) -> None:
    if is_verbose:
        logging.getLogger("mgekit").setLevel(logging.INFO)


class _LazyGroup(click.Group):
    """Imports only the subcommand that is called, to reduce the start-up time."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS and name not in self.commands:
            command = getattr(importlib.import_module(f"mgekit.cli.{name}"), COMMANDS[name])
            command.params += _create_common_options()
            self.add_command(command, name)
        return self.commands.get(name)


group = click.version_option(mgekit.__version__, message="mgekit %(version)s")(
    _LazyGroup(
        "mgekit",
        help="Inspect, run and convert MegEngine models, without MegEngine.\n\n"
        "Start with `mgekit info FILE`. Each command has its own --help.",
        params=_create_common_options(),
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:  # it is closed, and no output file may get its descriptor
            setattr(sys, stream, open(os.devnull, "r+", errors="replace"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every console can show every name
    try:
        with _configure_process(), collect_warnings(), protect_inputs():
            status = _dispatch_command(arguments)
        sys.stdout.flush()
        return status
    except (Exception, KeyboardInterrupt, _Terminated) as error:
        _flush_or_discard_output()
        if _is_broken_pipe(error):
            return EXIT_BROKEN_PIPE
        status, message = _describe_failure(error)
        if "--debug" in arguments:
            import traceback

            traceback.print_exception(error)
        with contextlib.suppress(OSError):
            print_diagnostic(f"mgekit: {message}")
        return status


class _StderrLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_warning(record.getMessage())
        else:
            print_diagnostic(translate_arguments(record.getMessage()))


def _print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print_warning(str(message))


@contextlib.contextmanager
def _configure_process() -> Iterator[None]:
    """Make the process-wide changes that a library may not, and undo them when the command ends."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = _print_warning
        root_logger, notes_logger = logging.getLogger("mgekit"), logging.getLogger("mgekit.notes")
        for logger, level in ((root_logger, logging.WARNING), (notes_logger, logging.INFO)):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        root_logger.addHandler(handler := _StderrLogHandler())
        stack.callback(root_logger.removeHandler, handler)
        if current_thread() is main_thread():
            for number in _TERMINATION_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    stack.callback(signal.signal, number, signal.signal(number, _raise_terminated))
        yield


class _Terminated(BaseException):
    """A termination signal was received. Unwinding the stack removes the temporary files."""


def _raise_terminated(signal_number: int, frame: object) -> None:
    raise _Terminated(signal_number)


def _dispatch_command(arguments: list[str]) -> int:
    try:
        # `translate_arguments` reads the command line from `obj`.
        with group.make_context("mgekit", list(arguments), obj=arguments) as context:
            try:
                return group.invoke(context) or 0
            except MgekitError as error:
                error.args = (translate_arguments(str(error)),)
                raise
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_USAGE
    except click.exceptions.Exit as error:  # after --help
        return error.exit_code


def _is_broken_pipe(error: BaseException) -> bool:
    if os.name == "nt" and isinstance(error, OSError) and error.filename is None:
        return error.errno in (errno.EINVAL, errno.EPIPE)
    return isinstance(error, BrokenPipeError)


def _describe_failure(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the one-line message for `error`."""
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "mgekit"
        message = " ".join(error.format_message().split()).rstrip(".")
        return EXIT_USAGE, f"{message} (see `{command} --help`)"
    if isinstance(error, MgekitError):
        return EXIT_USAGE if isinstance(error, InputError) else EXIT_FAILURE, str(error)
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED, "interrupted"
    if isinstance(error, _Terminated):
        return 128 + error.args[0], f"terminated by {signal.Signals(error.args[0]).name}"
    if isinstance(error, MemoryError):
        return EXIT_FAILURE, f"out of memory{f': {error}' if str(error) else ''}"
    if isinstance(error, OSError):
        return EXIT_FAILURE, f"{error.filename or 'cannot write'}: {error.strerror or error}"
    cause = f"{type(error).__name__}: {error}"
    return EXIT_FAILURE, f"internal error ({cause}); please report it, with the output of --debug"


def _flush_or_discard_output() -> None:
    """Buffered output that cannot be written would cause a second error when Python exits."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), stream.fileno())
