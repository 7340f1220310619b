"""Rules for text that reading data, the tasks, the metrics and the report all share."""

import re
import unicodedata

# Scripts written without spaces count each character, with its marks, as a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"


def tidy(name: str) -> str:
    """Groups and labels match whatever their surrounding spaces, and however their accents are stored."""
    return unicodedata.normalize("NFC", name.strip())


# In a prediction or a reference, each tool call is a line: this mark, the name, and the arguments as JSON.
CALL_MARK = "[call] "


def matches(pattern: str, text: str) -> list[str]:
    """Of each match, its last group."""
    found = [match[match.lastindex or 0] for match in re.finditer(pattern, text)]
    return found[:1] + list(filter(None, found[1:]))  # A pattern such as (.*) also matches the nothing at the end.
