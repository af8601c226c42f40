"""Questions about a run: traces, results, sensitivities, estimates, walks, checks and the report."""
