"""Excel workbooks."""

import re
import zipfile
from collections.abc import Iterator
from typing import Any

from ncf_jax.errors import DataError
from ncf_jax.readers import limits
from ncf_jax.readers.archives import members, unpacking
from ncf_jax.readers.table import EmptyError, File, Format, ReadRequest, Row, Table, cell_text, shown
from ncf_jax.readers.tolerant.header import find_layout, first_rows_of, header_score

# Excel keeps 15 digits of a number.
_EXACT_BELOW = 1e15


def is_workbook(archive: File) -> bool:
    return "xl/workbook.xml" in members(archive)


def table(file: File, request: ReadRequest) -> Table:
    sheets = _load(file, request.config.sheet)
    heads = {name: first_rows_of(_records(cells)) for name, cells in sheets.items()}
    sheet, *others = _data_sheets(file.name, heads, request)
    if request.key:
        sheet = max([sheet, *others], key=lambda name: len(sheets[name]))
    elif others:
        raise DataError(
            f"{file.name}: more than one sheet could hold the data: {', '.join(map(shown, [sheet, *others]))}. "
            "Choose one with --sheet."
        )
    layout = find_layout(f"{file.name}, sheet {shown(sheet)}", "row", heads[sheet], request)
    description = f"sheet {shown(sheet)} of a workbook"
    return layout.table(lambda: _records(sheets[sheet]), format=Format.WORKBOOK, description=description)


def _records(sheet: list[list[Any]]) -> Iterator[Row]:
    for number, cells in enumerate(sheet, 1):
        yield number, [cell_text(cell, _EXACT_BELOW) for cell in cells]


def _load(file: File, only: str | None) -> dict[str, list[list[Any]]]:
    from python_calamine import CalamineError, CalamineWorkbook

    _check(file)
    try:
        with file.path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
            names = book.sheet_names
            wanted = [name for name in names if only is None or name.casefold() == only.casefold()]
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in wanted
            }
    except CalamineError as error:
        raise DataError(f"{file.name} is a damaged workbook ({error}). Save it again, or as CSV.") from error
    if only is not None and not sheets:
        raise DataError(
            f"{file.name} has no sheet {shown(only)}. Give --sheet one of {', '.join(map(shown, names))}."
        )
    return sheets


def _data_sheets(file: str, heads: dict[str, list[Row]], request: ReadRequest) -> list[str]:
    """The sheets with a usual header or, without any such, those with two columns."""
    named = [name for name, rows in heads.items() if any(header_score(row, request) >= 2 for _, row in rows)]
    wide = [sheet for sheet, rows in heads.items() if any(sum(map(bool, row)) >= 2 for _, row in rows)]
    found = named or wide or [sheet for sheet, rows in heads.items() if rows]
    if not found:
        raise EmptyError(file)
    return found


def _check(file: File) -> None:
    """Calamine holds a sheet as a full rectangle, so one far-off cell could take all memory."""
    with unpacking(file.name), zipfile.ZipFile(file.path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        limits.check_unpacked(file.name, file.path.stat().st_size, unpacked)
        cells = 0
        for member in archive.infolist():
            last_row, last_column, rest = 0, 0, b""
            with archive.open(member) as stream:
                while block := stream.read(1 << 22):
                    if places := re.findall(rb"""\sr=["']([A-Za-z]{1,9})(\d{1,12})""", rest + block):
                        letters, rows = map(set, zip(*places, strict=True))
                        last_row = max(last_row, *map(int, rows))
                        last_column = max(last_column, *map(_column_number, letters))
                    rest = block[-32:]
            cells += last_row * last_column
    if cells > limits.SHEET_CELLS:
        raise DataError(
            f"{file.name} spans {cells:,} cells, and the limit is {limits.SHEET_CELLS:,}. "
            "Delete any cells far from the table, or save the sheet as CSV."
        )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters.upper())))
