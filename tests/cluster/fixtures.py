"""Shared with the tests of the run folder."""

import logging
from collections import Counter

import pytest

import seriatim
from cluster.rig import CHUNK_ROWS, Events, Processes, write_block
from seriatim.projection.passes import Pass


@pytest.fixture(scope="session")
def digest(tmp_path_factory):
    """Of the block when nothing goes wrong, in one chunk."""
    return seriatim.value(write_block(tmp_path_factory.mktemp("undisturbed")), progress=False).digest


@pytest.fixture
def valuation(tmp_path):
    return write_block(tmp_path / "block")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def value(valuation, out):
    def value(**options):
        defaults = {"valuation": valuation, "out": out, "chunk_rows": CHUNK_ROWS, "progress": False}
        return seriatim.value(**defaults | options)

    return value


@pytest.fixture
def events():
    logger, handler = logging.getLogger("seriatim"), Events()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(level)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture
def before_chunk(monkeypatch):
    """Has workers in this process call `action(chunk index, try)` first. Gives the tries by chunk."""

    def install(action):
        tries, read = Counter(), Pass.read

        def patched(job, chunk, sent):
            tries[chunk.index] += 1
            action(chunk.index, tries[chunk.index])
            return read(job, chunk, sent)

        monkeypatch.setattr(Pass, "read", patched)
        return tries

    return install
