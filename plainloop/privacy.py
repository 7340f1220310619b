"""Keep credentials out of all that is stored, printed or compared, and this machine's paths out of what is shared."""

import re
from typing import Any

_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:secret|password|passwd|passphrase|credentials?|authorization|auth|cookie|bearer"
    r"|(?:api|access|secret|private|account|subscription)[_-]?key)"
)
# These also name a model's tokens or a column, so their value decides.
_MAYBE_SECRET_NAME = r"(?:[\w-]*[_-])?(?:[a-z]*token|key|sig|signature)"
_RANDOM = r"(?=[\w.~+/=:%-]*\d|[\w.~+/=:%-]{20}|hf_)[\w.~+/=:%-]{8,}"

_FORMS = [
    r"(?:(?<=://)|(?<=\w:/))[^/\s]+@",  # A URL's user and password. As a Path, it has lost a slash.
    rf"(?<=[?&])(?:{_SECRET_NAME}|{_MAYBE_SECRET_NAME})=[^&\s'\"]*",  # A part of a URL's query.
    r"\b(?:hf_|sk-|gh[pousr]_|glpat-|xox[abp]-)[\w-]{20,}",  # The keys of well-known services.
    rf"(?<=Bearer ){_RANDOM}",
]
_IN_TEXT = re.compile("|".join(_FORMS), re.IGNORECASE)
_NAMED_IN_TEXT = [
    rf"""(\b{_SECRET_NAME}['"]?(?:: |=))(?:'[^']*'|"[^"]*"|[^\s,}}]+)""",
    rf"""(\b{_MAYBE_SECRET_NAME}['"]?(?:: |=)['"]?){_RANDOM}""",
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
    if isinstance(value, bool | float | None):
        return False
    if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
        return True
    if re.fullmatch(_MAYBE_SECRET_NAME, name, re.IGNORECASE):
        return isinstance(value, str) and bool(re.fullmatch(_RANDOM, value))
    return False


def masked(message: str) -> str:
    """For an error, which may quote any part of a config."""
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
