import json

import pytest
from distributed import LocalCluster

import seriatim
from cluster.rig import local_cluster, write_block
from seriatim.benchmark import WORKLOADS, covered_seconds
from support import run_command

SMALL = {"policies": 40, "scenarios": 8, "years": 2, "progress": False}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_cells_are_those_really_projected(workload):
    [run] = seriatim.bench(workload, **SMALL).runs.to_dicts()
    assert run["cells"] == (40 * 24 if workload == "term" else 40 * 25 * 8)  # they mature in a 25th month
    assert run["cells_per_second"] == run["cells"] / run["seconds"]


def test_a_users_own_block_is_swept_with_its_serial_time(tmp_path):
    valuation = write_block(tmp_path / "block")
    result = seriatim.bench(str(valuation), workers=[1, 2], folder=tmp_path, progress=False)
    assert result.runs["digest"].to_list() == [seriatim.value(valuation, progress=False).digest] * 2
    assert f"{valuation}: 20 scenarios" in repr(result)
    for run in result.runs.to_dicts():
        work, serial = run["task_seconds"], run["serial_seconds"]
        assert min(work, serial) > 0
        assert run["efficiency_on_1000"] == pytest.approx(work / 1000 / (work / 1000 + serial))
    assert [path.name for path in tmp_path.iterdir()] == ["block"]
    with pytest.raises(seriatim.InputError, match="timed as it is"):
        seriatim.bench(valuation, scenarios=10)


def test_time_in_which_several_tasks_run_is_counted_once():
    assert covered_seconds([(5, 6), (0, 3), (1, 2), (2, 4)]) == 5


def test_weak_scaling_grows_the_block_with_the_workers():
    runs = seriatim.bench(workers=[1, 3], scaling="weak", **SMALL).runs
    assert runs["policies", "threads"].rows() == [(40, 1), (120, 3)]
    assert runs["efficiency"][1] == pytest.approx(runs["seconds"][0] / runs["seconds"][1])


def test_a_clusters_threads_bound_the_sweep_and_size_a_weak_block():
    with local_cluster(threads=3) as cluster:
        runs = seriatim.bench(scheduler=cluster, scaling="weak", **SMALL).runs
        assert runs["policies", "threads"].rows() == [(120, 3)]
        with pytest.raises(seriatim.InputError, match="asks for 4 threads; the cluster has 3"):
            seriatim.bench(scheduler=cluster, workers=[1, 4], **SMALL)


def test_the_command_sweeps_a_cluster_and_writes_json_a_chart_and_dasks_report(tmp_path):
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **loopback) as cluster:
        done = run_command(
            *[
                "bench",
                "--json",
                "--policies",
                40,
                "--scenarios",
                8,
                "--workers",
                "1,2",
                "--chunk-rows",
                "10,20",
            ],
            *[
                "--scheduler",
                cluster.scheduler_address,
                "--chart",
                "chart.svg",
                "--performance-report",
                "dask.html",
            ],
            cwd=tmp_path,
        )
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [(run["threads"], run["chunks"]) for run in runs] == [(1, 4), (1, 2), (2, 4), (2, 2)]
    assert len({run["digest"] for run in runs}) == 1
    assert all(run["kernel_seconds"] > 0 and run["worker_peak_bytes"] > 0 for run in runs)
    assert "cells a second" in (tmp_path / "chart.svg").read_text()
    assert "Dask Performance Report" in (tmp_path / "dask.html").read_text()


@pytest.mark.parametrize(
    "arguments", [["anuity"], ["--workers", "1,x"], ["--policies", "0"], ["--chart", "x.doc"]]
)
def test_bad_options_exit_with_2(arguments):
    done = run_command("bench", *arguments)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
