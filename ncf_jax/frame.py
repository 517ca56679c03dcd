"""A small table of results that shows well in a terminal and in a notebook."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

ROWS_SHOWN = 30


class Frame:
    """Named columns of equal length: `frame["item"]` is a column, and iterating gives each row as a dict."""

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self._columns = {name: list(values) for name, values in columns.items()}

    @classmethod
    def joined(cls, frames: Sequence["Frame"]) -> "Frame":
        return cls({name: [value for frame in frames for value in frame[name]] for name in frames[0].columns})

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __getitem__(self, name: str | slice) -> Any:
        if isinstance(name, slice):
            return Frame({each: values[name] for each, values in self._columns.items()})
        if name not in self._columns:
            raise KeyError(f"There is no column {name!r}. The columns are {', '.join(self._columns)}.")
        return self._columns[name]

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (
            dict(zip(self._columns, row, strict=True)) for row in zip(*self._columns.values(), strict=True)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and self._columns == other._columns

    def to_dict(self) -> dict[str, list[Any]]:
        """The columns, as `polars.DataFrame` and `pyarrow.table` take them."""
        return dict(self._columns)

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self._columns)

    def to_text(self, most: int | None = None) -> str:
        columns = []
        for name, values in self._columns.items():
            cells = [name, *map(_cell, values[:most])]
            align = str.ljust if any(isinstance(value, str) for value in values[:most]) else str.rjust
            width = max(map(len, cells))
            columns.append([align(cell, width) for cell in cells])
        lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
        return "\n".join(lines + [f"... {len(self):,} rows in all"] * (len(lines) <= len(self)))

    def __repr__(self) -> str:
        return self.to_text(ROWS_SHOWN)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(_cell(cell))}</{tag}>" for cell in cells) + "</tr>"

        rows = zip(*(values[:ROWS_SHOWN] for values in self._columns.values()), strict=True)
        more = f"<p>{len(self):,} rows in all</p>" if len(self) > ROWS_SHOWN else ""
        return f"<table>{line('th', self.columns)}{''.join(line('td', row) for row in rows)}</table>{more}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    text = "" if value is None else str(value)
    # An id must not be able to steer the terminal.
    return text if text.isprintable() else repr(text)[1:-1]
