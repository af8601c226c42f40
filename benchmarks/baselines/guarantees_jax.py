"""The two blocks with guarantees in JAX: a jitted scan over the months, over batches of policies."""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from baselines.plans import MONTHS, SHARED, UNIVERSAL, WITHDRAWAL, withdrawal_inputs
from baselines.roots import by_power

jax.config.update("jax_enable_x64", True)

POLICIES_AT_ONCE = 20
EXPENSE = SHARED["maintenance_expense"] / 12


def withdrawal_month(
    state: dict, now: dict, earned: jax.Array, root: Callable = by_power
) -> tuple[dict, jax.Array]:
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
    lapses = survivors * jnp.where(invested > 0, root(now["lapse_rate"] * factor), 0)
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


def batch_total(
    month: Callable, opening: dict, monthly: dict, market: jax.Array, unroll: int = 1
) -> jax.Array:
    """Return a batch's net cash flow by month and scenario. Its arrays end in an axis of 1, for scenarios."""

    def step(state: dict, now: tuple) -> tuple[dict, jax.Array]:
        state, cash = month(state, *now)
        return state, cash.sum(axis=0)

    ones = jnp.ones((len(opening["account"]), market.shape[1]))
    state = {name: values if name == "face" else values * ones for name, values in opening.items()}
    state |= {"alive": ones} | ({"rate": UNIVERSAL["credited_rate"] * ones} if "face" in state else {})
    state, cash = jax.lax.scan(step, state, (monthly, market), unroll=unroll)
    # A variable annuity's account leaves the separate account; the others are the insurer's to pay.
    owed = state["alive"] * state["account"] * ("face" in state or "payoff" in state)
    return jnp.vstack([cash, (state.get("payoff", 0) - owed).sum(axis=0)])


def compiled(month: Callable, opening: dict, monthly: dict, market: np.ndarray) -> Callable[[], np.ndarray]:
    def project(opening: dict, monthly: dict, market: jax.Array) -> jax.Array:
        def batch(total: jax.Array, policies: tuple[dict, dict]) -> tuple[jax.Array, None]:
            return total + batch_total(month, *policies, market), None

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


def time_withdrawals(
    policies: dict, rates: np.ndarray, returns: np.ndarray, root: Callable, at_once: int, unroll: int
) -> tuple[np.ndarray, float]:
    """Return the net cash flow, and the seconds that it took once compiled and with its inputs on the device.

    Each batch works out its own inputs by month, since those of a million policies would fill 12 GB.
    """
    starts = range(0, len(policies["duration"]), at_once)
    batches = [{name: each[start : start + at_once] for name, each in policies.items()} for start in starts]
    zeros = np.zeros((MONTHS + 1, returns.shape[1]))
    total, batches, rates, returns = jax.block_until_ready(jax.device_put((zeros, batches, rates, returns)))
    add = partial(_add_withdrawals, rates=rates, returns=returns, root=root, unroll=unroll)
    # The last batch may be shorter, and so need compiling too.
    add(add(total, batches[0]), batches[-1]).block_until_ready()

    started = time.perf_counter()
    for batch in batches:
        total = add(total, batch)
    total.block_until_ready()
    seconds = time.perf_counter() - started
    return np.asarray(total), seconds


@partial(jax.jit, static_argnames=("root", "unroll"))
def _add_withdrawals(
    total: jax.Array, policies: dict, rates: jax.Array, returns: jax.Array, root: Callable, unroll: int
) -> jax.Array:
    opening = {"account": policies["account_value"], "base": policies["face_amount"]}
    monthly = withdrawal_inputs(policies["duration"], policies["issue_age"], rates, jnp)
    arrays = jax.tree.map(lambda each: each[..., None], (opening, monthly))
    return total + batch_total(partial(withdrawal_month, root=root), *arrays, returns, unroll)
