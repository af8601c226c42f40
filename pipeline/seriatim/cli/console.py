"""What every command writes: its result on standard output, and its messages on standard error.

`--json`, `--quiet` and `--log` mean the same on every command, so they are added and obeyed here.
"""

import contextlib
import functools
import gc
import importlib
import inspect
import io
import json
import logging
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from seriatim.events import RUN_ID, current_run_id, show_events

_option = functools.partial(typer.Option, rich_help_panel="Output")
LogStyle = Literal["text", "json"]


@dataclass
class OutputOptions:
    as_json: Annotated[bool, _option("--json", help="Print the result as JSON.")] = False
    quiet: Annotated[bool, _option("--quiet", help="Print only warnings and errors.")] = False
    log: Annotated[LogStyle | None, _option(help="Log each event instead of drawing a progress bar.")] = None


_options = OutputOptions()
_log_fields: dict[str, str] = {}  # Under `--log json`, every line carries the run id.


def show(result: Any, document: Any = None) -> None:
    """Print a command's result. Its JSON form is `document`, or else `result.summary()`."""
    if _options.as_json or (_log_fields and not _options.quiet):
        document = result.summary() if document is None else document
        document = document | _log_fields if isinstance(document, dict) else document
        print(json.dumps(document, indent=None if _log_fields else 2, default=str))
    elif not _options.quiet:
        print(result)


def tell(message: str, level: int = logging.INFO) -> None:
    """Write a message to standard error. Under `--quiet`, only warnings and errors are written."""
    if _log_fields:
        logging.getLogger("seriatim").log(level, message.strip(), extra=_log_fields)
    elif level >= logging.WARNING or not _options.quiet:
        print(message, file=sys.stderr)


def wants_progress() -> bool:
    return not (_options.quiet or _options.log)


def command_line(words: Iterable[object]) -> str:
    """Return a command as the user would type it on this system."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def add_output_options(app: typer.Typer) -> None:
    """Give every command of an application, and of its groups, the options of `OutputOptions`."""
    commands: list[Any] = [*app.registered_commands, app.info]
    for command in commands:
        if callable(command.callback):
            command.callback = _with_output_options(command.callback)
    for group in app.registered_groups:
        assert group.typer_instance is not None
        add_output_options(group.typer_instance)


def prepare_streams() -> None:
    """Make sure that no message can stop a command, even if its stream is closed or its disk is full."""
    # A closed stream's number would go to the next file that is opened, and messages with it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    if not os.isatty(2):
        file, encoding = _LossyFile(2, "w", closefd=False), getattr(sys.stderr, "encoding", None)
        sys.stderr = io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def import_engine(projects: bool = True) -> None:
    """Import the engine, which is most of a small command's time, without searching it for garbage."""
    gc.disable()
    importlib.import_module("seriatim.valuation")
    if projects:
        importlib.import_module("seriatim_kernels.backends").get_backend()
    gc.freeze()  # modules last until the exit
    gc.enable()


def _with_output_options(command: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(command)
    added = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for name, parameter in inspect.signature(OutputOptions).parameters.items()
        if name not in signature.parameters
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for parameter in added:
            if given := arguments.pop(parameter.name):
                setattr(_options, parameter.name, given)
        if _options.log and not _log_fields:
            _start_log(_options.log)
        command(**arguments)

    run.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in added}
    return run


def _start_log(style: LogStyle) -> None:
    show_events(style)
    RUN_ID.set(run_id := current_run_id())
    if style == "json":
        _log_fields["run_id"] = run_id
        sys.stderr = _LoggedStream()


class _LoggedStream(io.TextIOBase):
    """A standard error on which whatever a library or a traceback writes becomes an event of the log."""

    _unfinished = ""

    def write(self, text: str) -> int:
        lines, _, self._unfinished = (self._unfinished + text).rpartition("\n")
        if lines.strip():
            tell(lines, logging.WARNING)
        return len(text)


class _LossyFile(io.FileIO):
    """A file that drops what it cannot write."""

    def write(self, content: bytes) -> int:  # type: ignore[override]
        with contextlib.suppress(OSError):
            super().write(content)
        return len(content)
