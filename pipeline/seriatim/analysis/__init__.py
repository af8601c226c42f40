"""The analyses, which ask questions of a run or a valuation. Each has a module or a package of its own.

These modules hold what they share:

- `results` opens a run, and finds its in-force.
- `revaluation` finds a run's figures again under other conditions, such as those of `shocks`.
- `staging` keeps working copies of rows on disk.
- `grouping` forms the groups that a user's `by` names.
- `sampling` draws the weighted rows of quick mode and of model points.
- `charts` draws the results.
"""
