"""Give each plan the keys of the plan that it extends, and a valuation file those of another file."""

import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any

from seriatim.errors import InputError, suggestion
from seriatim.io import storage
from seriatim.io.faults import Faults
from seriatim.io.files import read_text


def extended_plans(
    plans: Mapping[str, Mapping[str, Any]], faults: Faults, prefix: str
) -> dict[str, dict[str, Any]]:
    """Return the plans, each with the keys that it takes from the plan that it `extends`.

    A plan without a product is left out if it only serves plans that name theirs.
    """
    names = {name.strip().casefold(): name for name in plans}
    found: dict[str, dict[str, Any]] = {}
    bases = defaultdict(list)
    for name in plans:
        chain = [name]
        while (given := plans[chain[-1]].get("extends")) is not None:
            parent = names.get(str(given).strip().casefold())
            if parent is None or parent in chain:
                circle = f"{' extends '.join([*chain, str(parent)])}, which goes round in a circle"
                problem = circle if parent else f"there is no plan {given}; {suggestion(str(given), plans)}"
                faults.note(f"{prefix}plans.{chain[-1]}.extends: {problem}")
                found[name] = {"product": None}  # This marks it as invalid.
                break
            chain.append(parent)
            bases[parent].append(name)
        else:
            found[name] = reduce(_overridden, (plans[each] for each in reversed(chain)), {})
            found[name].pop("extends", None)
    unused = {name for name, heirs in bases.items() if any("product" in found[heir] for heir in heirs)}
    return {name: plan for name, plan in found.items() if "product" in plan or name not in unused}


def read_settings(location: str, name: str, *heirs: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return a file's settings, with those that it takes from any file that it extends, and all the files."""
    text, files = read_text(location), (*heirs, location)
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "; write paths with / or in 'single quotes'" if "\\" in text else ""
        raise InputError(f"{name} is not valid TOML: {error}{hint}") from None
    if (given := settings.pop("extends", None)) is None:
        return settings, files
    # In one folder, a relative path means the same in both files.
    if not isinstance(given, str) or not re.fullmatch(r"[^/\\:]+", given):
        raise InputError(f'{name}: extends must name a file in the same folder, such as "valuation.toml"')
    if (parent := storage.absolute(given, os.path.dirname(location))) in files:  # noqa: PTH120
        raise InputError(f"{name} extends {given}, which goes round in a circle")
    base, files = read_settings(parent, given, *files)
    return _extended_settings(base, settings), files


def _extended_settings(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return one valuation file's settings with another's. A plan or segment changes as an heir does."""
    merged = _overridden(base, changes)
    for key in ("plans", "segments"):
        if _are_features(base.get(key), changes.get(key)):
            for name, given in changes[key].items():
                if _are_features(base[key].get(name), given):
                    merged[key][name] = _overridden(base[key][name], given)
    return merged


def _overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base with the changes. A feature changes key by key, and anything else as a whole."""
    merged = dict(base)
    for key, given in changes.items():
        merged[key] = {**base[key], **given} if _are_features(base.get(key), given) else given
    return merged


def _are_features(*settings: Any) -> bool:
    """Return whether all are tables of keys. One that names a file describes that file, and so is not."""
    return all(isinstance(each, Mapping) and not {"file", "path"} & each.keys() for each in settings)
