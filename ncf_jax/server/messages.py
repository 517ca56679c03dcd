"""The bodies of requests and answers, with their limits. Nothing in a request can name a file."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

MOST_BYTES, MOST_EVENTS, MOST_FEATURES = 1 << 18, 1000, 16

ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
Id = Annotated[ShortText, BeforeValidator(lambda id: str(id) if type(id) is int else id, ShortText | int)]
Scalar = ShortText | float | bool
Value = Annotated[ShortText, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v, Scalar)]
Values = Annotated[
    list[Value], BeforeValidator(lambda v: v if isinstance(v, list) else [v], list[Scalar] | Scalar)
]
Count = Annotated[int, Field(ge=1, lt=10**18, strict=True)]
# No time in seconds reaches 1e11, and JavaScript's milliseconds have passed it.
Time = Annotated[
    float, Field(ge=0, lt=1e14), AfterValidator(lambda time: time / 1000 if time >= 1e11 else time)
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
    keep_seen: bool = False
    where: dict[ShortText, Values] = Field(default={}, max_length=MOST_FEATURES)
    cap: dict[ShortText, Count] = Field(default={}, max_length=MOST_FEATURES)
    exclude: list[Id] = Field(default=[], max_length=MOST_EVENTS)
    explain: bool = False
    refit_users: bool = False


class SimilarQuery(BaseModel, extra="forbid"):
    item: Id
    k: Count = 10


class Item(BaseModel):
    item: str
    score: float | None
    title: str | None = None
    reason: str | None = None
    because_of: str | None = None


class Items(BaseModel):
    items: list[Item]
    source: str = Field(description="model, history or popular")
    run: str = Field(description="The name of the run's folder")
    warnings: list[str] = Field(default=[], description="Such as that no item has a value of `where`")


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Error(BaseModel):
    detail: str | list[Fault] = Field(description="The cause, or the fields that are wrong")
