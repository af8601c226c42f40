"""Concurrency and the Dask cluster. Nothing here knows of policies or claims."""
