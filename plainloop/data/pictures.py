"""Picture files to RGB, as a viewer would show them."""

import base64
import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from plainloop.errors import UserError, brief

MAX_PIXELS = 100_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_picture(picture: str | dict[str, str]) -> Image.Image:
    """`picture` is a path, or the file's bytes as {"base64": ...}."""
    if isinstance(picture, str) and not os.path.isfile(picture):
        raise UserError(
            f"the picture {picture[:300]} does not exist as a file. Paths are relative to the data file, or to the "
            "folder that the source's `media` names."
        )
    name = picture if isinstance(picture, str) else "in this row"
    too_big = UserError(f"the picture {name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        file: Any = picture if isinstance(picture, str) else io.BytesIO(base64.b64decode(picture["base64"]))
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise too_big
            return _as_rgb(ImageOps.exif_transpose(opened))
    except Image.DecompressionBombError:
        raise too_big from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UserError(f"cannot read the picture {name} ({brief(error)}). Save it as JPEG or PNG.") from None


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip it to white.
        values = np.asarray(picture)
        bits = next(bits for bits in (8, 10, 12, 14, 16) if int(values.max()) < 2**bits)  # Sensors seldom fill all 16.
        picture = Image.fromarray((values >> (bits - 8)).astype(np.uint8))
    if picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no fixed range")
    if picture.has_transparency_data:  # What lies under a clear pixel is often black, as the drawing is.
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
