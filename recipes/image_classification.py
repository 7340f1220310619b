"""One class, or several, for a picture: from a folder for each class, or a table. Training sees random crops."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForImageClassification, PreTrainedModel

from plainloop.batch import Example
from plainloop.config import Config, limited
from plainloop.console import say
from plainloop.data.fields import Fields
from plainloop.data.media import find_file
from plainloop.data.pictures import read_picture
from plainloop.data.rows import RowSource
from plainloop.models.load import load_part
from plainloop.runners.classifier import ClassifierRunner
from plainloop.tasks.classification import Classification


class ImageClassification(Classification):
    auto_class = AutoModelForImageClassification
    roles = ("image", "label")
    has_tokenizer = False
    head_suffix = "ForImageClassification"
    lora_task = None
    head_modules = ("classifier",)

    @dataclass
    class Options:
        crop: float = limited(0.8, above=0, at_most=1)  # The least share of each side that a training crop keeps.
        flip: bool = False  # Whether half of the training pictures are mirrored.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        options, held = self.config.model, self.config.given.tokenizer
        held = getattr(held, "image_processor", held)
        self.processor = load_part(AutoImageProcessor, options, held, **options.processor_kwargs)

    def needs_a_new_head(self, own: list[str], source: RowSource) -> bool:
        """Nearly every picture model comes with ImageNet's classes. It keeps them only for data that has them."""
        if source.streamed:
            return False
        return not all(name in own or name.isdecimal() for name in self.find_labels(source))

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.processor.to_json_string()]

    def pixels(self, pictures: list[Image.Image]) -> dict[str, Tensor]:
        return {"pixel_values": self.processor(pictures, return_tensors="pt")["pixel_values"]}

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        return self.pixels([Image.radial_gradient("L").convert("RGB")])

    def encode_inputs(self, fields: Fields) -> tuple[dict[str, Any], int, str | None]:
        file = find_file(fields.value("image"), fields.source_row.folder, "image")
        read_picture(file)  # So that a bad one shows before step 1.
        side = getattr(self.model_config, "image_size", 224)
        patch = getattr(self.model_config, "patch_size", 16)
        return {"image": file}, (side // patch) ** 2 if isinstance(side, int) and isinstance(patch, int) else 196, None

    def augment(self, picture: Image.Image, generator: torch.Generator) -> Image.Image:
        *sides, left, top, mirror = torch.rand(5, generator=generator).tolist()
        shares = [self.options.crop + (1 - self.options.crop) * side for side in sides]
        width, height = (max(1, round(share * size)) for share, size in zip(shares, picture.size, strict=True))
        left, top = round(left * (picture.width - width)), round(top * (picture.height - height))
        picture = picture.crop((left, top, left + width, top + height))
        return ImageOps.mirror(picture) if self.options.flip and mirror < 0.5 else picture

    def collate_inputs(self, examples: list[Example]) -> dict[str, Tensor]:
        pictures = []
        for example in examples:
            picture = read_picture(example.inputs["image"])
            pictures.append(self.augment(picture, example.generator()) if example.in_training else picture)
        return self.pixels(pictures)

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        if self.config.trains and any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
            say("Note: this model has batch norms, so its training depends on how a step is cut into micro-batches.")
        return ClassifierRunner(model, self.probe(model), probe_batch=None)

    def show(self, example: Example) -> str:
        file = example.inputs["image"]
        return f"{file if isinstance(file, str) else 'a picture'}{super().show(example)}"

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        super().save_parts(model, folder)
        self.processor.save_pretrained(folder)
