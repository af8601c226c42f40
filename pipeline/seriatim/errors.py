"""The two ways that work fails: the input is at fault, or the run is."""

from collections.abc import Iterable
from difflib import get_close_matches


class SeriatimError(Exception):
    """A failure whose message is enough to act on, without a traceback."""

    exit_status = 1


class InputError(SeriatimError):
    """The input is at fault. Each problem names the file, the row or key, and the mend."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"{len(self.problems)} problems:", *self.problems])


class RunError(SeriatimError):
    """Sound input, but the run or a verification failed."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest neighbour, or else the choices."""
    choices = sorted(known)
    if nearest := get_close_matches(name.lower(), choices, n=1):
        return f"did you mean {nearest[0]}?"
    if not choices:
        return "none is defined"
    return f"choose from {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}"
