from seriatim.runtime.dask_internals import guard_profiler

# The tests start many clusters of their own, whose profilers run before any valuation does.
guard_profiler()
