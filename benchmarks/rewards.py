"""A reward that costs nothing and differs within every group, so that no side can leave a group out."""

import random
import zlib

from metrics import Record


def of_text(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def by_chance(record: Record) -> float:
    return of_text(record.prediction)


def by_lot(record: Record) -> float:
    """For samples that are often the same."""
    return random.random()
