"""A synthetic log of any size, with tastes for a model to find and a long tail of items."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ncf_jax.config.data import ReadConfig
from ncf_jax.data.events import Events
from ncf_jax.data.interactions import Interactions, Report, iso_time
from ncf_jax.data.pairs import Pairs, distinct, user_ranges
from ncf_jax.data.vocabulary import Vocabulary
from ncf_jax.errors import ConfigError

# The share of draws from a user's first genre, from their second, and from the whole catalogue.
FIRST_GENRE, SECOND_GENRE, ANY_GENRE = 0.6, 0.3, 0.1
YEAR_2024 = (1_704_067_200, 1_735_689_600)
SEASON = 10 * 86_400  # the standard deviation around an item's peak
SHOP_REPEATS = 0.5  # of the set that `ncf train --horizon` takes when it is given no data
SOURCE, USERS, ITEMS, INTERACTIONS = "demo (synthetic)", 2000, 1000, 60_000
# A category for each genre of the default size. Its products, times the brands, are enough to name its items.
BRANDS = (
    "Alderby",
    "Brightmoor",
    "Corvale",
    "Dunmere",
    "Elmfold",
    "Farrowby",
    "Glenholt",
    "Hartwick",
    "Ivybank",
)
PRODUCTS = {
    "Baby": "nappies, wet wipes, follow-on milk, apple purée, rusks, baby shampoo",
    "Bakery": "sourdough, baguette, rye bread, croissants, bagels, brioche",
    "Baking": "plain flour, dried yeast, icing sugar, vanilla pods, cocoa powder, marzipan",
    "Breakfast": "granola, porridge oats, muesli, marmalade, honey, corn flakes",
    "Cheese": "cheddar, brie, feta, gouda, parmesan, mozzarella",
    "Cleaning": "washing-up liquid, laundry powder, sponges, bin bags, glass cleaner, descaler",
    "Coffee": "espresso beans, filter coffee, decaf, cold brew, coffee pods, mocha",
    "Dairy": "whole milk, butter, yoghurt, double cream, kefir, buttermilk",
    "Fish": "smoked salmon, cod fillets, prawns, sardines, tuna steaks, mussels",
    "Fruit": "apples, bananas, blueberries, oranges, grapes, mangoes",
    "Juice": "orange juice, apple juice, lemonade, ginger shots, berry smoothie, tomato juice",
    "Pasta": "spaghetti, penne, gnocchi, pesto, passata, ravioli",
    "Pets": "cat food, dog biscuits, cat litter, bird seed, chew sticks, puppy food",
    "Snacks": "crisps, salted almonds, popcorn, pretzels, rice cakes, olives",
    "Spices": "black pepper, paprika, cumin, cinnamon, turmeric, chilli flakes",
    "Sweets": "dark chocolate, fudge, liquorice, toffees, shortbread, truffles",
    "Tea": "green tea, Earl Grey tea, mint tea, rooibos tea, chai tea, oolong tea",
    "Vegetables": "carrots, spinach, tomatoes, broccoli, red onions, mushrooms",
    "Wine": "merlot, riesling, rosé, prosecco, malbec, chardonnay",
}


def demo(
    users: int = USERS,
    items: int = ITEMS,
    interactions: int = INTERACTIONS,
    seed: int = 0,
    repeats: float = 0.0,
) -> Interactions:
    """Exactly that many users (`u0`...), items (`i0`...) and distinct pairs, with times in 2024.

    Items fall into genres, and each user likes two. Within a genre, popularity follows a power law.
    `repeats` makes it a shop's log: that share of its events repeat a pair, and each item has a season.
    """
    if not 0 <= repeats < 1:
        raise ConfigError(f"repeats must be a share from 0 to below 1, not {repeats}.")
    if not 0 < users <= interactions <= users * (items // 2):
        raise ConfigError(
            f"{users:,} users cannot have {interactions:,} interactions with {items:,} items. "
            "Give each user at least one, and at most half of the items."
        )
    random = np.random.default_rng(seed)
    offsets, catalogue = _layout(random, users, items, interactions)
    rows, times = np.empty(interactions, np.int32), np.empty(interactions, np.int64)
    for first, stop in user_ranges(offsets):
        span = slice(offsets[first], offsets[stop])
        rows[span] = _histories(random, np.diff(offsets[first : stop + 1]), catalogue)
        times[span] = random.integers(*YEAR_2024, span.stop - span.start) * 1_000_000
    pairs, events = Pairs(offsets, rows, times), None
    if repeats:
        events = _with_repeats(random, pairs, items, round(interactions * repeats / (1 - repeats)))
        pairs, times = events.merged(repeat_time="first"), np.asarray(events.times)
    report = Report(len(times), merged=len(times) - len(pairs), synthetic=True)
    report.first_time, report.last_time = iso_time(times.min()), iso_time(times.max())
    ids = _numbered("u", users), _numbered("i", items)
    return Interactions(*ids, pairs, SOURCE, ReadConfig(), report, kept_events=events)


def item_table() -> pa.Table:
    """A title, a category and a brand for each item of `demo` at its default size and seed. A category is a genre."""
    _, catalogue = _layout(np.random.default_rng(0), USERS, ITEMS, INTERACTIONS)
    genres, rows = [(name, products.split(", ")) for name, products in PRODUCTS.items()], []
    for n, item in enumerate(catalogue):
        place, genre = divmod(n, len(genres))
        category, products = genres[genre]
        variant, product = divmod(place, len(products))
        brand = BRANDS[(genre + variant + product) % len(BRANDS)]
        title = f"{brand} {products[product]}"
        rows.append({"item": f"i{item}", "title": title, "category": category, "brand": brand})
    return pa.Table.from_pylist(rows)


def _layout(
    random: np.random.Generator, users: int, items: int, interactions: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The offsets of the users' pairs, and the order of the items by which `_histories` gives them genres."""
    return np.append(0, np.cumsum(_activity(random, users, items // 2, interactions))), random.permutation(
        items
    )


def _with_repeats(random: np.random.Generator, pairs: Pairs, items: int, count: int) -> Events:
    """Half of the pairs start within days of their item's peak. Some items, and some pairs, are repeated far more."""
    start, end = YEAR_2024
    near_peak = random.uniform(start, end, items)[pairs.items] + random.normal(0, SEASON, len(pairs))
    firsts = np.where(random.random(len(pairs)) < 0.5, near_peak, random.uniform(start, end, len(pairs)))
    firsts = (firsts - start) % (end - start) + start
    weights = random.lognormal(size=items)[pairs.items] * random.lognormal(size=len(pairs)) * (end - firsts)
    copies = 1 + random.multinomial(count, weights / weights.sum())
    offsets, firsts = np.append(0, np.cumsum(copies)), firsts.repeat(copies)
    times = random.uniform(firsts, end)
    times[offsets[:-1]] = firsts[offsets[:-1]]
    return Events(
        offsets[pairs.offsets], pairs.items.repeat(copies), times.astype(np.int64) * 1_000_000
    ).by_time()


def _activity(random: np.random.Generator, users: int, most: int, total: int) -> NDArray[np.int64]:
    """Log-normal counts that add up to `total`, with enough for each user to be split where that can be."""
    counts = np.full(users, min(5, total // users))
    weights = random.lognormal(sigma=0.7, size=users)
    while missing := total - counts.sum():
        weights[counts == most] = 0
        counts = np.minimum(counts + random.multinomial(missing, weights / weights.sum()), most)
    return counts


def _histories(
    random: np.random.Generator, counts: NDArray[np.int64], catalogue: NDArray[np.int64]
) -> NDArray[np.int32]:
    """`counts[u]` distinct items for each user, sorted. Item `catalogue[n]` is in genre `n % genres`."""
    genres = max(1, round(0.6 * len(catalogue) ** 0.5))
    tastes = random.integers(genres, size=(len(counts), 2))
    finished, keys = [], np.empty(0, np.int64)
    missing, strays = counts, 0.0
    while missing.any():
        users = np.repeat(np.arange(len(counts)), missing)
        source = random.choice(3, len(users), p=[FIRST_GENRE, SECOND_GENRE, ANY_GENRE])
        genre = np.where(source == 2, random.integers(genres, size=len(users)), tastes[users, source % 2])
        genre_size = (len(catalogue) - genre + genres - 1) // genres
        places = genre + genres * (genre_size * random.random(len(users)) ** 3).astype(np.int64)
        # Users who have used up their genres draw from everything, more with each round, so the loop ends.
        astray = random.random(len(users)) < strays
        places[astray] = random.integers(len(catalogue), size=np.count_nonzero(astray))
        strays += 0.03

        keys = distinct(np.concatenate([keys, users << 32 | catalogue[places]]))
        missing = np.where(missing, counts - np.bincount(keys >> 32, minlength=len(counts)), 0)
        is_finished = missing[keys >> 32] == 0
        finished.append(keys[is_finished])
        keys = keys[~is_finished]
    return np.sort(np.concatenate(finished)).astype(np.int32)


def _numbered(prefix: str, count: int) -> Vocabulary:
    """The prefix with each number below `count`, built without a Python string for each."""
    blocks = []
    for digits in range(1, len(str(count - 1)) + 1):
        numbers = np.arange(10 ** (digits - 1) if digits > 1 else 0, min(10**digits, count))
        block = np.full((len(numbers), 1 + digits), ord(prefix), np.uint8)
        for place in range(digits):
            block[:, digits - place] = numbers // 10**place % 10 + ord("0")
        blocks.append(block)
    lengths = np.repeat([block.shape[1] for block in blocks], [len(block) for block in blocks])
    return Vocabulary(np.concatenate(blocks, axis=None), np.concatenate([[0], np.cumsum(lengths)]))
