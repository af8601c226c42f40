"""The terminal, which may be Windows's, redirected, closed or on a full disk."""

import contextlib
import io
import os
import shlex
import subprocess
import sys
from collections.abc import Iterable


def command_line(words: Iterable[object]) -> str:
    """Return a command as the user would type it on this system."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if sys.platform == "win32" else shlex.join(texts)


def prepare_streams() -> None:
    """Make sure that no message, and no character in one, can stop a command."""
    # A closed stream's number would go to the next file that is opened, and messages with it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    encoding = getattr(sys.stderr, "encoding", None)
    if not os.isatty(2):
        sys.stderr = io.TextIOWrapper(
            _Lossy(2, "w", closefd=False), encoding, "backslashreplace", write_through=True
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _Lossy(io.FileIO):
    """A stream that drops what it cannot write."""

    def write(self, content: bytes) -> int:  # type: ignore[override]
        with contextlib.suppress(OSError):
            super().write(content)
        return len(content)
