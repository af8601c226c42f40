"""Give each plan the keys of the plan that it extends."""

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from typing import Any

from seriatim.errors import suggestion
from seriatim.io.faults import Faults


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


def _overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the base with the changes. A feature changes key by key, and anything else as a whole."""
    merged = dict(base)
    for key, given in changes.items():
        is_feature = all(isinstance(each, Mapping) and "file" not in each for each in (base.get(key), given))
        merged[key] = {**base[key], **given} if is_feature else given
    return merged
