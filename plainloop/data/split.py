"""data.eval_fraction. A row's side follows from a seeded hash, and rows that share their input land on one side."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xxhash

from plainloop.data.rows import Row, RowSource
from plainloop.hashes import digest

Sides = tuple[RowSource, RowSource]  # To train on, and held out.
InputOf = Callable[[Row], str]
_TABLE = np.dtype([("input", np.uint64), ("row", np.uint64), ("draw", np.float64)])


def split_sources(sources: list[RowSource], fraction: float, seed: int, input_of: InputOf | None) -> list[Sides]:
    """Each finite source gives its share, as nearly as whole inputs allow, and a stream gives it on average.

    Without `input_of`, only copies of a row stay together.
    """
    draw, moved, notes = _drawing(sources, seed, input_of)
    draws = [np.sort([] if source.streamed else [draw(row) for row in source]) for source in sources]
    cuts = [_cut(own, fraction, to_the_nearest=bool(moved)) for own in draws]
    held = np.concatenate([own[own <= cut] for own, cut in zip(draws, cuts, strict=True)])
    sides = []
    for source, own, cut in zip(sources, draws, cuts, strict=True):
        copies = np.intersect1d(own[own > cut], held).tolist()  # Of what another source holds out.
        names = [digest([source.fingerprint, seed, cut, side, *copies, *moved]) for side in (0, 1)]
        sides.append(_sides(replace(source, notes=source.notes + notes), fraction, draw, cut, set(copies), names))
    return sides


def _cut(draws: np.ndarray, fraction: float, to_the_nearest: bool) -> float:
    """The highest of the sorted draws that is held out. Equal ones go together."""
    if not len(draws):
        return fraction
    wanted = max(1, round(fraction * len(draws)))
    cut = draws[wanted - 1]
    without, with_it = (np.searchsorted(draws, cut, side) for side in ("left", "right"))  # type: ignore[call-overload]
    return draws[without - 1] if to_the_nearest and without and wanted - without < with_it - wanted else cut


def _drawing(
    sources: list[RowSource], seed: int, input_of: InputOf | None
) -> tuple[Callable[[Row], float], list[str], list[str]]:
    """A row's number between 0 and 1; a mark, if that is not the row's own for every row; and any note."""

    def own_draw(row: Row) -> float:
        return 1 if row.problem else _hashed(row.hash, seed) / 2**64

    if input_of is None:
        return own_draw, [], []
    if any(source.streamed for source in sources):
        return (lambda row: 1 if row.problem else _hashed(input_of(row), seed) / 2**64), ["by input"], []

    rows = (row for source in sources for row in source if not row.problem)
    table = np.fromiter(((_hashed(input_of(row)), _hashed(row.hash[::-1]), own_draw(row)) for row in rows), _TABLE)
    shared, notes = _shared_draws(table)

    def draw(row: Row) -> float:
        return own_draw(row) if row.problem or not shared else shared.get(_hashed(input_of(row))) or own_draw(row)

    return draw, [digest(sorted(shared.items()))] if shared else [], notes


def _shared_draws(table: np.ndarray) -> tuple[dict[int, float], list[str]]:
    """For each input that different rows have, the draw of one of them. Which one does not depend on the draws."""
    table = np.sort(table, order=["input", "row"])
    inputs, firsts, counts = np.unique(table["input"], return_index=True, return_counts=True)
    differ = table["row"][firsts] != table["row"][firsts + counts - 1]
    is_everywhere = counts > len(table) / 2
    notes = []
    if (differ & is_everywhere).any():
        notes.append("data.eval_fraction: over half of the rows have one input, so those are split one by one")
    kept = differ & ~is_everywhere
    return dict(zip(inputs[kept].tolist(), table["draw"][firsts[kept]].tolist(), strict=True)), notes


def _hashed(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(), seed)


def _sides(
    source: RowSource, fraction: float, draw: Callable[[Row], float], cut: float, also: set[float], names: list[str]
) -> Sides:
    def is_held(row: Row) -> bool:
        number = draw(row)
        return number <= cut or number in also

    if_empty = ""
    if next(source.read(), None):
        if_empty = (
            f"data.eval_fraction: {fraction} leaves no row of {source.label} to train on. It has too few rows that "
            "differ. Add rows, lower it, or use data.eval."
        )
    return (
        replace(source, keep=lambda row: not is_held(row), fingerprint=names[0], if_empty=if_empty),
        replace(source, keep=is_held, fingerprint=names[1]),
    )
