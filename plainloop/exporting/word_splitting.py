"""Have Ollama split text into words as the tokenizer does, or say that it will not.

Ollama's converter knows a few rules by the hash of their pattern, and takes a default for any other tokenizer. That
default cuts punctuation off the space before it, so a model such as SmolLM2 would get tokens that it never saw.
"""

import hashlib
import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, pre_tokenizers

from plainloop.console import say
from plainloop.models.other_readers import editing

_KNOWN = ("d98f9631", "03df5c58", "21cde974", "1ff7f410", "d30d75d9")  # Llama 3, two of DeepSeek, Qwen2 and Qwen3.5.
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DEFAULT = [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]
_SAMPLES = {
    "punctuation": ['It isn\'t (quite) "so": a | b - #c, $d.', "f(x) = [y] + {z} <= 2;"],
    "numbers": ["In 2024 there were 15 of 123456."],
    "blank lines and indentation": ["One.\n\nTwo:\n    three\n"],
}


def match_word_splitting(folder: Path) -> None:
    file = folder / "tokenizer.json"
    if (folder / "tokenizer.model").exists() or not file.exists():  # SentencePiece has no such rule.
        return
    splitter = json.loads(file.read_text(encoding="utf-8")).get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    patterns = "".join(step.get("pattern", {}).get("Regex", "") for step in steps if step.get("type") == "Split")
    if hashlib.sha256(patterns.encode()).hexdigest().startswith(_KNOWN) and patterns != _QWEN2:
        return

    differing = _differing(file, [_QWEN2] if patterns == _QWEN2 else _DEFAULT)
    if splitter and not patterns and len(as_qwen2 := _differing(file, [_QWEN2])) < len(differing):
        # The pattern matches all of any text, and its matches are joined again. So it only names the rule.
        hint = {"type": "Split", "pattern": {"Regex": _QWEN2}, "behavior": "Contiguous", "invert": False}
        with editing(file) as stored:
            stored["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [hint, *steps]}
        differing = as_qwen2
    if differing := list(dict.fromkeys(differing)):
        say(
            f"Note: Ollama's converter lacks this tokenizer's rule, and will tokenize {' and '.join(differing)} in "
            "another way. llama.cpp's converter knows more rules: see docs/exporting.md."
        )


def _differing(file: Path, patterns: list[str]) -> list[str]:
    """The kind of each sample that gets other tokens under this rule."""
    own, theirs = (Tokenizer.from_file(str(file)) for _ in range(2))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return [kind for kind, texts in _SAMPLES.items() for t in texts if own.encode(t).ids != theirs.encode(t).ids]
