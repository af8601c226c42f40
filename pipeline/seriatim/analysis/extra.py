"""Charts and reports need libraries that a worker does not."""

from collections.abc import Iterator
from contextlib import contextmanager

from seriatim.errors import InputError


@contextmanager
def needs_report_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"Charts and reports need {error.name}. Install the packages of the report extra: "
            "pip install altair jinja2 vl-convert-python xlsxwriter"
        ) from None
