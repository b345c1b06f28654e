"""What a check has to say."""

from dataclasses import dataclass, field

from apprentice.episode import Episode


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    episodes: list[Episode] = field(default_factory=list)
    """Those that show it."""


@dataclass
class Audit:
    findings: list[Finding] = field(default_factory=list)
    """Faults, any of which fails the check."""
    notes: list[str] = field(default_factory=list)
    policies: dict[str, list[Episode]] = field(default_factory=dict)
    """What each policy played, by its name."""
