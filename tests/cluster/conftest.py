from collections import Counter

from cluster.fixtures import (  # noqa: F401
    application,
    before_chunk,
    bucket,
    digest,
    events,
    out,
    processes,
    server,
    small_disk,
    valuation,
    value,
)


def pytest_terminal_summary(terminalreporter):
    faults = Counter()
    for report in terminalreporter.getreports("passed"):
        faults.update(dict(report.user_properties).get("faults", {}))
    if faults:
        kinds = ", ".join(f"{count} {kind}" for kind, count in faults.most_common())
        terminalreporter.write_line(f"Seeded faults survived: {faults.total():,} ({kinds})")
