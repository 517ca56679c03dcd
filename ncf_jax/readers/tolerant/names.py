"""The usual names of columns."""

import functools
import re
from collections.abc import Sequence

ROLES = ("user", "item", "time", "value")
TITLE = re.compile(r"(item|product|movie|book|artist|track|song|display|primary)?(title|name)|description")
EVENT = re.compile(
    r"(event|action|behaviou?r|activity)(type|name|kind)?|(interaction|transaction)(type|kind)|行为(类型)?"
)
EVENT_TYPE = re.compile(
    r"(page|product|item|detail)?view(ed|item)?|pv|click(ed|s)?|impression|(addto|removefrom)?(carts?|basket|wishlist)"
    r"|fav(ou?rite)?|buy|purchased?|order(ed|s)?|transaction|checkout|sales?|return(ed)?|refund(ed)?|cancell?(ed)?"
)
# Event types and statuses that are no positives.
UNDONE = re.compile(
    r"(order|item|purchase|product)?(is|fully)?(return(s|ed)?|refund(s|ed)?|cancell?(ed|ation)?|void(ed)?|chargeback)"
    r"(order|item|purchase)?|(交易|订单)?已?(退货|退款|取消)"
)
DISLIKED = re.compile(r"disliked?|thumbs?down|downvoted?|notinterested|hide|不喜欢|不感兴趣")
WITHDRAWN = re.compile(r"remove(d?from.+)|un(like|fav(ou?rite)?|follow)d?|(payment)?(failed|declined)")
# A column named for one of those statuses holds true and false.
STATUS = re.compile(
    rf"(order|payment|financial|transaction|item|line)?status|orderstate|(订单|交易)?状态|{UNDONE.pattern}"
)

_USERS = "user customer member visitor reviewer client account buyer shopper viewer listener reader player"
_ITEMS = (
    "item product movie article artist track song book video film game anime news business venue place poi "
    "recipe content app course post ad listing sku"
)
_BASKETS = "cart basket order invoice transaction receipt"
_CHINESE_ITEMS = "商品 物品 产品 电影 视频 图书 歌曲"
LABELS = {"label", "click", "clicked", "isclick", "liked", "标签"}
_OPINIONS = {"target", "relevance", "preference", "purchased", "like", "score"}
_AMOUNTS = "count counts plays playcount listencount quantity qty clicks views 数量 购买数量 次数"
QUANTITIES = set(_AMOUNTS.split())
_EVENTS = (
    "event order purchase invoice review rating rated transaction click visit view interaction created "
    "creation log action play played watched viewed purchased ordered clicked checkin"
)


def _joined(stems: str, endings: str) -> set[str]:
    return {stem + ending for stem in stems.split() for ending in endings.split()}


def _ids(stems: str) -> set[str]:
    return _joined(stems, "id ids idx index key no nr number code uuid") | _joined("id", stems)


_RATINGS = {"rating", "ratings", "overall", "stars", "starrating", "评分", "評分", "打分"} | _joined(
    "user book movie item product review", "rating"
)
# The values under these names are no amounts, so a negative one is a dislike and not a return.
JUDGEMENTS = _RATINGS | LABELS | _OPINIONS
# For each role, names from the surest to the least sure. Two columns in the best rank present are ambiguous.
_RANKS: dict[str, list[set[str]]] = {
    "user": [
        _ids(f"{_USERS} cust person") | {"uid"} | _joined("用户 客户 会员 买家 用戶", "id 编号 編號"),
        {*_USERS.split(), "users", "customers", "userpseudoid", "用户", "客户", "会员", "买家", "用戶"},
        _ids("household subscriber consumer guest student") | {"household"},
        _joined(_USERS, "name") | {"u", "用户名"},
        _ids("session playlist") | {"session"},
    ],
    "basket": [_ids(_BASKETS) | {*_BASKETS.split()} | _joined("订单 购物车", "id 号 编号")],
    "item": [
        _ids(_ITEMS)
        | {"iid", "asin", "isbn", "sku", "stockcode"}
        | _joined(_CHINESE_ITEMS, "id 编号 編號 编码"),
        {*_ITEMS.split(), "items", "products", "parentasin", *_CHINESE_ITEMS.split()},
        _ids("goods good commodity") | {"goods", "aid"},
        _joined(_ITEMS, "name title description") | {"title", "i", "商品名称"},
        _ids("album"),
    ],
    "time": [
        {"timestamp", "ts", "unixtime", "unixtimestamp", "unixreviewtime", "epoch", "datetime", "时间戳"}
        | _joined("timestamp time ts epoch", "ms s utc"),
        {"time", "date", "tdat", "时间", "時間", "日期"}
        | _joined(_EVENTS, "timestamp ts time date datetime at on"),
        _joined("create add pay buy trans behavior behaviour", "timestamp ts time date datetime at")
        | _joined("创建 下单 购买 交易 行为 评分 评论", "时间 日期"),
        {"dt", "ds", "day"},
    ],
    "value": [
        _RATINGS | LABELS,
        _OPINIONS | {"value", "weight"},
        QUANTITIES,
    ],
}
# These often mean something else, such as a weekday or tags, so their cells must fit the role too.
VAGUE = {"dt", "ds", "day", "标签"}


@functools.lru_cache(4096)
def plain(name: str) -> str:
    """Lower-case letters and digits only, without the type that RecBole puts after a colon."""
    return re.sub(r"[\W_]+", "", re.sub(r":(token|float)(_seq)?\s*$", "", name).casefold())


def named_for(role: str, header: Sequence[str], ranks: int | None = None) -> list[int]:
    """The columns with the surest names for a role, in its first so many `ranks`."""
    names = [plain(name) for name in header]
    for rank in _RANKS[role][:ranks]:
        if found := [column for column, name in enumerate(names) if name in rank]:
            return found
    return []


def id_columns(role: str, header: Sequence[str]) -> list[int]:
    """The columns that could hold the ids in a table with one row for each item, or for each user."""
    others = ["" if TITLE.fullmatch(plain(name)) else name for name in header]
    return named_for(role, others, ranks=2) or called("id", others) or named_for(role, others)


def called(name: str, header: Sequence[str]) -> list[int]:
    """The columns with exactly that name or, failing that, with nearly that name."""
    exact = [column for column, text in enumerate(header) if text == name]
    return exact or [column for column, text in enumerate(header) if plain(text) == plain(name) != ""]


def positions(given: str, header: Sequence[str]) -> list[int]:
    """The columns with that name or, failing that, the one with that number from 1."""
    is_number = re.fullmatch(r"[0-9]{1,9}", given) and 1 <= int(given) <= len(header)
    return called(given, header) or ([int(given) - 1] if is_number else [])
