"""The usual names of columns."""

import re
from collections.abc import Sequence

ROLES = ("user", "item", "time", "value")
TITLE = re.compile(r"(item|product|movie|book|artist|track|song|display|primary)?(title|name)|description")

_USERS = "user customer member visitor reviewer client account buyer shopper viewer listener reader player"
_ITEMS = (
    "item product movie article artist track song book video film game anime news business venue place poi "
    "recipe content app course post ad listing sku"
)
_EVENTS = (
    "event order purchase invoice review rating rated transaction click visit view interaction created "
    "creation log action play played watched viewed purchased ordered clicked checkin"
)


def _joined(stems: str, endings: str) -> set[str]:
    return {stem + ending for stem in stems.split() for ending in endings.split()}


def _ids(stems: str) -> set[str]:
    return _joined(stems, "id ids idx index key no nr number code uuid") | _joined("id", stems)


# For each role, names from the surest to the least sure. Two columns in the best rank present are ambiguous.
_RANKS: dict[str, list[set[str]]] = {
    "user": [
        _ids(f"{_USERS} cust person") | {"uid"},
        {*_USERS.split(), "users", "customers", "userpseudoid"},
        _joined(_USERS, "name") | {"u"},
        _ids("session playlist") | {"session"},
    ],
    "item": [
        _ids(_ITEMS) | {"iid", "asin", "isbn", "sku", "stockcode"},
        {*_ITEMS.split(), "items", "products", "parentasin"},
        _joined(_ITEMS, "name title description") | {"title", "i"},
    ],
    "time": [
        {"timestamp", "ts", "unixtime", "unixtimestamp", "unixreviewtime", "epoch", "datetime"}
        | _joined("timestamp time ts epoch", "ms s utc"),
        {"time", "date", "tdat"} | _joined(_EVENTS, "timestamp ts time date datetime at on"),
    ],
    "value": [
        {
            "rating",
            "ratings",
            "label",
            "overall",
            "stars",
            "starrating",
            "click",
            "clicked",
            "isclick",
            "liked",
        }
        | _joined("user book movie item product review", "rating"),
        {"score", "value", "weight", "target", "relevance", "preference", "purchased", "like"},
        {"count", "counts", "plays", "playcount", "listencount", "quantity", "qty", "clicks", "views"},
    ],
}


def plain(name: str) -> str:
    """Lower-case letters and digits only, without the type that RecBole puts after a colon."""
    return re.sub(r"[\W_]+", "", re.sub(r":(token|float)(_seq)?\s*$", "", name).casefold())


def named_for(role: str, header: Sequence[str]) -> list[int]:
    """The columns with the surest names for a role."""
    names = [plain(name) for name in header]
    for rank in _RANKS[role]:
        if found := [column for column, name in enumerate(names) if name in rank]:
            return found
    return []


def id_columns(role: str, header: Sequence[str]) -> list[int]:
    """The columns that could hold the ids in a table with one row for each item, or for each user."""
    others = ["" if TITLE.fullmatch(plain(name)) else name for name in header]
    return named_for(role, others) or called("id", others)


def called(name: str, header: Sequence[str]) -> list[int]:
    """The columns with exactly that name or, failing that, with nearly that name."""
    exact = [column for column, each in enumerate(header) if each == name]
    return exact or [column for column, each in enumerate(header) if plain(each) == plain(name) != ""]
