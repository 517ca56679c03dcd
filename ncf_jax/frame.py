"""A small table of results that shows well in a terminal and in a notebook."""

import html
import shutil
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

ROWS_SHOWN = 30


class Frame:
    """A table of results: named columns of equal length, in plain Python lists.

    `frame["item"]` is a column, `frame[:5]` is a frame of the first rows, `len(frame)` counts the rows, and
    iterating gives each row as a dict.
    """

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self._columns = {name: list(values) for name, values in columns.items()}

    @classmethod
    def joined(cls, frames: Sequence["Frame"]) -> "Frame":
        """The rows of frames with the same columns, one after another."""
        return cls({name: list(chain(*(frame[name] for frame in frames))) for name in frames[0].columns})

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._columns)

    def __getitem__(self, name: str | slice) -> Any:
        if isinstance(name, slice):
            return Frame({column: values[name] for column, values in self._columns.items()})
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
        """The table as a `pandas.DataFrame`."""
        import pandas

        return pandas.DataFrame(self._columns)

    def to_text(self, most: int | None = None, *, width: int | None = None) -> str:
        """The table as aligned text.

        Args:
            most: Show only this many rows.
            width: Columns that do not fit into this many characters continue below, beside the first again.
        """
        first, *others = (_aligned(name, values[:most]) for name, values in self._columns.items())
        blocks = [[first]]
        for column in others:
            needed = sum(len(cells[0]) + 2 for cells in blocks[-1]) + len(column[0])
            if width is not None and needed > width and len(blocks[-1]) > 1:
                blocks.append([first])
            blocks[-1].append(column)
        text = "\n\n".join(
            "\n".join("  ".join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks
        )
        return text + f"\n... {len(self):,} rows in all" * (len(first) <= len(self))

    def __repr__(self) -> str:
        return self.to_text(ROWS_SHOWN)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[Any]) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(shown(cell))}</{tag}>" for cell in cells) + "</tr>"

        rows = zip(*(values[:ROWS_SHOWN] for values in self._columns.values()), strict=True)
        more = f"<p>{len(self):,} rows in all</p>" if len(self) > ROWS_SHOWN else ""
        return f"<table>{line('th', self.columns)}{''.join(line('td', row) for row in rows)}</table>{more}"


def terminal_width() -> int:
    return shutil.get_terminal_size().columns


def _aligned(name: str, values: Sequence[Any]) -> list[str]:
    cells = [name, *map(shown, values)]
    align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
    width = max(map(len, cells))
    return [align(cell, width) for cell in cells]


def shown(value: Any) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return f"{value:.4f}"
    text = "" if value is None else str(value)
    # An id must not be able to steer the terminal.
    return text if text.isprintable() else repr(text)[1:-1]
