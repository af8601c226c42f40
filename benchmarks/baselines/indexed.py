"""A block of indexed annuities with a lifetime income rider, as a Seriatim plan and in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

import seriatim
from baselines.guarantees import withdrawal_arrays
from baselines.guarantees_jax import EXPENSE
from baselines.plans import SHARED, WITHDRAWAL

INDEX = {"series": "us", "cap": 0.07, "option_budget": 0.035, "hedge_margin": 0.015}
RIDER = WITHDRAWAL["glwb"] | {"bonus": 0.06}
PLAN = SHARED | {"product": "indexed_annuity", "index": INDEX, "glwb": RIDER}
PLAN |= {key: WITHDRAWAL[key] for key in ("lapse_rate", "surrender_charge", "dynamic_lapse")}


def arrays(valuation: seriatim.Valuation) -> tuple[dict, dict, np.ndarray]:
    """Return the inputs, with all that reads no scenario worked out once for each policy and month."""
    opening, monthly, returns = withdrawal_arrays(valuation)
    monthly["year_end"] = monthly["anniversary"][(np.arange(len(returns)) + 1) % 12]
    monthly["bonus"] = 1 + RIDER["bonus"] * (monthly["year_end"] & (monthly["withdrawal"] == 0))
    held = np.zeros(monthly["bonus"].shape)
    held[0] = opening["account"] * ~monthly["anniversary"][0]
    monthly["fixed_cost"] = EXPENSE + INDEX["option_budget"] * held
    ones = np.ones_like(opening["account"])
    return opening | {"growth": ones, "payoff": 0 * ones}, monthly, returns


def month(state: dict, now: dict, earned: jax.Array) -> tuple[dict, jax.Array]:
    account, alive, rule = state["account"], state["alive"], PLAN["dynamic_lapse"]
    base = jnp.where(now["anniversary"], jnp.maximum(state["base"], account), state["base"])
    income = base * now["withdrawal"]
    account = jnp.maximum(account - income - base * (RIDER["fee"] / 12), 0)
    options = jnp.where(now["anniversary"], INDEX["option_budget"] * account, 0)
    growth = jnp.where(now["anniversary"], 1, state["growth"]) * (1 + earned)
    credit = jnp.where(now["year_end"], account * jnp.clip(growth - 1, 0, INDEX["cap"]), 0)
    account += credit
    factor = jnp.clip(1 - rule["slope"] * (base / account - rule["threshold"]), rule["floor"], rule["cap"])
    deaths = alive * now["death_rate"]
    lapses = (alive - deaths) * jnp.where(account > 0, 1 - (1 - now["lapse_rate"] * factor) ** (1 / 12), 0)
    benefits = account * (deaths + lapses * (1 - now["surrender_charge"]))
    after = {"account": account, "base": base * now["bonus"], "alive": alive - deaths - lapses}
    after |= {"growth": growth, "payoff": alive * credit * (1 - INDEX["hedge_margin"])}
    return after, state["payoff"] - alive * (income + options + now["fixed_cost"]) - benefits
