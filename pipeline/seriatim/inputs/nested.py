"""Read, copy and change nested settings, whose tables may be mappings or pydantic models."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from pydantic import BaseModel

from seriatim.errors import InputError, suggestion
from seriatim.io import storage
from seriatim.io.headers import CONTROL_CHARACTER


def map_settings(value: Any, change: Callable[[tuple[str, ...], Any], Any], *keys: str) -> Any:
    """Copy nested settings, and pass each innermost value through `change` with the keys that lead to it."""
    if isinstance(value, Mapping):
        return {key: map_settings(item, change, *keys, key) for key, item in value.items()}
    if isinstance(value, BaseModel):
        copy = value.model_copy()  # Its `update` would mark every default as set by the user.
        vars(copy).update(map_settings(vars(value), change, *keys))
        return copy
    return change(keys, value)


def split_key(dotted: str) -> list[str]:
    """Split a key at each dot that is not within quotes."""
    return [quoted or bare.strip() for _, quoted, bare in re.findall(r"""(["'])(.*?)\1|([^."']+)""", dotted)]


def with_setting(table: Any, keys: Sequence[str], value: Any, *above: str) -> dict[str, Any]:
    """Return a copy of nested settings in which the keys lead to a value, or to nothing if that is None."""
    if not keys or not isinstance(table, Mapping | BaseModel | None):
        raise InputError(f"{'.'.join(above) or 'A blank key'} is not a table of keys; replace it whole.")
    settings = as_table(table)
    key = next((name for name in settings if str(name).casefold() == keys[0].casefold()), keys[0])
    # A misspelt name would add a plan or table that nothing uses, or remove nothing, and so change nothing.
    is_removal = value is None and len(keys) == 1
    if key not in settings and (is_removal or above in [("plans",), ("mortality_tables",), ("age_tables",)]):
        raise InputError(
            f"The valuation has no {'.'.join([*above, key])}; {suggestion(key, map(str, settings))}"
        )
    if is_removal:
        return {name: each for name, each in settings.items() if name != key}
    inner = with_setting(settings.get(key), keys[1:], value, *above, key) if keys[1:] else value
    return settings | {key: inner}


def as_table(value: Any) -> dict[str, Any]:
    """Return the keys that a table of settings was given. Anything else has none."""
    if isinstance(value, BaseModel):
        return {key: each for key, each in value if key in value.model_fields_set and each is not None}
    return dict(value) if isinstance(value, Mapping) else {}


def copied(settings: Any) -> Any:
    """Copy what a user might edit in place. A deep copy would also copy products and whole frames of data."""

    def copy(_: tuple[str, ...], value: Any) -> Any:
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1):
            return value.copy()
        return value.clone() if isinstance(value, pl.DataFrame) else value

    return map_settings(settings, copy)


def control_characters(table: Mapping[Any, Any], prefix: str = "") -> Iterator[str]:
    """Yield a problem for each key or text, at any depth, that holds a control character."""
    for key, value in table.items():
        if isinstance(key, str) and re.search(CONTROL_CHARACTER, key):
            yield f"{prefix}{key!r} holds a control character; rename it"
        elif isinstance(value, Mapping):
            yield from control_characters(value, f"{prefix}{key}.")
        elif isinstance(value, str) and re.search(CONTROL_CHARACTER, value):
            yield (
                f"{prefix}{key}: {storage.redact(repr(value))[:60]} holds a control character; remove it "
                "(in a path, write / and not \\)"
            )
