"""Text normalizers for eval.normalizer, and word splitting that works in any script."""

import re
import string
import unicodedata
from collections.abc import Callable

import regex

from plainloop.config import RunConfig
from plainloop.errors import UserError, brief, choices
from plainloop.imports import import_named
from plainloop.text import UNSPACED

# A comma counts only as a mark of thousands, so 1,5 and 1.2.3 stay as they are.
_NUMBER = re.compile(r"(?<![\w.,])((?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?![.,]?\d)")


def space_out(text: str) -> str:
    return regex.sub(UNSPACED, r" \g<0> ", text)


def words(text: str) -> list[str]:
    """Lower-case words. On ASCII this is rouge_score's tokenizer, which throws every other script away."""
    return regex.findall(r"[\p{L}\p{M}\p{N}]+", space_out(unicodedata.normalize("NFC", text).lower()))


def basic(text: str) -> str:
    """Lower case, with no punctuation and single spaces. Combining marks stay."""
    text = regex.sub(r"['\u2019]", "", unicodedata.normalize("NFKC", text).lower())
    return " ".join(regex.sub(r"\p{P}", " ", text).split())


def squad(text: str) -> str:
    """SQuAD's: lower case, with no ASCII punctuation and no English articles."""
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def number(text: str) -> str:
    """Each number in one spelling, so that $1,250.00 is 1250. A sign and a decimal point count."""

    def respell(found: re.Match[str]) -> str:
        whole, _, decimals = found[1].replace(",", "").partition(".")
        return ".".join(filter(None, [whole.lstrip("0") or "0", decimals.rstrip("0")]))

    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip().rstrip(".,").strip()
    text = regex.sub(r"\p{Sc} ?(?=-?\.?\d)|^\+(?=\d)", "", text)
    text = _NUMBER.sub(respell, text)
    return "0" if text == "-0" else text


def load_normalizer(config: RunConfig) -> Callable[[str], str]:
    name = config.eval.normalizer or "none"
    if name == "whisper_english":
        from transformers import WhisperTokenizer

        try:  # Its table of spellings comes with Whisper's tokenizer.
            return WhisperTokenizer.from_pretrained(
                config.model.name if config.task == "speech" else "openai/whisper-tiny"
            ).normalize
        except OSError as error:
            raise UserError(f"eval.normalizer: whisper_english needs Whisper's tokenizer ({brief(error)}).") from None
    if name in (simple := {"none": str, "basic": basic, "squad": squad, "number": number}):
        return simple[name]  # type: ignore[return-value]
    if "." not in name:
        raise UserError(f"eval.normalizer: unknown '{name}'. Use {choices(name, [*simple, 'whisper_english'])}")
    return import_named(name, "eval.normalizer", config.given)
