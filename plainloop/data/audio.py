"""Audio files to mono samples at the rate a model wants."""

import base64
import io
import os
from typing import Any

import numpy as np

from plainloop.data.fields import Fields
from plainloop.data.media import File, find_file, segment_of
from plainloop.errors import UserError, brief
from plainloop.imports import require

Clip = File
_SLACK = 0.1  # Seconds by which a rounded duration may miss the end of its file.


def find_clip(fields: Fields) -> Clip:
    return segment_of(find_file(fields.value("audio"), fields.source_row.folder, "audio"), fields)


def read_clip(clip: Clip, rate: int) -> np.ndarray:
    soundfile, soxr = require("soundfile", "Reading audio"), require("soxr", "Reading audio")
    part = clip if isinstance(clip, dict) and "of" in clip else {}
    clip = part.get("of", clip)
    if isinstance(clip, str) and not os.path.isfile(clip):
        raise UserError(
            f"the audio file {clip[:300]} does not exist. Audio paths are relative to the data file, or to the "
            "folder that the source's `media` names."
        )
    name = clip if isinstance(clip, str) else "in this row"
    try:
        file: Any = clip if isinstance(clip, str) else io.BytesIO(base64.b64decode(clip["base64"]))
        with soundfile.SoundFile(file) as opened:
            own_rate = opened.samplerate
            start, frames = _frames(part.get("offset"), part.get("duration"), opened.frames, own_rate)
            if start:
                opened.seek(start)
            channels = opened.read(frames, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, ValueError) as error:
        raise UserError(f"cannot read the audio file {name} ({brief(error)}). Save it as WAV, FLAC or MP3.") from None
    if not len(channels) or not np.isfinite(channels).all():
        raise UserError(f"the audio file {name} is empty or damaged. Replace it or remove the row.")
    samples = channels.mean(axis=1)
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


def _frames(offset: float | None, duration: float | None, total: int, rate: int) -> tuple[int, int]:
    """Where to start, and how many frames to read, with -1 for all. A duration alone mostly describes the file."""
    seconds = total / rate
    if offset is None and (duration is None or duration > seconds - _SLACK):
        return 0, -1
    start = offset or 0
    if start >= seconds or start + (duration or 0) > seconds + 10 * _SLACK:
        raise UserError(
            f"the clip has {seconds:.1f} s, and 'offset' and 'duration' lead past that. Give them in seconds."
        )
    return round(start * rate), round(duration * rate) if duration else -1


def fit_clip(samples: np.ndarray, extractor: Any) -> tuple[np.ndarray, str | None]:
    """Cut a clip to what the feature extractor takes, and say so if that lost anything."""
    limit, rate = extractor.n_samples, extractor.sampling_rate
    excess = f"{len(samples) / rate:.1f} s of audio, over the model's {limit / rate:.0f} s"
    return samples[:limit], excess if len(samples) > limit else None
