"""Reads text, whole or as a sequence of words, and numbers the words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bad_data import DataError

UNKNOWN = "<unk>"
FORTUNES = Path("/usr/share/games/fortunes")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def read_text(files: Sequence[Path]) -> str:
    """The text of `files`, one after another; with no files, Debian's fortunes."""
    chosen = files or sorted(index.with_suffix("") for index in FORTUNES.glob("*.dat"))
    if not chosen:
        raise DataError("name a text file with --text, or get the default: apt install fortunes")
    return "\n".join(map(_read, chosen))


def read_words(files: Sequence[Path]) -> list[str]:
    """The words and punctuation of read_text(), in lower case."""
    return split_words(read_text(files))


def number(words: Sequence[str], most: int) -> tuple[list[int], list[str]]:
    """Returns each word's id, and the vocabulary: UNKNOWN, then the `most` - 1 commonest words."""
    vocabulary = [UNKNOWN, *(word for word, _ in Counter(words).most_common(most - 1))]
    ids = {word: index for index, word in enumerate(vocabulary)}
    return [ids.get(word, 0) for word in words], vocabulary


def _read(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise DataError(
            f"{path} is not UTF-8 text (line {line}, byte 0x{error.object[error.start]:02x}): "
            "save it as UTF-8, or convert it with iconv, as from UTF-16 or cp1252"
        ) from None
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text: it holds zero bytes")
    return unicodedata.normalize("NFC", text)


def split_words(text: str) -> list[str]:
    text = re.sub(".\b", "", text)  # a character and a backspace underline the next one
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.translate({ord(character): _spaced(character) for character in set(text)}).split()


def _spaced(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # byte order marks, soft hyphens and the like
        return ""
    if category == "Cc":
        return " "
    if character in "'\N{RIGHT SINGLE QUOTATION MARK}":
        return " '"  # don't: don 't
    if category[0] in "PS" or unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
        return f" {character} "
    return character
