"""Ceph's S3 gateway, from Debian's radosgw, ceph-mon and ceph-osd, on loopback and with its data in memory.

No manager daemon is started, so there is no telemetry.
"""

import shutil
import socket
import uuid

import pytest
from werkzeug.exceptions import NotFound
from werkzeug.middleware.http_proxy import ProxyMiddleware

from cluster.rig import KEY, SECRET, until

SETTINGS = """
[global]
fsid = {cluster}
mon host = v2:127.0.0.1:{monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
paxos propose interval = 0.05
osd objectstore = memstore
osd pool default size = 1
osd pool default pg num = 1
osd crush chooseleaf type = 0
rgw frontends = beast endpoint=127.0.0.1:{gateway}
rgw thread pool size = 16
mon data = {folder}/mon
osd data = {folder}/osd
rgw data = {folder}
run dir = {folder}
crash dir = {folder}
log file = {folder}/$name.log
mon cluster log file = {folder}/cluster.log
"""


def start_ceph(processes):
    """Start the daemons, and return a WSGI application that passes requests on to the gateway."""
    if not all(map(shutil.which, ["radosgw", "ceph-mon", "ceph-osd"])):
        pytest.skip("it needs radosgw, ceph-mon and ceph-osd")
    folder, cluster, monitor, gateway = processes.folder, uuid.uuid4(), free_port(), free_port()
    (folder / "ceph.conf").write_text(SETTINGS.format(**locals()))
    (folder / "osd").mkdir()
    for command in [
        f"monmaptool --create --fsid {cluster} --addv a [v2:127.0.0.1:{monitor}] {folder}/monmap",
        f"ceph-mon -i a --mkfs --monmap {folder}/monmap",
        "ceph-mon -i a -f",
        "ceph-osd -i 0 --mkfs --no-mon-config",
        "ceph osd create",
        "ceph-osd -i 0 -f",
        f"radosgw-admin user create --uid test --display-name test --access-key {KEY} --secret {SECRET}",
        "radosgw -f",
    ]:
        process = processes.start(*command.split(), env={"CEPH_CONF": str(folder / "ceph.conf")})
        assert command.endswith("-f") or process.wait(120) == 0, (folder / "processes.log").read_text()
    until(lambda: is_listening(gateway))
    # The signature of a request covers its host, which must therefore stay as it is.
    proxy = ProxyMiddleware(NotFound(), {"/": {"target": f"http://127.0.0.1:{gateway}/", "host": None}})
    proxy.targets["/"] = proxy.targets.pop("//")  # Werkzeug puts a slash on each side of a prefix.
    return proxy


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
