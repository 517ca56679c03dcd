"""The bodies of requests and answers, with their limits. Nothing in a request can name a file."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

MOST_BYTES, MOST_EVENTS, MOST_FEATURES, MOST_PINS, MOST_ALLOWED = 1 << 18, 1000, 16, 100, 10_000

ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
Id = Annotated[ShortText, BeforeValidator(lambda id: str(id) if type(id) is int else id, ShortText | int)]
Scalar = ShortText | float | bool
Value = Annotated[ShortText, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v, Scalar)]
Values = Annotated[
    list[Value], BeforeValidator(lambda v: v if isinstance(v, list) else [v], list[Scalar] | Scalar)
]
Factor = Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]
Factors = Annotated[dict[ShortText, Factor], Field(max_length=MOST_EVENTS)]
Count = Annotated[int, Field(ge=1, lt=10**18, strict=True)]
# No time in seconds reaches 1e11, and JavaScript's milliseconds have passed it.
Time = Annotated[
    float, Field(ge=0, lt=1e14), AfterValidator(lambda time: time / 1000 if time >= 1e11 else time)
]


def _as_texts(ids: object) -> object:
    """For a long list, where a call for each id would take much of a request's time."""
    return [str(id) if type(id) is int else id for id in ids] if isinstance(ids, list) else ids


Allowed = Annotated[
    list[ShortText], Field(max_length=MOST_ALLOWED), BeforeValidator(_as_texts, list[ShortText | int])
]


class Event(BaseModel, extra="forbid"):
    item: Id
    time: Time | None = Field(default=None, description="Unix seconds or milliseconds")
    event: ShortText | None = None


def _as_event(given: object) -> object:
    return given if isinstance(given, dict | Event) else {"item": given}


class ListQuery(BaseModel, extra="forbid"):
    user: Id | None = None
    k: Count = 10
    history: list[Annotated[Event, BeforeValidator(_as_event, Event | ShortText | int)]] = Field(
        default=[], max_length=MOST_EVENTS, description="Oldest first"
    )
    cart: list[Id] = Field(default=[], max_length=MOST_EVENTS, description="List what goes with these items")
    keep_seen: bool = False
    where: dict[ShortText, Values] = Field(default={}, max_length=MOST_FEATURES)
    cap: dict[ShortText, Count] = Field(default={}, max_length=MOST_FEATURES)
    exclude: list[Id] = Field(default=[], max_length=MOST_EVENTS)
    allow: Allowed | None = Field(default=None, description="Only these items")
    pin: list[Id] = Field(default=[], max_length=MOST_PINS, description="Items to put first")
    boost: dict[ShortText, Factors] = Field(
        default={}, max_length=MOST_FEATURES, description="Factors for the odds, by feature and value"
    )
    novelty: float = Field(default=0, ge=0, le=1, strict=True, description="1 goes far into the long tail")
    explain: bool = False
    refit_users: bool = False


class SimilarQuery(BaseModel, extra="forbid"):
    item: Id
    k: Count = 10
    where: dict[ShortText, Values] = Field(default={}, max_length=MOST_FEATURES)
    exclude: list[Id] = Field(default=[], max_length=MOST_EVENTS)


class Item(BaseModel):
    item: str
    score: float | None
    title: str | None = None
    reason: str | None = None
    because_of: str | None = None


class Items(BaseModel):
    id: str = Field(description="Of this answer, as --log-lists records it")
    items: list[Item]
    source: str = Field(description="model, history, cart or popular")
    run: str = Field(description="The name of the run's folder")
    warnings: list[str] = Field(default=[], description="Such as that no item has a value of `where`")


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Error(BaseModel):
    detail: str | list[Fault] = Field(description="The cause, or the fields that are wrong")
