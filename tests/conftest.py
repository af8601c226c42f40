import os

# Dask's profiler can deadlock a process on Python 3.11, and the tests start many clusters of their own.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
