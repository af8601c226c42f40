"""The errors that Seriatim raises: either the input is at fault, or the run is."""

from collections.abc import Iterable
from difflib import get_close_matches


class SeriatimError(Exception):
    """The base class of `InputError` and `RunError`. The command line prints it without a traceback."""

    exit_status = 1


class InputError(SeriatimError):
    """A file, setting or argument is at fault. The command line exits with status 2.

    Attributes:
        problems: A message for each problem, which names the file, the row or key, and the remedy.

    Examples:
        >>> try:
        ...     seriatim.load_mortality_table("soa:vbt")
        ... except seriatim.InputError as error:
        ...     print(error.problems)
        ['soa:vbt is not a table id: write its number, as in soa:3265']
    """

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"{len(self.problems)} problems:", *self.problems])


class RunError(SeriatimError):
    """The input is sound, but the work or a verification failed. The command line exits with status 1.

    Typical causes are a lost cluster, a full disk and a stored run that has been altered. A valuation that
    has a run folder resumes from its checkpoints when it is called again.
    """


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest known name, or else the choices."""
    choices = sorted(known)
    in_tables = [choice for choice in choices if choice.endswith(f".{name}")]
    if nearest := in_tables[:3] or get_close_matches(name.lower(), choices, n=1):
        return f"did you mean {' or '.join(nearest)}?"
    return f"choose from {listed(choices, 20)}" if choices else "none is defined"


def listed(items: Iterable[object], most: int) -> str:
    """Return the first few items with commas between them, and an ellipsis if there are more."""
    texts = list(map(str, items))
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))
