"""The rules of a generation config, for a whole batch at once. Each row is judged on its own tokens alone."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from plainloop.batch import Example
from plainloop.tensors import send


class LogitRules:
    """They apply in transformers' order. Padding is an extra token past the vocabulary, whose logit is thrown away.

    From token to token, the state changes only in place and on the device, so that a CUDA graph can hold it.
    """

    def __init__(self, settings: Any, penalty: float, stop_ids: list[int], examples: list[Example], logits: Tensor):
        self.settings, self.penalty = settings, penalty
        self.size, self.device = logits.shape[1], logits.device
        self.step = torch.zeros((), dtype=torch.long, device=self.device)
        prompts = [example.prompt or [] for example in examples]
        self.limits = send([[len(p), e.new_tokens] for p, e in zip(prompts, examples, strict=True)], self.device)
        self.history: Tensor | None = None
        if penalty != 1 or settings.no_repeat_ngram_size or settings.bad_words_ids:
            width = max(map(len, prompts)) + max(example.new_tokens for example in examples)
            padded = np.minimum([[self.size] * (width - len(prompt)) + prompt for prompt in prompts], self.size)
            self.history = send(padded, self.device)
        self.bad_words = None
        if settings.bad_words_ids:
            self.bad_words = transformers.NoBadWordsLogitsProcessor(settings.bad_words_ids, stop_ids)
        self.stops, self.never, self.not_first, self.first, self.last = (
            self._flags(tokens)
            for tokens in (
                stop_ids if settings.min_new_tokens or settings.min_length else None,
                settings.suppress_tokens,
                settings.begin_suppress_tokens,
                settings.forced_bos_token_id,
                settings.forced_eos_token_id,
            )
        )

    def _flags(self, tokens: int | list[int] | None) -> Tensor | None:
        return None if tokens in (None, []) else send(np.isin(np.arange(self.size), tokens), self.device)

    def apply(self, logits: Tensor) -> Tensor:
        settings, starts, limits = self.settings, self.limits[:, :1], self.limits[:, 1:]
        if self.history is not None:
            logits = self._by_history(F.pad(logits, (0, 1)), self.history)[:, :-1]
        if self.stops is not None:
            shortest = starts + settings.min_new_tokens if settings.min_new_tokens else settings.min_length
            logits = logits.masked_fill(self.stops & (starts + self.step < shortest), -torch.inf)
        for forced, is_due in (
            (self.first, lambda: starts + self.step == 1),
            (self.last, lambda: limits == self.step + 1),
        ):
            if forced is not None:
                logits = torch.where(is_due(), forced.float().log(), logits)
        if self.never is not None:
            logits = logits.masked_fill(self.never, -torch.inf)
        if self.not_first is not None:  # A forced first token does not count as the first.
            is_first = ((starts == 1) & (self.first is not None)) == self.step
            logits = logits.masked_fill(self.not_first & is_first, -torch.inf)
        return logits

    def _by_history(self, logits: Tensor, history: Tensor) -> Tensor:
        if self.penalty != 1:
            seen = logits.gather(1, history)
            logits.scatter_(1, history, torch.where(seen < 0, seen * self.penalty, seen / self.penalty))
        if (size := self.settings.no_repeat_ngram_size) and history.shape[1] >= size:
            ngrams = history.unfold(1, size, 1)
            repeats = (ngrams[..., :-1] == ngrams[:, -1:, 1:]).all(-1)
            logits.scatter_(1, ngrams[..., -1].where(repeats, self.size), -torch.inf)
        return self.bad_words(history, logits) if self.bad_words else logits  # type: ignore[arg-type]

    def advance(self, tokens: Tensor) -> None:
        self.step += 1
        if self.history is not None:  # A column of padding goes for each token that comes.
            self.history.copy_(torch.cat([self.history[:, 1:], tokens[:, None]], 1))

    def keep(self, rows: Tensor) -> None:
        self.limits = self.limits[rows]
        if self.history is not None:
            self.history = self.history[rows]
