import asyncio

import dask

from seriatim.execution.cluster import connect


def test_the_local_cluster_runs_no_profiler_and_leaves_the_setting_as_it_was():
    async def callbacks():
        async with connect() as client:
            return await client.run(lambda dask_worker: list(dask_worker.periodic_callbacks))

    with dask.config.set({"distributed.worker.profile.enabled": True}):
        [names] = asyncio.run(callbacks()).values()
        assert dask.config.get("distributed.worker.profile.enabled")
    assert "heartbeat" in names
    assert "profile" not in names
