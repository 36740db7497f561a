"""The settings that a result records about the call that made it."""

from __future__ import annotations

from dataclasses import dataclass, field

from .selection import SelectionCriteria


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The arguments of `rv.tl.ensemble`, with `"auto"` resolved. Each has a default, since older results lack some."""

    groupby: list[str] = field(default_factory=list)
    memberships: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """By compared factor, the `obs` column that holds its labels. A factor may have none."""
    within: str | None = None
    reference: dict[str, str] = field(default_factory=dict)
    """By factor, the group that the others are compared with."""
    controlled: list[str] = field(default_factory=list)
    """The factors that had a `reference` in the run itself, as opposed to a later comparison."""
    trend_key: str | None = None
    trend_range: float | None = None
    sample_key: str | None = None
    batch_key: list[str] | None = None
    layer: str | None = None
    use_raw: bool = False
    gene_symbols: str | None = None
    scale: str | None = None
    """The scale that was inferred for the matrix."""
    n_members: int | None = None
    aggregation: str = "auto"
    criteria: SelectionCriteria = field(default_factory=SelectionCriteria)
    rng: int | None = None
    n_jobs: int | None = None
    diverged: list[int] = field(default_factory=list)
    """The indices of the members that were left out."""
    version: str | None = None
