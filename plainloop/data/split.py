"""data.eval_fraction. A row's side follows from a seeded hash of it, so that its copies land on the same side."""

from dataclasses import replace

import numpy as np
import xxhash

from plainloop.data.rows import Row, RowSource
from plainloop.hashes import digest

Sides = tuple[RowSource, RowSource]  # To train on, and held out.


def split_sources(sources: list[RowSource], fraction: float, seed: int) -> list[Sides]:
    """Each finite source gives its share exactly, and a stream on average. Copies of what any holds out follow."""
    draws = [np.sort([] if source.streamed else [_draw(row, seed) for row in source]) for source in sources]
    cuts = [own[max(1, round(fraction * len(own))) - 1] if len(own) else fraction for own in draws]
    held = np.concatenate([own[own <= cut] for own, cut in zip(draws, cuts, strict=True)])
    sides = []
    for source, own, cut in zip(sources, draws, cuts, strict=True):
        copies = np.intersect1d(own[own > cut], held).tolist()
        sides.append(_sides(source, fraction, seed, cut, copies))
    return sides


def _draw(row: Row, seed: int) -> float:
    return 1 if row.problem else xxhash.xxh3_64_intdigest(row.hash.encode(), seed) / 2**64


def _sides(source: RowSource, fraction: float, seed: int, cut: float, copies: list[float]) -> Sides:
    also_held = set(copies)

    def is_held(row: Row) -> bool:
        draw = _draw(row, seed)
        return draw <= cut or draw in also_held

    train, held = (digest([source.fingerprint, seed, cut, side, *copies]) for side in (0, 1))
    if_empty = ""
    if next(source.read(), None):
        if_empty = (
            f"data.eval_fraction: {fraction} leaves no row of {source.label} to train on. It has too few rows that "
            "differ. Add rows, lower it, or use data.eval."
        )
    return (
        replace(source, keep=lambda row: not is_held(row), fingerprint=train, if_empty=if_empty),
        replace(source, keep=is_held, fingerprint=held),
    )
