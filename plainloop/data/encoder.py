"""What this folder asks of a task. tasks/base.py explains each part, and is not imported, as imports run one way."""

from collections.abc import Iterable
from typing import Any, Protocol

from plainloop.batch import Example
from plainloop.config import Config, RunConfig
from plainloop.data.fields import Fields
from plainloop.data.rows import RowSource


class Encoder(Protocol):
    config: RunConfig
    options: Any
    roles: tuple[str, ...]
    answer_role: str | None
    max_length: int

    def study(self, sources: list[RowSource]) -> None: ...
    def fit_to_data(self, longest: int, token_passes: int) -> None: ...

    def fingerprint(self) -> list[Any]: ...
    def encode(self, fields: Fields) -> list[Example]: ...


def known_columns(roles: Iterable[str], config: Config) -> list[str]:
    """The names that mark a table's header: the roles, and then the user's names for them."""
    return [*roles, *config.data.columns.values()]
