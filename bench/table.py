"""What a scenario reports, as Markdown."""

from dataclasses import dataclass, field

Figures = dict[str, float]
Rows = dict[str, Figures]


@dataclass
class Table:
    caption: str
    rows: Rows
    # Promises that were broken. The table is still worth reading, but the command fails.
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        fullest_first = sorted(self.rows.values(), key=len, reverse=True)
        columns = list(dict.fromkeys(column for row in fullest_first for column in row))
        lines = [["", *columns], ["---", *("---:" for _ in columns)]]
        cells = [_column([row.get(column) for row in self.rows.values()]) for column in columns]
        lines += map(list, zip(self.rows, *cells, strict=True))
        return f"{self.caption}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_ratios(rows: Rows, baseline: str) -> Rows:
    """Sets each row's first figure against the baseline's, if that ran."""
    if baseline not in rows:
        return rows
    column, base = next(iter(rows[baseline].items()))
    return {
        name: {column: row[column], "Ratio": row[column] / base} | row for name, row in rows.items()
    }


def _column(values: list[float | None]) -> list[str]:
    """Counts are whole; measurements get about three digits."""
    counts = all(value == round(value) for value in values if value is not None)

    def cell(value: float) -> str:
        decimals = 0 if counts or abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
        return f"{value:,.{decimals}f}"

    return ["" if value is None else cell(value) for value in values]
