"""A synthetic hurricane and roster, of any size: the demo's files, and the benchmarks'."""

from datetime import date, datetime, timedelta
from pathlib import Path
from random import Random

import polars as pl

from seriatim.errors import InputError
from seriatim.io.writing import Output

DAY = date(2026, 9, 4)
EVENT = "CAT-2026-41"
LOSSES = {
    "LA": 50,
    "MS": 20,
    "TX": 12,
    "AL": 8,
    "FL": 6,
    "TN": 3,
    "PR": 1,
}  # nobody is licensed in Puerto Rico
SKILLS = {"wind": 0.9, "flood": 0.6, "commercial": 0.3, "roof": 0.4, "spanish": 0.2}
SETTINGS = """\
# Where this invented carrier needs no licence. Your compliance staff must confirm the real list.
exempt_states = [{ state = "TN", starts = 2026-01-01, citation = "an example, not legal advice" }]
"""


def write_example(folder: Path, claims: int = 600, adjusters: int = 25, seed: int = 1) -> None:
    """Writes `claims.csv` and `roster/`. There is room for nearly every claim, so some wait."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Name a new one.")
    random = Random(seed)
    staff = [f"A{number:04}" for number in range(1, adjusters + 1)]
    claim_ids = [f"C{number:06}" for number in range(1, claims + 1)]
    tables: dict[str, list[dict[str, object]]] = {
        "claims": [_claim(random, claim_id) for claim_id in claim_ids],
        "roster/adjusters": [_adjuster(random, adjuster_id, claims / adjusters) for adjuster_id in staff],
        "roster/licenses": [row for adjuster_id in staff for row in _licenses(random, adjuster_id)],
        "roster/conflicts": [
            {"claim_id": claim_id, "adjuster_id": random.choice(staff)} for claim_id in claim_ids[::20]
        ],
        "roster/leave": [
            {"adjuster_id": adjuster_id, "starts": DAY - timedelta(3), "ends": DAY + timedelta(7)}
            for adjuster_id in staff[::25]
        ],
    }
    _write(folder / "roster/settings.toml", SETTINGS)
    for name, rows in tables.items():
        frame = pl.DataFrame(rows, infer_schema_length=None)
        _write(folder / f"{name}.csv", frame.write_csv(datetime_format="%Y-%m-%d %H:%M"))


def _write(path: Path, text: str) -> None:
    Output(path, "new example", signature=lambda _: False).write(lambda stream: stream.write(text.encode()))


def _claim(random: Random, claim_id: str) -> dict[str, object]:
    estimate = round(random.lognormvariate(10.2, 1.1), 2)
    peril = random.choice(["wind", "wind", "flood"])
    return {
        "claim_id": claim_id,
        "loss_state": random.choices(list(LOSSES), list(LOSSES.values()))[0],
        "reported_at": datetime(2026, 9, 1) + timedelta(minutes=random.randrange(3 * 24 * 60)),
        "severity": 1 + (estimate > 25_000) + (estimate > 100_000),
        "estimate": estimate,
        "required_skills": f"{peril}|commercial" if random.random() < 0.08 else peril,
        "preferred_skills": random.choice([None, None, "roof", "spanish", "roof|spanish"]),
        "catastrophe": EVENT if random.random() < 0.9 else None,
    }


def _adjuster(random: Random, adjuster_id: str, fair_share: float) -> dict[str, object]:
    open_claims = random.randrange(20)
    return {
        "adjuster_id": adjuster_id,
        "open_claims": open_claims,
        "capacity": open_claims + round(fair_share * random.uniform(0.7, 1.4)),
        "skills": "|".join(skill for skill, share in SKILLS.items() if random.random() < share) or "wind",
        "authority": random.choice([50_000, 100_000, 250_000, 1_000_000]),
    }


def _licenses(random: Random, adjuster_id: str) -> list[dict[str, object]]:
    held: list[tuple[str, date, str | None]] = [
        (state, DAY + timedelta(random.randrange(-40, 700)), None)
        for state in random.sample(["LA", "MS", "TX", "AL", "FL"], 3)
    ]
    if random.random() < 0.4:
        held.append(("LA", DAY + timedelta(90), EVENT))
    return [
        {"adjuster_id": adjuster_id, "state": state, "expires": expires, "catastrophe": event}
        for state, expires, event in held
    ]
