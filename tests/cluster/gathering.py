"""A job that is apart from its test, so that workers can import it."""

import threading

from seriatim.runtime.worker import MemoryUse

THREADS = 1000
_all_running = threading.Barrier(THREADS)


class Gathering:
    """A job whose tasks finish only if all of them run at once."""

    name = "gather"
    memory = MemoryUse(job=1, task=1, payload=1, result=1)

    def describe(self, item):
        return f"Task {item}"

    def expected_seconds(self, item):
        return 1

    def payload(self, item):
        return item

    def preflight(self):
        return None

    def run(self, payload):
        _all_running.wait(600)
        return payload
