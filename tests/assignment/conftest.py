import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
import warnings
from pathlib import Path

import pytest

from seriatim.cli import console, main

PASSWORD = "correct-horse"


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def any_ledger(request, ledger):
    return str(ledger) if request.param == "sqlite" else request.getfixturevalue("postgres")


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs a command line in `tmp_path`, and gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    # A command has its process to itself, but here it must leave pytest's signals and warnings alone.
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setattr(sys, "stderr", sys.stderr)

    def run(words, *more):
        monkeypatch.setattr(console, "_options", console.OutputOptions())
        monkeypatch.setattr(sys, "argv", ["seriatim", *words.split(), *more])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capfd.readouterr()

    return run


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    import psycopg

    name = f"ledger_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server}/{name}"


@pytest.fixture(scope="session")
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if initdb is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("PostgreSQL's server programs are not installed; .ci/packages installs them")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    # PostgreSQL refuses to run as root, and another user cannot enter pytest's own folders.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            for path in folder, Path(folder, "password"):
                shutil.chown(path, user)

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "router", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories= -c fsync=off"
        run("pg_ctl", "start", "-l", "log", "-o", options)
        try:
            yield f"postgresql://router:{PASSWORD}@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")
