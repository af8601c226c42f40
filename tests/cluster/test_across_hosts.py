"""A scheduler, a client and two workers, each in a network namespace with no way out."""

import contextlib
import os
import shutil
import subprocess
import time

import pytest

import seriatim
from cluster.rig import full_only, summary_of, until, write_block

HOSTS = ("scheduler", "client", "near", "far")
ADDRESSES = {host: f"10.99.0.{number}" for number, host in enumerate(HOSTS, 1)}


class Network:
    def __init__(self):
        self.names = {host: f"seriatim-{os.getpid()}-{host}" for host in HOSTS}

    def inside(self, host):
        return ("ip", "netns", "exec", self.names[host])

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def link(self, host, state):
        """Cut at the switch, so that the host's packets vanish without an error."""
        self.ip("scheduler", f"link set to-{host} {'master switch' if state == 'restored' else 'nomaster'}")


@pytest.fixture
def network():
    network = Network()
    with contextlib.ExitStack() as stack:
        for host, name in network.names.items():
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("network namespaces need root and iproute2")
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
            device = "switch" if host == "scheduler" else "uplink"
            if host == "scheduler":
                network.ip(host, "link add switch address 02:00:00:00:00:01 type bridge")
            else:
                network.ip("scheduler", f"link add to-{host} up type veth peer name uplink netns {name}")
                network.link(host, "restored")
            network.ip(host, f"address add {ADDRESSES[host]}/24 dev {device}")
            network.ip(host, f"link set {device} up")
            network.ip(host, "link set lo up")
        yield network


@full_only
def test_links_are_cut_and_restored(network, processes, tmp_path, out):
    valuation = write_block(tmp_path / "long", 12_000)
    processes.scheduler(host=ADDRESSES["scheduler"], inside=network.inside("scheduler"))
    for host in ("near", "far"):
        processes.worker(host=ADDRESSES[host], inside=network.inside(host))
    arguments = valuation, out, "--scheduler", processes.address, "--patience", 6
    command = processes.value(*arguments, inside=network.inside("client"))

    def done_far_away():
        return sum(ADDRESSES["far"] in event["worker"] for event in command.named("chunk computed"))

    until(done_far_away)
    network.link("far", "cut")
    until(lambda: any('"warning"' in line for line in command.lines))
    time.sleep(1)
    before = done_far_away()
    network.link("far", "restored")
    until(lambda: done_far_away() > before)

    network.link("client", "cut")  # for less than its patience
    time.sleep(2)
    network.link("client", "restored")
    command.reach("chunk computed", len(command.named("chunk computed")) + 10)

    network.link("client", "cut")
    status, said = command.end()
    assert (status, said.splitlines()[0]) == (1, "The Dask scheduler has not answered for 6 s.")
    network.link("client", "restored")
    assert processes.value(*arguments, inside=network.inside("client")).end() == (0, "")
    assert summary_of(out)["chunks"]["reused"] >= len(command.named("chunk computed"))
    assert seriatim.verify(out).digest == seriatim.value(valuation, progress=False).digest
