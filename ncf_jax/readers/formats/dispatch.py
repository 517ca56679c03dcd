"""Opens any file or frame as a `Table`. The format of a file is told from its content, since names mislead."""

import re
from typing import Any

from ncf_jax.errors import DataError
from ncf_jax.readers.archives import is_zip, start_of
from ncf_jax.readers.formats import columnar, delimited, json_records, workbooks
from ncf_jax.readers.formats.text import as_text, is_json
from ncf_jax.readers.table import File, ReadRequest, Table

_EXPORT = "Export the data as CSV, JSON Lines, Parquet or xlsx."
_UNREAD = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV.",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it first.",
    rb"7z\xbc\xaf|Rar!\x1a": "compressed in a way that is not read here. Unpack it first.",
    rb"ARROW1\0|\x93NUMPY|\x80[\x02-\x05]": "a saved Python object. Load it and pass it to `ncf.read`.",
    rb"%%MatrixMarket": "a Matrix Market file. Load it with `scipy.io.mmread` and pass that to `ncf.read`.",
    rb"SQLite format 3|%PDF-": f"a database or a document. {_EXPORT}",
    rb"(?i)\s*<(!doctype|html|\?xml)": f"a web page or XML, as a failed download leaves. {_EXPORT}",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def open_table(source: Any, request: ReadRequest) -> Table:
    """The table in a `File` that has been decompressed, or in a frame."""
    if records := json_records.by_id(source, request.key):
        return json_records.of_records("dictionary by id", "entry", lambda: enumerate(records, 1))
    if not isinstance(source, File):
        return columnar.frame_table(source, request)
    start = start_of(source)
    if re.match(rb"PAR1[\x15\x19]", start):
        return columnar.parquet_table(source, request)
    if is_zip(source):
        if not workbooks.is_workbook(source):
            raise DataError(f"{source.name} is an archive. Unpack it, and give the path of one file.")
        return workbooks.table(source, request)
    for magic, what in _UNREAD.items():
        if re.match(magic, start):
            raise DataError(f"{source.name} is {what}")
    text = as_text(source, request)
    if is_json(text.path) and request.config.separator is None:
        return json_records.table(text, request.key)
    return delimited.table(text, request)
