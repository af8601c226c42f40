"""The two blocks with guarantees in JAX: a jitted scan over the months, over batches of policies."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from baselines.guarantees import MONTHS, SHARED, UNIVERSAL, WITHDRAWAL

jax.config.update("jax_enable_x64", True)

POLICIES_AT_ONCE = 20
EXPENSE = SHARED["maintenance_expense"] / 12


def withdrawal_month(state: dict, now: dict, earned: jax.Array) -> tuple[dict, jax.Array]:
    account, alive, rule = state["account"], state["alive"], WITHDRAWAL["dynamic_lapse"]
    base = jnp.where(now["anniversary"], jnp.maximum(state["base"], account), state["base"])
    due = base * now["withdrawal"]
    left = jnp.maximum(account - due, 0)
    invested = jnp.maximum(
        left * (1 - WITHDRAWAL["account_fee"] / 12) - base * (WITHDRAWAL["glwb"]["fee"] / 12), 0
    )
    mid = invested * (1 + earned / 2)
    factor = jnp.clip(1 - rule["slope"] * (base / mid - rule["threshold"]), rule["floor"], rule["cap"])
    survivors = alive * (1 - now["death_rate"])
    lapses = survivors * jnp.where(invested > 0, 1 - (1 - now["lapse_rate"] * factor) ** (1 / 12), 0)
    cash = alive * (account - due - invested - EXPENSE) + lapses * mid * now["surrender_charge"]
    return {"account": invested * (1 + earned), "base": base, "alive": survivors - lapses}, cash


def universal_month(state: dict, now: dict, target: jax.Array) -> tuple[dict, jax.Array]:
    face, alive, floor = state["face"], state["alive"], UNIVERSAL["guaranteed_rate"]
    account = state["account"] + now["premium"] * (1 - UNIVERSAL["premium_load"])
    at_risk = jnp.maximum(
        jnp.maximum(face, account * now["corridor"]) * (1 + floor) ** (-1 / 12) - account, 0
    )
    account -= UNIVERSAL["policy_charge"] + UNIVERSAL["coi_multiplier"] * now["death_rate"] * at_risk
    lapse_rate = jnp.where(account < 0, now["lapse_rate_if_exhausted"], now["lapse_rate"])
    moved = state["rate"] + UNIVERSAL["crediting"]["speed"] * (target - state["rate"])
    rate = jnp.where(now["anniversary"], jnp.maximum(moved, floor), state["rate"])
    account = jnp.maximum(account, 0)
    interest = account * ((1 + rate) ** (1 / 12) - 1)
    mid, deaths = account + interest / 2, alive * now["death_rate"]
    lapses = (alive - deaths) * lapse_rate
    benefits = deaths * jnp.maximum(face, mid * now["corridor"]) + lapses * jnp.maximum(
        mid - now["surrender_charge"], 0
    )
    after = {"account": account + interest, "face": face, "rate": rate, "alive": alive - deaths - lapses}
    return after, alive * (now["premium"] - EXPENSE) - benefits


def compiled(month: Callable, opening: dict, monthly: dict, market: np.ndarray) -> Callable[[], np.ndarray]:
    def project(opening: dict, monthly: dict, market: jax.Array) -> jax.Array:
        def step(state: dict, now: tuple) -> tuple[dict, jax.Array]:
            state, cash = month(state, *now)
            return state, cash.sum(axis=0)

        def batch(total: jax.Array, policies: tuple[dict, dict]) -> tuple[jax.Array, None]:
            ones = jnp.ones((POLICIES_AT_ONCE, market.shape[1]))
            state = {
                name: values if name == "face" else values * ones for name, values in policies[0].items()
            }
            state |= {"alive": ones} | (
                {"rate": UNIVERSAL["credited_rate"] * ones} if "face" in state else {}
            )
            state, cash = jax.lax.scan(step, state, (policies[1], market))
            # A variable annuity's account leaves the separate account; the others are the insurer's to pay.
            owed = state["alive"] * state["account"] * ("face" in state or "payoff" in state)
            matured = (state.get("payoff", 0) - owed).sum(axis=0)
            return total + jnp.vstack([cash, matured]), None

        return jax.lax.scan(batch, jnp.zeros((MONTHS + 1, market.shape[1])), (opening, monthly))[0]

    shape = (-1, POLICIES_AT_ONCE, 1)
    arrays = (
        {name: jnp.asarray(values.reshape(shape)) for name, values in opening.items()},
        {
            name: jnp.asarray(values.reshape(MONTHS, *shape).swapaxes(0, 1))
            for name, values in monthly.items()
        },
        jnp.asarray(market),
    )
    run = jax.jit(project).lower(*arrays).compile()
    return lambda: np.array(run(*arrays))
