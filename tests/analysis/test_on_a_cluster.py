from distributed import LocalCluster

import seriatim
from quick_mode import annuity_block


def test_a_worker_in_another_process_gives_the_same_answers(run, block, with_plans, tmp_path):
    current = seriatim.value(with_plans(block, A={"lapse_rate": 0.03}).replace(inforce=block.inforce[2:]))
    annuities = annuity_block(tmp_path, policies=600, scenarios=10)

    def answers(**options):
        return [
            seriatim.contributions(run, "plan", **options),
            seriatim.cashflows(run, "death_benefits", "plan", "mean", **options),
            seriatim.sensitivities(run, {"Crash": seriatim.Shock("equity", times=0.8)}, **options).table,
            seriatim.greeks(run, ["equity", "lapse_rate", "mortality_multiplier", "account_fee"], **options),
            seriatim.greeks(run, "equity", by="plan", method="differences", **options),
            seriatim.walk(run, current, **options).table,
            seriatim.estimate(annuities, 200, **options).table,
        ]

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=True, **loopback) as cluster:
        remote = answers(scheduler=cluster.scheduler_address)
    assert all(there.equals(here) for there, here in zip(remote, answers(), strict=True))
