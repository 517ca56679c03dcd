"""Which column of a feature table holds the ids, and what kind of feature each of the others is."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from ncf_jax.config.data import KINDS
from ncf_jax.data.features import DISCRETE, Column
from ncf_jax.errors import DataError, warn
from ncf_jax.readers.features import cells
from ncf_jax.readers.features.words import UNSPACED
from ncf_jax.readers.table import Table, shown
from ncf_jax.readers.tolerant.literals import CURRENCY_CODE, decimal_mark, is_number, parse_number
from ncf_jax.readers.tolerant.names import TITLE, called, id_columns, plain

ID = "id"
# A column is judged by its first distinct cells, counted over the whole table.
SURVEYED = 1000
MOST_CODES = 32
_CODE_NAME = re.compile(
    r"(?i:(^|[\W_])(token|id|code|no|nr|zip|zipcode|postcode|sku|ean|upc|gtin|isbn|barcode)\d*\.?)$"
    r"|[a-z](I[dD]|No|Nr|Code)$"
)
_VECTOR_NAME = re.compile(r"(?i)(^|[\W_])(vec|vectors?|emb|embeddings?|float_seq)$")
_WORD = re.compile(r"[^\W\d]{2}")
# Blanks between digits that do not group thousands.
_SEVERAL_NUMBERS = re.compile(r"\d +(\d\d?\b|\d{4})|\d{4} +\d")


def name_and_kind(entry: str) -> tuple[str, str | None]:
    name, colon, kind = entry.rpartition(":")
    return (name, kind) if colon and kind in KINDS else (entry, None)


def id_position(table: Table, names: Sequence[str], key: str, known_as: str | None) -> int:
    """The column with the name that the ids have elsewhere, or the one with a usual name, or the first."""
    if known_as and not known_as.isdigit() and (found := called(known_as, names)):
        return found[0]
    usual = [column for column, name in enumerate(names) if id_columns(key, [name])]
    distinct = [place for place in usual if len({row[place] for row in table.sample}) == len(table.sample)]
    if len(distinct) > 1:
        raise DataError(
            f"{table.name}: the {key} ids could be in {' or '.join(shown(names[place]) for place in distinct)}. "
            "Say which with --feature-kinds NAME:id."
        )
    return (distinct or id_columns(key, names) or [0])[0]


def column_of(table: Table, name: str, kind: str | None, seen: Counter[str], ids: int) -> Column | str:
    """How a column is used, or why it is not. `seen` counts its first distinct cells, none of them missing."""
    if not seen:
        return "it is empty"
    if kind is None and list(seen.values()) == [ids]:
        return "it is the same in every row"
    if kind is None and sum(map(cells.is_dictionary, seen)) > len(seen) / 2:
        return (
            "it holds dictionaries. Give each key a column of its own, with 0 where a weight is absent, as "
            "pandas.DataFrame(dictionaries).fillna(0) does"
        )
    if (kind := kind or _numeric_kind(table, name, seen)) not in (None, "tags"):
        return Column(name, kind)
    return discrete(name, seen, is_tags=bool(kind))


def discrete(name: str, seen: Collection[str], is_tags: bool = False) -> Column:
    """As tags if the cells hold lists, and otherwise as categories."""
    if name.endswith(":token_seq"):  # RecBole's typed header
        return Column(name, "tags", " ")
    if _has_lists(seen):
        return Column(name, "tags")
    text = "".join(seen)
    separators = ",;" + " " * text.replace(" ", "").isdigit()
    if is_tags:
        return Column(name, "tags", max("|" + separators, key=text.count))
    if separator := cells.list_separator(seen, separators):
        return Column(name, "tags", separator)
    return Column(name, "category")


def is_free_text(column: Column, seen: Counter[str]) -> bool:
    """Titles are free text even where some have a bar or brackets."""
    lists = sum(column.separator in cell or cells.is_list(cell) for cell in seen)
    is_text = column.kind == "category" or (column.kind == "tags" and lists < len(seen) / 2)
    return is_text and sum(count == 1 for count in seen.values()) > 0.9 * seen.total()


def has_words(column: Column, seen: Counter[str]) -> bool:
    """Whether it is a title or a description, by its name or by cells that are neither ids nor addresses."""
    if column.kind not in DISCRETE:
        return False
    if TITLE.fullmatch(plain(column.name)):
        return any(map(_WORD.search, seen))
    phrases = sum(bool(" " in cell or UNSPACED.search(cell)) for cell in seen)
    return is_free_text(column, seen) and phrases > len(seen) / 2


def _has_lists(seen: Collection[str]) -> bool:
    return sum("|" in cell or cells.is_list(cell) for cell in seen) > len(seen) / 100


def _numeric_kind(table: Table, name: str, seen: Counter[str]) -> str | None:
    """The kind of a column of numbers, dates or vectors. That of any other column is None."""
    if name.endswith(":token_seq"):
        return None
    mark, _ = decimal_mark(seen, table.separator == ";")
    numbers = {cell: None if _SEVERAL_NUMBERS.search(cell) else parse_number(cell, mark) for cell in seen}
    words = [cell for cell, number in numbers.items() if number is None]
    is_code = _CODE_NAME.search(name) or any(re.fullmatch(r"0\d+", cell) for cell in seen)
    if not words:
        if len(codes := {found[0].strip() for cell in seen if (found := re.search(CURRENCY_CODE, cell))}) > 1:
            warn(
                f"{table.name}: {shown(name)} mixes {' and '.join(sorted(codes))}. Convert them to one currency."
            )
        are_few = 2 < len(seen) <= min(MOST_CODES, seen.total() / 10)
        are_whole = all(number is not None and number % 1 == 0 for number in numbers.values())
        is_flag = len(set(numbers.values())) == 1  # as a number, a blank would count as that one value
        return "category" if is_code or is_flag or (are_few and are_whole) else "number"
    if not (undated := [cell for cell in seen if not cells.day(cell)]):
        return "date"
    if are_vectors(name, list(seen)[:20]):
        return "vector"
    for noun, odd in (("number", words), ("date", undated)):
        # Cells without a word, such as `1;2` or `85A`, may show a column of tags or codes, so fewer are allowed.
        are_few = len(odd) <= len(seen) / 3 if all(map(_WORD.search, odd)) else len(odd) < len(seen) / 10
        if are_few and not is_code and not _has_lists(seen):
            warn(
                f"{table.name}: {shown(name)} is not read as {noun}s, because of {shown(odd[0])}. If that stands "
                f"for no {noun}, leave such cells empty. Otherwise confirm with --feature-kinds "
                f"{shlex.quote(name)}:category."
            )
            return "category"
    return None


def are_vectors(name: str, some: list[str]) -> bool:
    """A damaged component should be reported, and not change the kind."""
    lists = list(map(cells.components, some))
    numbers = [part for parts in lists for part in parts if is_number(part)]
    if min(map(len, lists), default=0) < 2 or len(numbers) <= 0.8 * sum(map(len, lists)):
        return False
    if not all(number.lstrip("-").isdigit() for number in numbers) or _VECTOR_NAME.search(name):
        return True
    # Whole numbers may be tags, but lists of tags differ in length, or name nothing twice.
    repeat = sum(len(set(parts)) < len(parts) for parts in lists) > len(lists) / 2
    return len(set(map(len, lists))) == 1 and (repeat or set(numbers) == {"0", "1"})
