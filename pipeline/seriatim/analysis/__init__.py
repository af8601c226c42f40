"""Questions about a run: its tail, traces, contributions, sensitivities, walks and checks; and quick mode."""
