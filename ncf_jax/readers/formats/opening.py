"""Tells the form of a file from its content, since names mislead."""

import re

from ncf_jax.config.data import ReadConfig
from ncf_jax.errors import DataError
from ncf_jax.readers.formats import delimited, json_records, packing, typed, workbooks
from ncf_jax.readers.formats.encodings import as_text, is_json
from ncf_jax.readers.formats.table import File, Table, refuse_flags
from ncf_jax.readers.workspace import Workspace

_EXPORT = "Export the data as CSV, JSON Lines, Parquet or xlsx."
_UNREAD = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV.",
    rb"(?s).{257}ustar[\0 ]": "a tar archive. Unpack it first.",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "packed in a way that is not read here. Unpack it first.",
    rb"ARROW1\0|\x93NUMPY|\x80[\x02-\x05]": "a saved Python object. Load it and pass it to `ncf.read`.",
    rb"%%MatrixMarket": "a Matrix Market file. Load it with `scipy.io.mmread` and pass that to `ncf.read`.",
    rb"SQLite format 3|%PDF-": f"a database or a document. {_EXPORT}",
    rb"(?i)\s*<(!doctype|html|\?xml)": f"a web page or XML, as a failed download leaves. {_EXPORT}",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def table(file: File, config: ReadConfig, workspace: Workspace) -> Table:
    """The table in a file that has been unpacked."""
    start = packing.start_of(file)
    if re.match(rb"PAR1[\x15\x19]", start):
        refuse_flags(config, f"{file.name}, which is Parquet", "separator", "encoding", "layout", "sheet")
        return typed.parquet_table(file, workspace)
    if packing.is_zip(file):
        refuse_flags(config, f"{file.name}, which is a workbook", "separator", "encoding")
        if config.layout == "lists":
            refuse_flags(config, f"{file.name}, which is a workbook", "layout")
        return workbooks.table(file, config)
    for magic, what in _UNREAD.items():
        if re.match(magic, start):
            raise DataError(f"{file.name} is {what}")

    refuse_flags(config, f"{file.name}, which is not a workbook", "sheet")
    text = as_text(file, config.encoding, workspace)
    if is_json(text.path) and config.separator is None:
        refuse_flags(config, f"{file.name}, which is JSON", "layout")
        return json_records.table(text)
    return delimited.table(text, config, workspace)
