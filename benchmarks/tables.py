"""Markdown tables, in the form of docs/reference/performance.md."""

import math
import statistics
import sys


def is_missing(value):
    return value is None or (isinstance(value, float) and math.isnan(value))


def format_cell(value):
    if is_missing(value):
        return ""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}"


class Table:
    """Columns without a value are omitted. One that names a speedup or a ratio gets a mean."""

    def __init__(self, title, key_column="Network", mean_words=("speedup", "ratio")):
        self.title, self.key_column, self.mean_words = title, key_column, mean_words
        self.rows = []

    def add_row(self, key, cells):
        cells = {column: value for column, value in cells.items() if not is_missing(value)}
        self.rows.append({self.key_column: key, **cells})
        # An interrupted run keeps its finished rows on standard error.
        progress = "; ".join(f"{column} {format_cell(value)}" for column, value in cells.items())
        print(f"{key}: {progress}", file=sys.stderr, flush=True)

    def print_markdown(self):
        widest_first = sorted(self.rows, key=len, reverse=True)
        columns = list({column: None for row in widest_first for column in row})
        if len(columns) < 2:
            return
        means = {
            column: statistics.geometric_mean(row[column] for row in self.rows if column in row)
            for column in columns[1:]
            if any(word in column.lower() for word in self.mean_words) and len(self.rows) > 1
        }
        rows = self.rows + [{self.key_column: "geometric mean", **means}] * bool(means)
        text_columns = {c for row in rows for c, value in row.items() if isinstance(value, str)}
        print(f"{self.title}\n\n| {' | '.join(columns)} |")
        print(f"|{'|'.join('---' if column in text_columns else '--:' for column in columns)}|")
        for row in rows:
            print(f"| {' | '.join(format_cell(row.get(column)) for column in columns)} |")
        print(flush=True)
