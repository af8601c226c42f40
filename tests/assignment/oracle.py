"""The assignment rules, written out naively over plain rows. It shares no code with the product."""

import csv
from fractions import Fraction


def split(cell):
    return set((cell or "").split("|")) - {""}


def decide(claims, adjusters, licenses, conflicts, leave, exempt, day):
    """Each claim's owner or queue, in the order of decision. Dates are ISO text."""
    load = {adjuster["adjuster_id"]: int(adjuster["open_claims"]) for adjuster in adjusters}
    held = {id: [row for row in licenses if row["adjuster_id"] == id] for id in load}
    away = {row["adjuster_id"] for row in leave if row["starts"] <= day <= (row.get("ends") or "9999")}

    def qualified(adjuster, claim):
        id = adjuster["adjuster_id"]
        licensed = claim["loss_state"] in exempt or any(
            row["state"] == claim["loss_state"]
            and (row.get("starts") or "0") <= day <= (row.get("expires") or "9999")
            and row.get("catastrophe") in (None, claim.get("catastrophe"))
            for row in held[id]
        )
        return (
            licensed
            and (claim["claim_id"], id) not in conflicts
            and id not in away
            and split(claim.get("required_skills")) <= split(adjuster.get("skills"))
            and (claim.get("estimate") is None or float(adjuster["authority"]) >= float(claim["estimate"]))
        )

    decided = {}
    for claim in sorted(
        claims, key=lambda c: (-int(c.get("severity") or 0), c["reported_at"], c["claim_id"])
    ):
        able = [adjuster for adjuster in adjusters if qualified(adjuster, claim)]
        ranks = [
            (
                Fraction(load[adjuster["adjuster_id"]], int(adjuster["capacity"])),
                len(split(claim.get("preferred_skills")) - split(adjuster.get("skills"))),
                adjuster["adjuster_id"],
            )
            for adjuster in able
            if load[adjuster["adjuster_id"]] < int(adjuster["capacity"])
        ]
        if ranks:
            decided[claim["claim_id"]] = winner = min(ranks)[2]
            load[winner] += 1
        else:
            decided[claim["claim_id"]] = "at_capacity" if able else "no_eligible_adjuster"
    return decided


def decide_folder(folder, exempt, day):
    def rows(name):
        with (folder / f"{name}.csv").open() as file:
            return [{key: cell or None for key, cell in row.items()} for row in csv.DictReader(file)]

    conflicts = {(row["claim_id"], row["adjuster_id"]) for row in rows("roster/conflicts")}
    staff, licenses, leave = (rows(f"roster/{name}") for name in ("adjusters", "licenses", "leave"))
    return decide(rows("claims"), staff, licenses, conflicts, leave, exempt, day)
