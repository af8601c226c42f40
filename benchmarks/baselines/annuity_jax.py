"""JAX: one jitted scan over the months, in float64, mapped over batches of policies."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from baselines.annuity_inputs import CAP, FLOOR, INTERCEPT, KEPT, SLOPE, Annuities

jax.config.update("jax_enable_x64", True)

POLICIES_AT_ONCE = 20


@partial(jax.jit, static_argnames="monthly")
def project(block: Annuities, monthly: Callable[[jax.Array], jax.Array]) -> jax.Array:
    def batch(total: jax.Array, policies: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        deposit, face, death_rate = policies

        def month(state: tuple[jax.Array, ...], now: tuple[jax.Array, ...]) -> tuple[tuple, jax.Array]:
            (account, alive), (q, lapse_rate, charge, expense, earned) = state, now
            mid = account * (KEPT * (1 + earned / 2))
            deaths = alive * q
            lapses = (alive - deaths) * monthly(
                lapse_rate * jnp.clip(INTERCEPT - SLOPE * face / mid, FLOOR, CAP)
            )
            cash = (
                alive * (account * (1 - KEPT) - expense)
                + lapses * mid * charge
                - deaths * jnp.maximum(face - mid, 0)
            )
            return (account * (KEPT * (1 + earned)), alive - deaths - lapses), cash.sum(axis=0)

        alive = jnp.ones((POLICIES_AT_ONCE, block.returns.shape[1]))
        months = death_rate, block.lapse_rate, block.surrender_charge, block.expense, block.returns
        (account, alive), cash = jax.lax.scan(month, (deposit * alive, alive), months)
        return total + jnp.vstack([cash, -(alive * jnp.maximum(face - account, 0)).sum(axis=0)]), None

    shape = (-1, POLICIES_AT_ONCE, 1)
    death_rate = block.death_rate.reshape(len(block.returns), *shape).swapaxes(0, 1)
    zeros = jnp.zeros((len(block.returns) + 1, block.returns.shape[1]))
    return jax.lax.scan(batch, zeros, (block.deposit.reshape(shape), block.face.reshape(shape), death_rate))[
        0
    ]


def compiled(block: Annuities, monthly: Callable[[jax.Array], jax.Array]) -> Callable[[], np.ndarray]:
    executable = project.lower(block, monthly).compile()

    def net_cashflow() -> np.ndarray:
        total = np.array(executable(block))
        total[0] -= block.issue_costs
        return total

    return net_cashflow
