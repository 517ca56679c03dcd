"""The words of a title or a description, in any script."""

import html
import re
import unicodedata
from functools import cache

# Thai, Lao, Myanmar, Khmer, Kana, Han and Hangul, where blanks do not part the words, or not from their endings.
UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+)"
)
_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>")


def words(text: str) -> set[str]:
    """In lower case and without HTML. In a script without blanks, every two neighbouring characters are a word."""
    text = unicodedata.normalize("NFKC", html.unescape(_MARKUP.sub(" ", text))).casefold()
    parts = UNSPACED.split("".join(map(_kept, text)))
    pairs = {run[start : start + 2] for run in parts[1::2] for start in range(max(len(run) - 1, 1))}
    return {*" ".join(parts[::2]).split(), *pairs}


@cache
def _kept(character: str) -> str:
    """Letters, numbers, and the marks of scripts such as Devanagari, at which `\\w` would cut a word."""
    return character if unicodedata.category(character)[0] in "LMN" else " "
