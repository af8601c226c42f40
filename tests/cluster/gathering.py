"""Apart from its test, so that workers can import it."""

import threading

THREADS = 1000
_all_running = threading.Barrier(THREADS)


class Gathering:
    """A job whose tasks finish only if all of them run at once."""

    def obstacle(self):
        return None

    def __call__(self, task):
        _all_running.wait(120)
        return task
