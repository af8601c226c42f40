"""Plan, project, reduce; the run folder and its audit."""
