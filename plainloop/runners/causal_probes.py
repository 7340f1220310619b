"""What a decoder-only model is found to do at start-up, which decides how its rows may share a batch."""

import inspect
import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plainloop.batch import Batch, pad_inputs
from plainloop.errors import UserError
from plainloop.models.layers import attempt
from plainloop.models.load import Tokenizer
from plainloop.runners.blocks import Blocks
from plainloop.runners.decoding import Advance
from plainloop.runners.head import Head
from plainloop.runners.packing import Continuation, Packed, pack, run_packed
from plainloop.runners.probes import is_unmoved, own_logits, passes, probe_rows, reproduces

_STEPS = 2  # The last tokens of two rows are generated one at a time.


class Probes:
    def __init__(self, model: PreTrainedModel, head: Head, tokenizer: Tokenizer, limit: int, tolerance: float) -> None:
        self.model, self.head, self.tolerance = model, head, tolerance
        self.rows = [probe_rows(tokenizer, seed, limit) for seed in range(3)]
        self._known: dict[tuple[int, ...], Tensor] = {}

    def _own(self, row: list[int]) -> Tensor:
        if tuple(row) not in self._known:
            self._known[tuple(row)] = own_logits(self.model, **pad_inputs([row], 0))[0, -len(row) :]
        return self._known[tuple(row)]

    def _own_steps(self, rows: list[list[int]]) -> Tensor:
        """After each of the three prompts, and then after each further token of the rows that go on."""
        own = [self._own(row) for row in rows]
        later = [own[row][step - _STEPS] for step in range(_STEPS) for row in (0, 2)]
        return torch.stack([*(logits[-_STEPS - 1] for logits in own), *later])

    def _steps(self, rows: list[list[int]], first: Tensor, advance: Advance) -> Tensor:
        tokens = torch.tensor([rows[0][-_STEPS:], rows[2][-_STEPS:]], device=self.model.device).T
        return torch.cat([first, *(advance(pair, [0, 1] if step else [0, 2]) for step, pair in enumerate(tokens))])

    def refuse_unless_causal(self) -> None:
        def check(seed: int) -> bool:
            row, half = self.rows[seed][0], len(self.rows[seed][0]) // 2
            other_ending = row[:half] + row[half:][::-1]
            return is_unmoved(self.model, self._own(other_ending)[:half], self._own(row)[:half], self.tolerance)

        self._own(self.rows[0][0])
        if not passes(check):
            raise UserError(
                f"{type(self.model).__name__} lets a token see those after it, so it would be trained and scored with "
                "the answer in sight. If its config has a switch for that, set it in model.kwargs (is_decoder, causal)."
            )

    def steady_length(self, longest: int) -> float:
        """Some models encode all positions in another way once a batch has one past a certain length."""
        row = self.rows[0][2]

        def is_changed_by(position: int) -> bool:
            inputs = pad_inputs([row], 0) | {"position_ids": torch.tensor([[*range(len(row) - 1), position]])}
            logits = attempt(lambda: self.model(**Batch([], inputs).to(self.model.device).tensors).logits)
            if logits is None:
                return False
            return not is_unmoved(self.model, logits[0, -len(row) : -1], self._own(row)[:-1], self.tolerance)

        if "position_ids" not in inspect.signature(self.model.forward).parameters or longest <= len(row):
            return math.inf
        if not is_changed_by(longest - 1) or is_changed_by(len(row) - 1):
            return math.inf
        return bisect_left(range(longest), True, len(row), key=is_changed_by)

    def keys_kept(self, longest: int) -> float:
        """Sparse attention keeps its best keys. In a longer row, the batch's width decides between equal ones."""
        config = vars(self.model.config.get_text_config(decoder=True))
        limits = [config.get(key) or math.inf for key in ("index_topk", "keep_window_size")]
        return min(limits) if min(limits) < longest else math.inf

    def packs(self, switch: Callable[[bool], None]) -> bool:
        """`switch` turns our attention on and off. It is left on if it works."""

        def packed(rows: list[list[int]], common: int, block_size: int) -> Tensor:
            batch = Batch([], pack(rows)).to(self.model.device)
            blocks = None
            if block_size:
                blocks = Blocks(batch.on_cpu("slots"), batch.on_cpu("origins"), block_size, self.model.device)
            layout = Packed(batch["slots"], batch["origins"], blocks, batch["slots"], common=common)
            states = run_packed(self.model, batch["input_ids"], layout)
            logits = [self.head.logits(states[batch["slots"][n, : len(row)]]) for n, row in enumerate(rows)]
            advance = Continuation(self.model, layout, [len(row) - _STEPS for row in rows]).advance
            first = torch.stack([part[-_STEPS - 1] for part in logits])
            steps = self._steps(rows, first, lambda tokens, keep: self.head.logits(advance(tokens, keep)))
            return torch.cat([*logits, steps])

        def every_way(rows: list[list[int]]) -> Tensor:
            ordinary = self.model(input_ids=torch.tensor(rows[:1], device=self.model.device)).logits[0]
            return torch.cat([packed(rows, 0, 0), packed(rows, 2, 8), ordinary])

        def check(seed: int) -> bool:
            rows = self.rows[seed]
            own = torch.cat([*map(self._own, rows), self._own_steps(rows)] * 2 + [self._own(rows[0])])
            switch(True)
            switch(works := reproduces(lambda: every_way(rows), own, self.tolerance))
            return works

        return passes(check)

    def decodes_padded(self, start: Callable[[dict[str, Any]], tuple[Tensor, Advance]]) -> bool:
        def check(seed: int) -> bool:
            rows = self.rows[seed]
            prompts = pad_inputs([row[:-_STEPS] for row in rows], 0, left=True)
            return reproduces(lambda: self._steps(rows, *start(prompts)), self._own_steps(rows), self.tolerance)

        return passes(check)
