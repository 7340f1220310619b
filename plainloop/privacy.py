"""Keep credentials out of all that is stored, printed or compared, and this machine's paths out of what is shared."""

import re
from collections.abc import Iterable
from typing import Any

_SECRET_NAME = (
    r"(?:[\w-]*(?:secret|password|passwd|passphrase|credential|authorization)s?"
    r"|(?:[\w-]*[_-])?(?:pwd|pass|auth|cookie|bearer)"
    r"|[\w-]*(?:api|access|secret|private|account|subscription)[_-]?keys?"
    r"|[\w-]*(?:api|access|auth|hf|hub|refresh|session)[_-]?tokens?)"
)
# These also name a model's tokens or a column, so their value decides. Words such as score_v2 are no credential.
_MAYBE_SECRET_NAME = r"(?:[\w-]*(?:token|key)|(?:[\w-]*[_-])?(?:sig|signature))"
_WORDS = r"(?-i:(?:[a-z]{1,15}\d{0,2}(?:[_.-]|\b)|\d{1,2}(?:[_.-]|\b))+|[A-Z][a-z]{1,15})(?![\w.~+/=:%-])"
_RANDOM = rf"(?=hf_|(?!{_WORDS}))[\w.~+/=:%-]{{8,}}"

_FORMS = [
    r"(?:(?<=://)|(?<=\w:/))(?:[^/\s:@]+:(?!\d+[/?])\S*|[^/\s]+)@",  # A URL's user and password; a Path lacks a slash.
    rf"(?<=[?&]){_MAYBE_SECRET_NAME}=[^&\s'\"]*",  # A part of a URL's query.
    rf"(?<![\w-]){_SECRET_NAME}=[^&;\s'\"]+",  # Likewise, or of a connection string.
    r"\b(?:hf_|sk-|gh[pousr]_|glpat-|xox[abp]-)[\w-]{20,}",  # The keys of well-known services.
    rf"(?<=Bearer ){_RANDOM}",
]
_IN_TEXT = re.compile("|".join(_FORMS), re.IGNORECASE)
_NAMED_IN_TEXT = [
    rf"""((?<![\w-]){_SECRET_NAME}['"]?(?:: |=))(?:'[^']*'|"[^"]*"|\[[^]]*]|[^\s,}}]+)""",
    rf"""((?<![\w-]){_MAYBE_SECRET_NAME}['"]?(?:: |=)['"]?){_RANDOM}""",
]
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.:/~<*-])/[^/\s'",;()]+(?:/[^/\s'",;()]+)+""")


def without_credentials(value: Any) -> Any:
    """A copy of plain values that lacks each key which holds a credential, and each credential inside a text."""
    if isinstance(value, dict):
        kept = {key: part for key, part in value.items() if not _is_credential(str(key), part)}
        return {without_credentials(key): without_credentials(part) for key, part in kept.items()}
    if isinstance(value, list | tuple):
        return [without_credentials(part) for part in value]
    if isinstance(value, str):
        return _IN_TEXT.sub("", value)
    return value


def _is_credential(name: str, value: Any) -> bool:
    if isinstance(value, bool | float | None) or value == "":
        return False
    if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
        return not isinstance(value, int) or "password" in name.lower()  # A number is mostly an id or a weight.
    if re.fullmatch(_MAYBE_SECRET_NAME, name, re.IGNORECASE):
        return isinstance(value, str) and bool(re.fullmatch(_RANDOM, value))
    return False


def credentials_in(value: Any, key: str = "") -> dict[str, list[str]]:
    """What `without_credentials` would take out, by dotted key."""
    if _is_credential(key.rpartition(".")[2], value):
        return {key: list(map(str, value)) if isinstance(value, list) else [str(value)]}
    if isinstance(value, str):  # With each, the parts that a message might quote alone.
        found = [
            part for own in _IN_TEXT.findall(value) for part in (own, re.split("[:=]", own.rstrip("@"), maxsplit=1)[-1])
        ]
        return {key: found} if found else {}
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {
        own: texts for name, part in parts for own, texts in credentials_in(part, f"{key}.{name}".lstrip(".")).items()
    }


def masked(message: str, known: Iterable[str] = ()) -> str:
    """For an error, which may quote any part of a config."""
    for text in known:
        message = message.replace(text, "***") if len(text) > 3 else message
    for pattern in _NAMED_IN_TEXT:
        message = re.sub(pattern, r"\1***", message, flags=re.IGNORECASE)
    return without_credentials(message)


def without_folders(value: Any, keep: int = 1) -> Any:
    """A copy of plain values in which each absolute path is cut to its last `keep` parts."""
    if isinstance(value, dict):
        return {key: without_folders(part, keep) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(part, keep) for part in value]
    if isinstance(value, str):
        return _ABSOLUTE_PATH.sub(lambda path: "/".join(path[0].split("/")[1:][-keep:]), value)
    return value
