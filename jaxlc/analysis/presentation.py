"""What fits and reports share in stating their estimates. It needs no JAX."""

from __future__ import annotations

from collections.abc import Sequence


def require_level(level: float) -> None:
    """Refuse anything but the level of a confidence interval."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as lines: names on the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
