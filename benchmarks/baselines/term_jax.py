"""BasicTerm_ME in JAX, from Parquet to its present value: a jitted scan over months, in float64."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from baselines.term_inputs import LAPSE_RATE, read_rows

jax.config.update("jax_enable_x64", True)

ROWS_AT_ONCE = 10_000


@jax.jit
def _present_value(rows: dict[str, jax.Array], death_rate: jax.Array, discount: jax.Array) -> jax.Array:
    lapse_rate = jnp.asarray(1 - (1 - LAPSE_RATE) ** (1 / 12))

    def month(alive: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        policy_month = rows["duration"] + t
        year = jnp.maximum(policy_month, 0) // 12
        issued = jnp.where(policy_month == 0, rows["policy_count"], 0)
        alive = jnp.where(policy_month == 12 * rows["term_years"], 0, alive + issued)
        deaths = alive * death_rate[rows["issue_age"] + year, jnp.minimum(year, 5)]
        kept = jnp.where(year > 0, rows["premium"], 0)  # the first year's commission is all of it
        cash = (
            alive * (kept - 5 * 1.01 ** (t.astype(float) / 12)) - deaths * rows["face_amount"] - 300 * issued
        )
        return (alive - deaths) * (1 - lapse_rate[jnp.minimum(year, 4)]), cash.sum()

    in_force = jnp.where(rows["duration"] > 0, rows["policy_count"], 0)
    return jax.lax.scan(month, in_force, jnp.arange(len(discount), dtype=jnp.int32))[1] @ discount


def present_value(inforce: Path, annual_q: np.ndarray, discount: np.ndarray) -> float:
    rows = read_rows(inforce)
    death_rate, discount = jnp.asarray(1 - (1 - np.nan_to_num(annual_q)) ** (1 / 12)), jnp.asarray(discount)
    batches = (
        {column.name: column.to_numpy() for column in batch} for batch in rows.iter_slices(ROWS_AT_ONCE)
    )
    return float(sum(_present_value(batch, death_rate, discount) for batch in batches))
