import pytest

import ncf_jax as ncf
from ncf_jax.readers.features.words import words

LOG = [(f"u{n % 3}", f"p{n}") for n in range(4)]
TITLES = ["Green tea", "Black TEA, loose", "Plum jam", "Green plum jam"]
CATALOGUE = {"item": [item for _, item in LOG], "title": TITLES, "brand": ["x", "x", "y", "y"]}


def kinds(split):
    return {column.name: column.kind for column in split.features["items"].schema.columns}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Doll's HOUSE (1995), T-light", "doll s house 1995 t light"),
        ("<p>Caf&eacute; <b>Straße</b></p> cafe\u0301", "café strasse"),
        ("Зелёный ЧАЙ", "зелёный чай"),
        ("हरी चाय", "हरी चाय"),
        ("有机绿茶500g 茶", "有机 机绿 绿茶 500g 茶"),
        ("ﾃｨｰ・ポット", "ティ ィー ポッ ット"),
        ("ชาดำ", "ชา าด ดํ ํา"),
        ("?!", ""),
    ],
)
def test_words_in_any_script(text, expected):
    assert words(text) == set(expected.split())


def test_text_is_encoded_as_the_tags_of_its_words_would_be():
    tags = ["green|tea", "black|tea|loose", "plum|jam", "green|plum|jam"]
    text, tagged = (
        ncf.split(
            LOG, split="none", item_features=CATALOGUE | {"title": cells}, feature_kinds=[f"title:{kind}"]
        )
        for cells, kind in ((TITLES, "text"), (tags, "tags"))
    )
    assert text.features["items"].fingerprint() == tagged.features["items"].fingerprint()
    assert "title: text, 6 words (2 pooled" in text.features["items"].describe()


def test_titles_are_used_unasked_only_where_there_is_nothing_else():
    assert kinds(ncf.split(LOG, split="none", item_features=CATALOGUE)) == {"brand": "category"}
    alone = {"item": CATALOGUE["item"], "blurb": TITLES, "link": [f"shop.test/{n}" for n in range(4)]}
    assert kinds(ncf.split(LOG, split="none", item_features=alone)) == {"blurb": "text"}


@pytest.mark.filterwarnings("ignore::ncf_jax.NcfWarning")
def test_cold_items_are_ranked_by_the_words_of_their_titles(tmp_path, small):
    def rows(numbers):
        return "user,item\n" + "".join(f"u{u},p{n}\n" for u in range(80) for n in numbers if (u - n) % 4 == 0)

    for part, numbers in {"train": range(32), "valid": range(32, 40), "test": range(40, 56)}.items():
        (tmp_path / f"{part}.csv").write_text(rows(numbers))
    things = ["tea", "jam", "soap", "wool"]
    titles = [f"{things[n % 4].title()} no. {n}" for n in range(56)]
    catalogue = {
        "item": [f"p{n}" for n in range(56)],
        "title": titles,
        "price": [n // 4 + 0.5 for n in range(56)],
    }
    settings = small | {"model": "mf", "epochs": 12, "learning_rate": 0.03, "id_dropout": 0.5}
    settings.pop("layers")
    model = ncf.train(tmp_path, item_features=catalogue, items="cold", **settings)
    assert kinds(model.split) == {"title": "text", "price": "number"}
    assert model.evaluate(4)["recall@4"] > 0.9  # where chance has 0.25
    larger = model.with_features({"item": ["a", "b"], "title": ["Soap!", "Fine WOOL"], "price": [3, 3]})
    assert larger.recommend(["u2", "u3"], 1, allow=["a", "b"])["item"] == ["a", "b"]
