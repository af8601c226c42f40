"""The compile cache only saves time: whatever state it is in, the kernel is right."""

import errno
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from seriatim.inputs.block import check_block
from seriatim.projection.model import Model
from seriatim.projection.totals import NET
from seriatim_kernels.backends.cpu import cache
from seriatim_kernels.backends.cpu.codegen import TRACED
from support import one_plan, scenario_frame


def source(answer):
    return f"def project(a, b, c, d, e, f, g, h, i, j, k, by_period, m, n):\n    by_period[0, 0] = {answer}\n"


def answer_of(kernel):
    def floats(dimensions):
        return np.zeros((1,) * dimensions)

    whole, found = np.zeros((1, 1), np.int64), floats(2)
    given = 0, 0, floats(1), whole, floats(1), floats(2), False, floats(3), 0, floats(1), whole[0]
    kernel(*given, found, whole[0], whole.astype(np.uint16))
    return found.item()


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Calling it forgets the kernels in memory, as a new process would."""
    monkeypatch.setenv("SERIATIM_CACHE_DIR", str(tmp_path / "cache"))

    def forget():
        monkeypatch.setattr(cache, "_compiled", {})
        monkeypatch.setattr(cache, "_loaded", {})

    forget()
    return forget


def flipped(entry):
    return entry[:900] + bytes([entry[900] ^ 1]) + entry[901:]


@pytest.mark.parametrize("damage", [flipped, lambda entry: entry[:-1], lambda entry: b""])
def test_a_damaged_entry_is_compiled_again_and_replaced(tmp_path, restart, damage):
    cache.compiled(source(7), TRACED)
    [entry] = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for from_disk in (False, True):
        restart()
        kernel = cache.compiled(source(7), TRACED)
        assert (answer_of(kernel), bool(kernel.stats.cache_hits)) == (7, from_disk)


def test_an_entry_under_another_kernels_name_is_not_used(tmp_path, restart):
    cache.compiled(source(1), TRACED), cache.compiled(source(2), TRACED)
    one, other = (tmp_path / "cache").iterdir()
    one.write_bytes(other.read_bytes())
    restart()
    assert [answer_of(cache.compiled(source(answer), TRACED)) for answer in (1, 2)] == [1, 2]


def test_a_full_disk_leaves_no_partial_entry(tmp_path, restart, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert answer_of(cache.compiled(source(3), TRACED)) == 3
    assert not list((tmp_path / "cache").iterdir())


def test_a_cache_that_cannot_be_opened_is_done_without(tmp_path, restart):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert answer_of(cache.compiled(source(4), TRACED)) == 4


def test_a_projection_without_the_cache_runs_no_kernel_that_was_loaded(tmp_path, restart):
    block = check_block(one_plan("factor", scenarios=scenario_frame(0, factor=0.5)), tmp_path)
    usual, cells = Model.of(block.basis, block.rates, block.scenarios), block.extracts[0].read(0, 1)
    usual.totals(cells, ["net_cashflow"])
    restart()
    usual.totals(cells, ["net_cashflow"])
    [loaded] = cache._loaded
    cache._loaded[loaded] = lambda *_: pytest.fail("the kernel from disk was run")

    on_a_worker = pickle.loads(pickle.dumps(replace(usual, use_cache=False)))
    assert on_a_worker.totals(cells, ["net_cashflow"])[NET]["factor", "net_cashflow"].floats().item() == -500
    assert not cache._compiled[loaded].stats.cache_hits
    assert on_a_worker.identity() == usual.identity()


def test_a_variable_may_be_a_number_and_later_a_vector(restart):
    later = "    value = 2.0\n    by_period[0, 0] = value\n    value = broadcast(value)\n"
    imports = "from seriatim_kernels.backends.cpu.arithmetic import broadcast\n"
    assert answer_of(cache.compiled(imports + source(0) + later, TRACED)) == 2
