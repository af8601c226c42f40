"""Shared with the tests of the run folder."""

import logging
import os
import subprocess
import uuid
from collections import Counter

import pytest

import seriatim
from cluster.rig import CHUNK_ROWS, Events, Processes, Storage, write_block
from seriatim.io import storage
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


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(scope="module")
def application():
    """The S3 server is moto's, unless a module gives another."""


@pytest.fixture(scope="module")
def server(application):
    server = Storage(application)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, setting in server.environment.items():
            patch.setenv(name, setting)
        yield server
    server.server.shutdown()


@pytest.fixture
def bucket(server):
    server.fails, server.failures = lambda method, path: False, 0
    filesystem, name = storage.resolve(url := f"s3://b{uuid.uuid4().hex}")
    filesystem.mkdir(name)
    return url
