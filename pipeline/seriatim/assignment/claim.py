"""A claim, as far as assignment needs to know it."""

import json
from datetime import date, datetime
from typing import Any, NamedTuple, Self


class Claim(NamedTuple):
    """Skills and the catastrophe are in lower case; a time that had a zone is in UTC."""

    claim_id: str
    loss_state: str
    reported_at: datetime
    severity: int = 0
    estimate: float | None = None
    required_skills: tuple[str, ...] = ()
    preferred_skills: tuple[str, ...] = ()
    catastrophe: str | None = None

    def urgency(self) -> tuple[int, datetime, str]:
        """The order of decision. It is total, because ids are unique."""
        return -self.severity, self.reported_at, self.claim_id

    def is_reported_by(self, day: date) -> bool:
        """Allow one day more, since the report's time zone may be ahead of the router's."""
        return (self.reported_at.date() - day).days <= 1

    def document(self) -> dict[str, Any]:
        return self._asdict() | {"reported_at": self.reported_at.isoformat()}

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        fields["reported_at"] = datetime.fromisoformat(fields["reported_at"])
        for skills in ("required_skills", "preferred_skills"):
            fields[skills] = tuple(fields[skills])
        return cls(**fields)
