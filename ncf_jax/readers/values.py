"""What a column of ratings, counts or labels means, decided from all of it."""

from ncf_jax.readers.staging import Staging
from ncf_jax.readers.workspace import literal

_LARGEST = 3e38
_WORDS = """CASE WHEN lower(value_text) IN ('true', 't', 'yes', 'y') THEN 1
    WHEN lower(value_text) IN ('false', 'f', 'no', 'n') THEN 0 END"""
# A typographic minus and full-width digits become plain. The rest has no counterpart and is dropped: signs
# of currency and percent, and the spaces and apostrophes that group digits.
_ODD = "\u2212\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))) + "$€£¥%' \u2019\xa0\u202f"
_BARE = f"translate(value_text, {literal(_ODD)}, '-.0123456789')"


def interpret(staging: Staging) -> str | None:
    """SQL for each row's value or NULL, or None if no row has one."""
    workspace = staging.workspace
    numbers, texts, fractions = workspace.query(
        "SELECT count(value_number), count(value_text), bool_or(value_number % 1 <> 0) FROM usable"
    )[0]
    if not numbers + texts:
        return None
    sql = "value_number"
    if texts:
        sql = f"coalesce(value_number, {_WORDS}, {_number(_mark(staging, bool(fractions)))})"
    unusable = f"coalesce(abs({sql}) >= {_LARGEST}, value_text IS NOT NULL)"
    text, number = workspace.query(f"SELECT min(value_text), min(value_number) FROM usable WHERE {unusable}")[
        0
    ]
    if text is not None or number is not None:
        raise staging.error(
            "value",
            number if text is None else text,
            "is not a number that can be used. Mend it, or add --value-col none to do without values.",
        )
    return sql


def _number(mark: str) -> str:
    """SQL that reads a number with the given decimal mark, and the other mark between its thousands."""
    point, group = (".", ",") if mark == "point" else (",", ".")
    pattern = rf"[-+]?(\d*|[1-9]\d?\d?([{group}]\d\d\d)+)([{point}]\d*)?([eE][-+]?\d+)?"
    plain = f"replace(replace({_BARE}, '{group}', ''), ',', '.')"
    return f"CASE WHEN regexp_full_match({_BARE}, '{pattern}') THEN try_cast({plain} AS DOUBLE) END"


def _mark(staging: Staging, has_plain_fractions: bool) -> str:
    """The decimal mark. `1,234` and `1.234` can be read with either, so other cells must show which."""
    if staging.config.decimal != "auto":
        return staging.config.decimal
    point, comma = _number("point"), _number("comma")
    only_point, only_comma, doubtful = staging.workspace.query(f"""
        SELECT bool_or(comma IS NULL AND point IS NOT NULL), bool_or(point IS NULL AND comma IS NOT NULL),
            arg_max(value_text, (contains(value_text, ','), value_text)) FILTER (point <> comma)
        FROM (
            SELECT value_text, {point} AS point, {comma} AS comma
            FROM (SELECT DISTINCT value_text FROM usable)
        )
    """)[0]
    if only_comma:
        return "comma"
    # Where commas are decimal marks, semicolons separate the fields.
    semicolons = any("semicolons" in table.form for _, table, _ in staging.tables)
    if doubtful and not only_point and not has_plain_fractions and ("," in doubtful or semicolons):
        raise staging.error(
            "value",
            doubtful,
            "could have a decimal mark or a mark between thousands. Add --decimal point or --decimal comma.",
        )
    return "point"
