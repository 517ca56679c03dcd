"""The page, and the routes by which it looks around: what is served, some users, a history and the items."""

import mimetypes
from collections.abc import Awaitable, Callable
from functools import cached_property
from importlib import resources
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from ncf_jax.config.serving import ServerConfig
from ncf_jax.data import demo
from ncf_jax.data.features import Categories
from ncf_jax.data.interactions import PARTS
from ncf_jax.data.vocabulary import UNKNOWN
from ncf_jax.frame import Frame
from ncf_jax.ranking.lists import Rows
from ncf_jax.runs.loading import RunInfo
from ncf_jax.server.answers import Answers, Json, UnknownIdError
from ncf_jax.server.messages import MOST_EVENTS, ShortText
from ncf_jax.serving.categories import Catalogue
from ncf_jax.serving.rules import Rules

MOST_FOUND, MOST_VALUES, MOST_WORDS = 100, 200, 8
_FOLDER = resources.files(__package__) / "page"
PAGE_FILES = {"/" if file.name == "index.html" else f"/page/{file.name}": file for file in _FOLDER.iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'none'",
    "Cache-Control": "no-cache",
}


class ServedModel(BaseModel):
    run: str = Field(description="The name of the run's folder")
    run_id: str | None
    users: int
    items: int
    eligible: int = Field(description="The items that --allow and --block leave")
    max_k: int
    event_types: list[str]
    targets: list[str] = Field(description="The event types that are predicted, unless all are")
    features: dict[str, list[str]] = Field(description="The most common values of those that group items")


class SampledUsers(BaseModel):
    users: list[str]
    run: str


class StoredEvent(BaseModel):
    item: str
    time: float | None = Field(default=None, description="Unix seconds")
    event: str | None = None
    value: float | None = None
    title: str | None = None


class HistoryAnswer(BaseModel):
    history: list[StoredEvent] = Field(description="The latest events, oldest first")
    total: int = Field(description="All of the user's events")
    run: str


class ItemQuery(BaseModel, extra="forbid"):
    search: str = Field(default="", max_length=1024, description="Words of the title or the id")
    item: list[ShortText] = Field(default=[], max_length=MOST_FOUND, description="Ids, in place of a search")
    k: int = Field(default=10, ge=1, le=MOST_FOUND)


class FoundItem(BaseModel):
    item: str
    title: str | None
    features: dict[str, list[str]]
    eligible: bool


class FoundItems(BaseModel):
    items: list[FoundItem]
    total: int = Field(description="All that match")
    run: str


class Directory:
    """Finds the users and items of one model with its rules. Each index is built when it is first needed."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._split = rules, rules.model.split

    @cached_property
    def summary(self) -> Json:
        def most_common(column: Categories) -> list[str]:
            counts = np.bincount(column.of_items.items)
            rows = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_VALUES)]
            return column.names.ids(rows)

        return {
            "users": len(self._split.users),
            "items": len(self._split.items),
            "eligible": int(self._rules.eligible.sum()),
            "event_types": list(self._split.event_types),
            "targets": list(self._split.task.targets),
            "features": {name: most_common(column) for name, column in self._features.items()},
        }

    def sample_users(self, count: int) -> Json:
        rows = np.random.default_rng().choice(
            self._trained_users, min(count, len(self._trained_users)), False
        )
        return {"users": self._split.users.ids(rows)}

    def history(self, user: str) -> Json:
        split, titles = self._split, self._rules.titles
        if UNKNOWN in (rows := split.users.rows([user])):
            raise UnknownIdError(f"The model does not know the user {user!r}.")
        stored = split.events(*PARTS, users=rows)
        events = stored.latest(MOST_EVENTS)
        columns: Json = {"item": split.items.ids(events.items)}
        if events.times is not None and split.has_dates:
            columns["time"] = (events.times / 1e6).tolist()
        if events.types is not None:
            columns["event"] = [split.event_types[row] if row >= 0 else None for row in events.types.tolist()]
        if events.values is not None:  # through text, or a float32 would show a long tail of digits
            columns["value"] = map(float, events.values.astype(str))
        if titles is not None:
            columns["title"] = map(titles.get, columns["item"])
        return {"history": list(Frame(columns)), "total": len(stored)}

    def find_items(self, query: ItemQuery) -> Json:
        rows = self._split.items.rows(query.item) if query.item else self._search(query.search)
        rows = rows[rows != UNKNOWN]
        return {"items": list(map(self._describe, rows[: len(query.item) or query.k])), "total": len(rows)}

    def _search(self, text: str) -> Rows:
        """The items with all the words: the very id first, then those with more whole words, then the popular."""
        words = _fold(pa.array(text.split()[:MOST_WORDS], pa.string())).to_pylist()
        rows, texts = np.arange(len(self._texts)), self._texts
        for word in words:
            is_match = pc.match_substring(texts, word.strip())
            rows, texts = rows[np.asarray(is_match)], texts.filter(is_match)
        whole = sum(
            (np.asarray(pc.match_substring(texts, f" {word} ")) for word in words), np.zeros(len(rows))
        )
        is_named = rows == self._split.items.rows([text.strip()])
        return rows[np.lexsort((-self._rules.model.popularity.counts[rows], -whole, ~is_named))]

    def _describe(self, row: int) -> Json:
        item, rows = self._split.items[row], np.array([row])
        features = {
            name: names.ids(pairs.of_users(rows).items) for name, (pairs, names) in self._features.items()
        }
        title = (self._rules.titles or {}).get(item)
        return {
            "item": item,
            "title": title,
            "features": features,
            "eligible": bool(self._rules.eligible[row]),
        }

    @cached_property
    def _features(self) -> dict[str, Categories]:
        """Without those whose values mostly belong to one item, such as the title."""
        catalogue = self._rules.catalogue
        columns = {name: catalogue.column(name, "--where") for name in catalogue.read_all()}
        return {
            name: column
            for name, column in columns.items()
            if 0 < 2 * len(column.names) <= len(column.of_items)
        }

    @cached_property
    def _texts(self) -> pa.Array:
        titles = self._rules.titles or {}
        return _fold(
            pa.array((f" {titles.get(item, '')} {item} " for item in self._split.items), pa.large_string())
        )

    @cached_property
    def _trained_users(self) -> Rows:
        return np.flatnonzero(self._split.train.counts())


def _fold(texts: pa.Array) -> pa.Array:
    """In lower case, without accents, and with spaces for punctuation."""
    plain = pc.replace_substring_regex(pc.utf8_normalize(pc.utf8_lower(texts), "NFKD"), r"\pM", "")
    return pc.replace_substring_regex(plain, r"\pP", " ")


def router(
    answer: Callable[[Callable[[Answers, Any], Json], Any], Awaitable[Json]], config: ServerConfig
) -> APIRouter:
    """`answer(method, query)` calls the method in a thread, with what is being served."""
    routes, directories = APIRouter(prefix="/v1"), WeakKeyDictionary[Answers, Directory]()

    async def look_up(method: Callable[[Directory, Any], Json], query: Any) -> Json:
        def call(answers: Answers, query: Any) -> Json:
            found = method(directories.setdefault(answers, Directory(answers.rules)), query)
            return found | {"run": answers.name, "run_id": answers.run.id}

        return await answer(call, query)

    @routes.get("/model", response_model=ServedModel)
    async def model() -> Json:
        """What is being served, and what a request may name."""
        return await look_up(lambda directory, _: directory.summary | {"max_k": config.max_k}, None)

    @routes.get("/users", response_model=SampledUsers)
    async def users(sample: Annotated[int, Query(ge=1, le=MOST_FOUND)] = 5) -> Json:
        """Some users with a history, at random."""
        return await look_up(Directory.sample_users, sample)

    @routes.get("/users/{id:path}/history", response_model=HistoryAnswer, response_model_exclude_unset=True)
    async def history(id: ShortText) -> Json:
        """What the run has stored for a user."""
        return await look_up(Directory.history, id)

    @routes.get("/items", response_model=FoundItems)
    async def items(query: Annotated[ItemQuery, Query()]) -> Json:
        """Items with their titles and features."""
        return await look_up(Directory.find_items, query)

    return routes


async def _page_file(request: Request) -> Response:
    file = PAGE_FILES[request.scope["route"].path]
    return Response(file.read_bytes(), headers=_PAGE_HEADERS, media_type=mimetypes.guess_type(file.name)[0])


page = APIRouter(include_in_schema=False)
for _path in PAGE_FILES:
    page.add_api_route(_path, _page_file)


def with_demo_catalogue(rules: Rules, run: RunInfo) -> Rules:
    """The generated shop has titles and categories, unless files give it others."""
    split = rules.model.split
    if (run.source, len(split.users), len(split.items)) != (demo.SOURCE, demo.USERS, demo.ITEMS):
        return rules
    table = demo.item_table()
    titles = dict(zip(table["item"].to_pylist(), table["title"].to_pylist(), strict=True))
    catalogue = Catalogue(split, 0, table.drop_columns("title"), None)
    catalogue.read_all()
    return rules._replace(
        titles=rules.titles or titles, catalogue=rules.catalogue if rules.catalogue.read_all() else catalogue
    )
