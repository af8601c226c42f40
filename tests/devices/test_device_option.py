"""Valuations and analyses with `device="cuda"`: their results, and what happens when a GPU is unfit."""

import inspect
import sys

import numpy as np
import pytest
from distributed import get_worker

import seriatim
from cluster.rig import CHUNKS, contents, local_cluster
from devices.emulator import CUDARuntimeError, with_rounding_errors, with_the_cpus_powers
from seriatim import InputError, RunError, Shock
from seriatim.projection import passes
from support import one_plan, random_scenarios, run_command, scenario_frame, small_demo


def annuities(**settings):
    """These use the maths library, for the inflation of their expenses."""
    rows = [{"face_amount": 900.0 + 10 * each} for each in range(40)]
    plan = {"lapse_rate": 0.05, "maintenance_expense": 60, "expense_inflation": 0.03, "account_fee": 0.02}
    return one_plan("variable_annuity", rows, plan, scenarios=random_scenarios(20, 120), **settings)


def test_the_demo_has_one_digest_for_any_tiling_and_the_cpus_reserves(gpu, request, tmp_path):
    if gpu == "emulated":
        request.getfixturevalue("emulate")(with_the_cpus_powers)
    path = small_demo(tmp_path, scale=0.001)
    on_cpu, on_gpu = seriatim.value(path), seriatim.value(path, device="cuda")
    assert seriatim.value(path, device="cuda", chunk_rows=70, chunk_scenarios=11).digest == on_gpu.digest
    expected, found = (run.scenario_reserves["reserve"].to_numpy() for run in (on_cpu, on_gpu))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * np.abs(expected).max())
    assert on_gpu.digest == on_cpu.digest or gpu == "real"


def test_a_run_resumes_on_its_own_device_only(emulate, value, out, digest):
    cupy = emulate()
    assert value(device="cuda").digest == digest
    assert cupy.launches
    (out / "summary.json").unlink()
    (out / "chunks/chunk_000003.parquet").unlink()
    with pytest.raises(InputError, match="holds a run that differs in the device"):
        value()
    run = value(device="cuda")
    assert (run.digest, run.chunks) == (digest, {"total": CHUNKS, "computed": 1, "reused": CHUNKS - 1})
    assert seriatim.open_run(out).manifest.device == "cuda"
    assert all(chunk.platform.endswith("; Emulated GPU; NVRTC 13.5") for chunk in run.manifest.chunks)
    assert value(overwrite=True).chunks["reused"] == 0


def test_a_filed_run_verifies_on_a_cpu_and_bit_for_bit_on_its_own_gpu(emulate, out):
    cupy = emulate(with_rounding_errors)
    filed = {"variable_annuity": {"additional_standard_projection_amount": 0}}
    valuation = annuities(segments=filed, statutory=True)
    keys = {"mortality_margin": False, "fund_expense": 0, "gmdb": False, "gmab": True, "surrender_charge": 0}
    run = seriatim.value(
        valuation.replace(plans={"plan": valuation.plans["plan"] | keys}), out, device="cuda"
    )
    assert run.statutory_reserve > 0
    assert seriatim.verify(out, recompute=True, device="cuda").largest_gap == 0
    cupy.launches.clear()
    assert 0 < seriatim.verify(out, recompute=True).largest_gap < 1e-12
    assert not cupy.launches


def test_analyses_project_on_the_device(emulate):
    cupy, run = emulate(), seriatim.value(annuities())
    for analysis in (
        lambda **device: seriatim.sensitivities(run, {"up": Shock("lapse_rate", times=2)}, **device).table,
        lambda **device: seriatim.greeks(run, ["equity"], **device),
    ):
        expected = analysis()
        assert not cupy.launches
        assert analysis(device="cuda").equals(expected)
        assert cupy.launches
        cupy.launches.clear()


def test_whatever_projects_on_a_cluster_takes_a_device():
    functions = [each for name in seriatim.__all__ if inspect.isfunction(each := getattr(seriatim, name))]
    parameters = [inspect.signature(each).parameters for each in functions]
    projecting = [each for each in parameters if {"workers", "progress"} <= each.keys()]
    assert len(projecting) > 12
    assert all(each["device"].default == "cpu" for each in projecting)


@pytest.mark.parametrize("fault", ["return a * b * 1.000001;", "return a * b / 0.0;"])
def test_a_device_that_disagrees_with_the_cpu_stops_the_run(emulate, out, fault):
    emulate(lambda source: source.replace("return a * b;", fault))
    with pytest.raises(
        RunError, match="the GPU does not agree with the CPU on a sample of product variable_"
    ):
        seriatim.value(annuities(), out, device="cuda")
    assert not list(out.glob("chunks/*"))


def overflowing(policy, month, state):
    state.expenses = state.policies * 1e15 * (policy.face_amount == 1717)


@pytest.mark.parametrize("row", [96, 97])  # Only the first of these is in the sample.
def test_a_policy_that_cannot_be_summed_is_named(gpu, row):
    product = seriatim.Product(
        name="overflowing", standard="pv", policy=seriatim.InsuredPolicy, monthly=[overflowing]
    )
    rows = [{"face_amount": 1717.0 + each - row} for each in range(1, 101)]
    plan = {"lapse_rate": None, "premium": None}
    with pytest.raises(RunError, match=f"policy P{row} of product overflowing"):
        seriatim.value(one_plan(product, rows, plan, scenarios=scenario_frame(60, ust_1y=0)), device="cuda")


def test_too_little_device_memory_is_explained(emulate):
    emulate(memory=100_000)
    with pytest.raises(RunError, match=r"the GPU has too little free memory .* give chunks fewer rows"):
        seriatim.value(annuities(), device="cuda")


def no_device(device):
    raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"driverGetVersion": lambda: 0}, "has no NVIDIA driver"),
        (
            {"driverGetVersion": lambda: 12040},
            "driver for CUDA 12, but CuPy needs CUDA 13. Update the driver",
        ),
        ({"getDeviceProperties": no_device}, "has no GPU that device cuda can use .cudaErrorNoDevice"),
        (
            {"getDeviceProperties": lambda _: {"name": b"V100", "major": 7, "minor": 0}},
            "V100, which is too old",
        ),
    ],
)
def test_an_unfit_machine_is_refused_before_any_work(emulate, out, changes, message):
    vars(emulate().cuda.runtime).update(changes)
    with pytest.raises(InputError, match=message):
        seriatim.value("no such file.toml", out, device="cuda")
    assert not out.exists()


def test_a_missing_extra_and_an_unknown_device_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match="Install seriatim with its cuda extra"):
        seriatim.value(annuities(), device="cuda")
    with pytest.raises(InputError, match="device is cpu or cuda, not 'gpu'"):
        seriatim.value(annuities(), device="gpu")


def test_the_command_gives_status_2_without_a_gpu(monkeypatch, valuation, out):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_command("value", valuation, "--out", out, "--device", "cuda")
    assert done.returncode == 2
    assert "device cuda" in done.stderr and "Traceback" not in done.stderr
    assert not out.exists()


def test_workers_without_a_gpu_are_left_out(emulate, monkeypatch, value, out, digest, events):
    emulate()
    equipped = {0}
    monkeypatch.setattr(
        passes, "check_device", lambda _: None if get_worker().name in equipped else "has no NVIDIA driver."
    )
    with local_cluster(workers=2) as cluster:
        assert value(scheduler=cluster, device="cuda").digest == digest
        assert {each.worker for each in events.named("chunk computed")} == {cluster.workers[0].address}
        equipped.clear()
        before = contents(out)
        with pytest.raises(InputError, match=r"Worker \S+ has no NVIDIA driver"):
            value(scheduler=cluster, device="cuda", overwrite=True, chunk_rows=7)
        assert contents(out) == before
