"""A run's report: one page that needs no network, and the same tables as a workbook."""
