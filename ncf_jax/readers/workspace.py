"""A scratch folder and a DuckDB connection that last for one reading.

No name from outside reaches a query: files are linked into the folder, and columns go by position.
"""

import glob
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ncf_jax import files
from ncf_jax.errors import StorageError

if TYPE_CHECKING:
    import duckdb

MEMORY_LIMIT = "2GB"
# Each thread has buffers of its own within that limit.
MOST_THREADS = 8


class QueryError(Exception):
    """DuckDB could not make sense of the data. The caller knows which data, and what to tell the user."""


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()
        self._connection: duckdb.DuckDBPyConnection | None = None

    def new_path(self) -> Path:
        return self.folder / str(next(self._numbers))

    def link(self, path: Path) -> Path:
        """The file under a name that DuckDB cannot take for a glob, an address or a compressed file."""
        link = self.new_path()
        try:
            link.symlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, link)
        return link

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        with self._translating():
            return self._connected().execute(sql).fetchall()

    def one(self, sql: str) -> Any:
        """The first value of the first row, or None."""
        rows = self.query(sql)
        return rows[0][0] if rows else None

    def columns(self, sql: str) -> dict[str, Any]:
        with self._translating():
            return self._connected().execute(sql).fetchnumpy()

    def types(self, relation: str) -> dict[str, str]:
        return {column: kind for column, kind, *_ in self.query(f"DESCRIBE FROM {relation}")}

    def stream(self, sql: str) -> Iterator[tuple[Any, ...]]:
        """The rows in the order of their source, a few at a time. No other query may run meanwhile."""
        with self.ordered(), self._translating():
            result = self._connected().execute(sql)
            while rows := result.fetchmany(10_000):
                yield from rows

    @contextmanager
    def ordered(self) -> Iterator[None]:
        """Makes queries keep the order of their rows, which takes more memory."""
        self.query("SET preserve_insertion_order = true")
        yield
        self.query("SET preserve_insertion_order = false")

    def number_rows(self, in_order: bool) -> None:
        """Defines `place()`, which counts the rows as they are read, on one thread, or else is always 0."""
        place = "nextval('places')" if in_order else "0::UTINYINT"
        self.query(f"{'SET threads = 1; ' * in_order}CREATE SEQUENCE places; CREATE MACRO place() AS {place}")

    def register(self, table: Any) -> str:
        """Makes an Arrow table or a dictionary of NumPy arrays readable under the name returned."""
        name = f"registered_{next(self._numbers)}"
        with self._translating():
            self._connected().register(name, table)
        return name

    def write(self, sql: str, path: Path, options: str = "") -> int:
        """Streams a query's rows to Parquet, which unlike a table takes no memory, and counts them."""
        target = f"{literal(str(path))} (FORMAT parquet, COMPRESSION lz4{options})"
        return int(self.one(f"COPY ({sql}) TO {target}"))

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connected(self) -> "duckdb.DuckDBPyConnection":
        if not self._connection:
            import duckdb

            settings: dict[str, Any] = {
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "preserve_insertion_order": False,
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": str(self.folder / "spill"),
            }
            self._connection = duckdb.connect(config=settings)
            self._connection.execute("SET TimeZone = 'UTC'")
            # Its own default respects the limits of a container or a job.
            self._connection.execute(f"SET threads = least(current_setting('threads'), {MOST_THREADS})")
            # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses even to turn it off.
            if self._connection.execute("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
                self._connection.execute("SET enable_progress_bar = false")
        return self._connection

    @contextmanager
    def _translating(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except (duckdb.Error, RuntimeError, UnicodeDecodeError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, duckdb.InterruptException) or cause == "Query interrupted":
                raise KeyboardInterrupt from None
            if "Could not write" in cause or "max_temp_directory_size" in str(error):
                raise _no_room(self.folder, cause) from error
            if isinstance(error, duckdb.OutOfMemoryException):
                raise StorageError(f"Reading ran out of memory ({cause}).") from error
            raise QueryError(cause) from error


@contextmanager
def open_workspace(beside: Path | None = None) -> Iterator[Workspace]:
    """A workspace in the system's temporary folder, or on the disk that is to hold the result."""
    parent = beside.absolute().parent if beside and str(beside.absolute()).isascii() else None
    with files.writing(beside or Path(tempfile.gettempdir())):
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{files.PARTIAL}ncf-", dir=parent))
    try:
        with closing(Workspace(folder)) as workspace:
            yield workspace
    except OSError as error:
        if error.errno in files.NO_ROOM:
            raise _no_room(folder, str(error)) from error
        raise StorageError(
            f"Reading failed ({error}). Check the disk and your rights, and try again."
        ) from error
    finally:
        files.remove(folder)


def _no_room(folder: Path, cause: str) -> StorageError:
    return StorageError(
        f"Cannot work in {folder.parent} ({cause}). Reading needs free space there of a few times the "
        "unpacked data. Free some, or choose another place with TMPDIR (with --out for `ncf prepare`)."
    )


def literal(text: str) -> str:
    """Text as SQL, for the places that take no parameter."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def parquet(path: Path, pattern: str = "") -> str:
    return f"read_parquet({literal(glob.escape(str(path)) + pattern)}, hive_partitioning = false)"


def csv_relation(path: Path, names: Iterable[str], separator: str, quote: str, options: str) -> str:
    """DuckDB's strict reading of text columns, with nothing left to its guesses."""
    types = ", ".join(f"{name}: 'VARCHAR'" for name in names)
    return (
        f"read_csv({literal(glob.escape(str(path)))}, auto_detect = false, hive_partitioning = false, "
        f"strict_mode = true, compression = 'none', delim = {literal(separator)}, quote = {literal(quote)}, "
        f"escape = {literal(quote)}, columns = {{{types}}}, {options})"
    )
