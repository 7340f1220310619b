"""Which language Whisper hears in some clips."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plainloop.console import counted, say
from plainloop.data.rows import Row, RowSource
from plainloop.errors import UserError
from plainloop.models.layers import in_evaluation_mode

_CLIPS = 8  # Of each set.
_SURE = 0.6  # A clip with this chance of another language makes the set a mixed one.


def spread_over(source: RowSource) -> list[Row]:
    """A few rows from its start to its end. Of a stream, the first."""
    count = _CLIPS if source.streamed else sum(1 for _ in source)
    wanted = set(np.linspace(0, count - 1, _CLIPS).round())
    return [row for number, row in enumerate(islice(source, count)) if number in wanted]


def language_chances(model: Any, features: Tensor, languages: dict[str, int]) -> Tensor:
    """[clips, languages], from the first token that the model would write."""
    start = torch.full((len(features), 1), model.config.decoder_start_token_id, device=model.device)
    inputs = {"input_features": features.to(model.device, model.dtype), "decoder_input_ids": start}
    return model(**inputs, use_cache=False).logits[:, 0, list(languages.values())].float().softmax(-1)


def language_heard(model: Any, extractor: Any, clips: list[np.ndarray], languages: dict[str, int]) -> str:
    """The one language of all these clips."""
    features = extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]
    with torch.no_grad(), in_evaluation_mode(model):
        chances = torch.cat([language_chances(model, clip, languages) for clip in features.split(1)])
    codes = list(languages)
    heard = codes[int(chances.mean(0).argmax())]
    certain = {code for code, chance in zip(codes, chances.amax(0).tolist(), strict=True) if chance > _SURE}
    if certain - {heard}:
        raise UserError(
            f"The clips seem to be in several languages: {', '.join(sorted({heard, *certain}))}. Give each row its "
            "`language`, or set model.language."
        )
    say(f"The language is {heard}, as heard in {counted(len(clips), 'clip')}. model.language sets another.")
    return heard
