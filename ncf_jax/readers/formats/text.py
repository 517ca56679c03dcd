"""Any text file as UTF-8, checked from end to end."""

import codecs
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ncf_jax.errors import ConfigError, DataError
from ncf_jax.readers import limits
from ncf_jax.readers.table import File, ReadRequest, shown

BLOCK_BYTES = 1 << 20
_WIDE_ENCODINGS = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]


@dataclass(frozen=True)
class TextFile:
    """A valid UTF-8 file with no overlong line, and the encoding that it came in."""

    name: str
    path: Path
    encoding: str
    # Up to the last one that is not empty.
    lines: int
    has_quotes: bool

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        with self.path.open(encoding="utf-8-sig") as file:
            yield from enumerate((line.rstrip("\n") for line in file), 1)

    def describe(self, kind: str) -> str:
        return kind if self.encoding == "utf-8" else f"{kind}, in {self.encoding}"


def as_text(file: File, request: ReadRequest) -> TextFile:
    given = request.config.encoding
    encoding = _codec_name(given) if given else _detect_encoding(file)
    with suppress(UnicodeDecodeError):
        if encoding == "utf-8":
            return _check(file.name, file.path, encoding)
    if encoding == "utf-8" and not given and _is_cp1252(file.path):
        encoding = "cp1252"
    text = _check(file.name, _transcode(file, encoding, request.workspace.new_path()), encoding)
    if encoding == "cp1252" and not given:
        line = next(line for _, line in text.numbered_lines() if not line.isascii())
        sample = re.findall(r".{0,20}[^\0-\x7f].{0,20}", line[: 1 << 16]) or [line]
        request.warn_once(
            "encoding",
            f"{file.name} is not Unicode and was read as cp1252 (Western European), which gives "
            f"{shown(sample[0])}. If that is wrong, name the encoding with --encoding (such as cp1250), "
            "or save the file as UTF-8.",
        )
    return text


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding), b"\0\0\0\0".decode(encoding)
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise ConfigError(
            f"--encoding {encoding!r} is unknown. Use a name such as utf-8 or cp1251."
        ) from None


def _detect_encoding(file: File) -> str:
    """UTF-16, UTF-32 or else UTF-8. Left to choose a code page, chardet misreads many Western European logs."""
    import chardet

    # Hive's separators and padding with NUL would make text look binary.
    start = re.sub(rb"[\x01\x1f]|\0{8,}", b"\t", next(_blocks(file.path), b"")[:4096])
    found = chardet.detect(start, include_encodings=[*_WIDE_ENCODINGS, "utf-8", "cp1252"], compat_names=False)
    if found["encoding"] is None:
        raise DataError(
            f"{file.name} is not text, or is damaged. Export the data as CSV, JSON Lines, Parquet or xlsx; "
            "or if it is text, name its --encoding."
        )
    return found["encoding"] if found["encoding"] in _WIDE_ENCODINGS else "utf-8"


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            yield block


def _is_cp1252(path: Path) -> bool:
    """Whether bytes beyond ASCII stand mostly alone, as accents do, and are not UTF-8 with a fault in it."""
    alone = in_runs = in_utf8 = 0
    for block in _blocks(path):
        for run in () if block.isascii() else re.findall(rb"[\x80-\xff]+", block):
            in_utf8 += "\ufffd" not in run.decode(errors="replace")
            alone += len(run) if len(run) <= 2 else 0
            in_runs += len(run) if len(run) > 2 else 0
    return alone > in_runs and in_utf8 <= alone // 100


def _transcode(file: File, encoding: str, copy: Path) -> Path:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        with copy.open("wb") as stream:
            for block in _blocks(file.path):
                text = decoder.decode(block)
                line += text.count("\n")
                stream.write(text.encode())
            stream.write(decoder.decode(b"", final=True).encode())
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
        raise DataError(
            f"{file.name}, line {line}: the text is not valid {encoding}. "
            "Name its encoding with --encoding (such as cp1251, gbk or shift_jis), or mend the line."
        ) from None
    return copy


def _check(name: str, path: Path, encoding: str) -> TextFile:
    decoder = codecs.getincrementaldecoder("utf-8")()
    breaks = unbroken = 0
    has_quotes, block = False, b""
    # JSON may be all on one line, and has limits of its own.
    longest = math.inf if is_json(path) else limits.LINE_BYTES
    for block in _blocks(path):
        if not block.isascii() or decoder.getstate()[0]:
            decoder.decode(block)
        ending = b"\n" if b"\n" in block else b"\r"
        if unbroken + (block.find(ending) if ending in block else len(block)) > longest:
            raise DataError(
                f"{name}, line {breaks + 1}: longer than the limit of {limits.LINE_BYTES:,} bytes. "
                "Check that this is the right file, and that it has a line for each row."
            )
        unbroken = len(block) - 1 - block.rfind(ending) if ending in block else unbroken + len(block)
        breaks += block.count(ending)
        has_quotes = has_quotes or b'"' in block
        limits.check_rows(name, breaks - 1)
    decoder.decode(b"", final=True)
    last_breaks = block[len(block.rstrip(b"\r\n")) :]
    lines = breaks + 1 - (last_breaks.count(b"\n") or len(last_breaks))
    return TextFile(name, path, encoding, lines, has_quotes)


def is_json(path: Path) -> bool:
    start = next(_blocks(path), b"").decode("utf-8-sig", "ignore")
    comments = r"(?:\s*+(?://|```).*+)*+\s*+"
    return bool(re.match(comments + r"""(\{\s*["'}]|\[\s*([\[{\]"]|-?\d+\s*,))""", start))
