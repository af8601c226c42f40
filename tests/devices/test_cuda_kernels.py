"""The generated CUDA: NVIDIA's compiler takes it, and it gives what the reference interpreter gives."""

import itertools
import pickle
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import seriatim
from devices.emulator import with_rounding_errors
from engine.test_interpreter import (
    assert_each_operation_is_pythons,
    paying,
    random_formulas,
    random_rows,
)
from seriatim.projection.model import Model
from seriatim.projection.own_products import checked_block
from seriatim.projection.prescribed import PrescribedModel
from seriatim_kernels.backends import NotFiniteError
from seriatim_kernels.backends.cuda import kernel
from seriatim_kernels.backends.cuda.arithmetic import OPTIONS
from seriatim_kernels.backends.cuda.codegen import write_program
from seriatim_kernels.ir import interpreter
from seriatim_kernels.ir.graph import Graph
from seriatim_kernels.products import BUILT_IN
from support import small_demo

NET = ["net_cashflow"]


@pytest.fixture
def backend(gpu, monkeypatch):
    """The back end without its own check against the CPU, which would compile a kernel for each test."""
    monkeypatch.setattr(kernel, "_require_agreement", lambda *_: None)
    return kernel.CudaBackend()


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    """The formulas, first row and detailed measures of each demo plan, and of the standard projection."""
    folder, found = tmp_path_factory.mktemp("demo"), {}
    path = small_demo(folder / "demo", scale=0.001, scenarios=3)
    for file in (path, path.with_name("statutory.toml")):
        block = checked_block(seriatim.Valuation.read(file), folder)
        model = Model.of(block.basis, block.rates, block.scenarios)
        frame = block.extracts[0].read(0, block.stats.rows)
        if prescribed := block.basis.prescribed_segments:
            model, frame = PrescribedModel.beside(model), model.in_segments(frame, prescribed)
        for policies in model.groups(frame):
            formulas, row = policies.formulas, model.rows(policies.take(np.arange(1)))
            measures = [name for name in model.measures(detail=True) if name in formulas.monthly.measures]
            found.setdefault(formulas.nodes, (formulas, row, measures))
    assert {formulas.name for formulas, _, _ in found.values()} == BUILT_IN.keys() - {"factor"}
    return list(found.values())


def with_nvrtc(source, *options):
    """Return NVIDIA's compiler, and what it made of the source. It needs no GPU."""
    nvrtc = pytest.importorskip("cupy", reason="NVRTC comes with the cuda extra.").cuda.nvrtc
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*OPTIONS, *options])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc, program


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for measure, sums in expected.items():
        assert np.array_equal(found[measure].coarse, sums.coarse), measure
        assert np.array_equal(found[measure].fine, sums.fine), measure


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("detail", [False, True])
def test_no_built_in_product_spills_registers(built_in, architecture, detail):
    for formulas, row, measures in built_in:
        program = kernel._written(pickle.dumps(formulas), row.shared, tuple(measures if detail else NET))
        nvrtc, compiled = with_nvrtc(program.source, f"-arch={architecture}", "--ptxas-options=-v")
        log = nvrtc.getProgramLog(compiled)
        assert set(re.findall(r"entry function '(\w+)'", log)) == program.rows_in_a_thread.keys()
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, formulas.name


def test_nvidias_compiler_takes_every_operation():
    nvrtc, compiled = with_nvrtc(
        write_program(random_formulas(random.Random(1), True), NET).source, "-arch=sm_90"
    )
    assert nvrtc.getCUBIN(compiled).startswith(b"\x7fELF")


def test_nvidias_compiler_takes_a_table_of_infinities():
    graph = Graph()
    paid = graph.add("element", graph.add("array", name="-inf 1.0 nan inf"), graph.add("series", name="x"))
    nvrtc, compiled = with_nvrtc(write_program(paying(graph, net_cashflow=paid), NET).source, "-arch=sm_90")
    assert np.array([-np.inf, 1, np.nan, np.inf]).tobytes() in nvrtc.getCUBIN(compiled)


def test_nvidias_compiler_rounds_a_product_before_adding_to_it():
    graph = Graph()
    x = graph.add("series", name="x")
    formulas = paying(graph, net_cashflow=graph.add("subtract", graph.add("multiply", x, x), x))
    nvrtc, compiled = with_nvrtc(write_program(formulas, NET).source, "-arch=compute_90")
    # An instruction without `.rn` may still be fused when it is assembled.
    used = set(re.findall(r"\b(?:add|sub|mul|fma)\S*\.f64", nvrtc.getPTX(compiled).decode()))
    assert used == {"add.rn.f64", "sub.rn.f64", "mul.rn.f64"}


def test_the_built_in_products_agree_with_the_interpreter(backend, built_in):
    for formulas, row, measures in built_in:
        found, expected = (each.project(formulas, row, 3, measures) for each in (backend, interpreter))
        assert found.keys() == expected.keys()
        for name, sums in expected.items():
            bound = 1e-10 * np.abs(sums.floats()).max() + 1e-9  # The interpreter takes true twelfth roots.
            np.testing.assert_allclose(found[name].floats(), sums.floats(), rtol=0, atol=bound, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_give_the_interpreters_bits(backend, monkeypatch, seed):
    scenarios, measures = [1, 2, 37][seed % 3], ["net_cashflow", "premiums"]
    formulas = random_formulas(random.Random(seed), reads_scenarios=seed % 4 > 0)
    rows = random_rows(seed, scenarios, count=11)
    expected = interpreter.project(formulas, rows, scenarios, measures)
    assert_same_bits(backend.project(formulas, rows, scenarios, measures), expected)
    monkeypatch.setattr(kernel, "BYTES_AT_ONCE", 1)  # Each launch then takes a single row.
    assert_same_bits(backend.project(formulas, rows, scenarios, measures), expected)


def test_each_operation_is_pythons(backend):
    assert_each_operation_is_pythons(backend)


def on_pairs(backend, pairs, results):
    """Return the amounts that `results` makes of a graph and two nodes, with each pair as a scenario."""
    graph, count = Graph(), len(pairs)
    amounts = results(graph, graph.add("series", name="a"), graph.add("series", name="b"))
    series = np.broadcast_to(np.array([*zip(*pairs, strict=True), [0.0] * count])[:, None], (3, 30, count))
    row = replace(random_rows(2, count, count=1), series=list(series))
    found = backend.project(paying(graph, **amounts), row, count, list(amounts))
    return {name: found[name].floats()[int(row.cover["first_month"][0])].tolist() for name in amounts}


@pytest.mark.parametrize(("operation", "sign"), [("smaller", -1), ("larger", 1)])
def test_a_limit_passes_a_nan_on_and_orders_the_zeros(backend, operation, sign):
    def results(graph, a, b):
        limit = graph.add(operation, a, b)
        inverse = graph.add("divide", graph.constant(sign), limit)
        return {
            "nan": graph.add("unequal", limit, limit),
            "won": graph.add("less", graph.constant(0), inverse),
        }

    pairs = list(itertools.product([-0.0, 0.0, np.nan], repeat=2))
    found = on_pairs(backend, pairs, results)
    assert found["nan"] == [np.isnan(pair).any() for pair in pairs]
    assert found["won"] == [sign in np.copysign(1, pair) and not np.isnan(pair).any() for pair in pairs]


def test_whole_powers_and_square_roots_are_exact_though_the_maths_library_is_not(gpu, backend, request):
    if gpu == "emulated":
        request.getfixturevalue("emulate")(with_rounding_errors)
    powers = {(3, 1): 3, (19, 2): 361, (2, 11): 2048, (-3, 5): -243, (1.5, 9): 38.443359375, (7, 0): 1}
    powers |= {(0.5, -40): 2**40, (-0.125, -3): -512, (361, 0.5): 19, (0, 3): 0, (0.1, 900): 0}
    found = on_pairs(backend, list(powers), lambda graph, a, b: {"power": graph.add("power", a, b)})
    assert found["power"] == list(powers.values())


def paid_once(amounts, reads_scenarios):
    """Return formulas and rows that pay each of these amounts in the first month, on two scenarios."""
    graph = Graph()
    paid = graph.add("input", name="face_amount")
    paid = graph.add("multiply", paid, graph.add("series", name="x")) if reads_scenarios else paid
    rows = random_rows(0, 2, count=len(amounts))
    cover = rows.cover | {
        "first_month": np.array(0.0),
        "end_month": np.array(1.0),
        "stop_month": np.array(1.0),
    }
    rows = replace(rows, cover=cover, inputs=[amounts, *rows.inputs[1:]], series=[np.ones((2, 2))] * 3)
    return paying(graph, net_cashflow=paid), rows, 2, NET


@pytest.mark.parametrize("reads_scenarios", [False, True])
def test_totals_are_exact_up_to_their_limit_and_refused_past_it(backend, monkeypatch, reads_scenarios):
    monkeypatch.setattr(kernel, "FEWEST_COLUMNS", 1)
    largest = np.nextafter(2.0**46, 0)
    cancelling = np.repeat([largest, 0.1, -largest], 9000)
    [[total, *_]] = backend.project(*paid_once(cancelling, reads_scenarios))["net_cashflow"].floats()
    assert total == pytest.approx(900, abs=1e-10)
    with pytest.raises(OverflowError, match="the most that is summed exactly"):
        backend.project(*paid_once(np.full(2**14, largest), reads_scenarios))  # Its limbs add up to 2^64.

    for amount in (np.nan, np.inf, 2.0**47, -(2.0**48)):
        with pytest.raises(NotFiniteError) as raised:
            backend.project(*paid_once(np.array([1, 1, 1, 1, amount, 1, amount]), reads_scenarios))
        assert raised.value.row == 4
