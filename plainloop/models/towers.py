"""Language models that carry a vision or audio tower. Trained on text, they are still loaded and saved whole."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoProcessor,
    PreTrainedModel,
)

from plainloop.config import Model
from plainloop.errors import UserError, choices
from plainloop.models.load import Tokenizer, load_part
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.origins import base_of, described_by, find_file

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def needs_multimodal_class(options: Model, with_towers: bool) -> bool:
    """Whether AutoModelForCausalLM would refuse this model, or drop a tower that is wanted."""
    config: Any = type(load_part(AutoConfig, options))
    if config not in MODEL_FOR_MULTIMODAL_LM_MAPPING or config not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config in MODEL_FOR_MULTIMODAL_LM_MAPPING
    if adapter := find_file(described_by(options), "adapter_model.safetensors"):  # It fits one of the two.
        with safe_open(adapter, "pt") as weights:
            with_towers = any(".language_model." in name for name in weights.keys())  # noqa: SIM118
    return with_towers and MODEL_FOR_MULTIMODAL_LM_MAPPING[config] is not MODEL_FOR_CAUSAL_LM_MAPPING[config]


def load_processor(options: Model, tokenizer: Tokenizer, held: Any) -> Any:
    """With a copy of `tokenizer` that can pad."""
    processor = load_part(AutoProcessor, options, held, **options.processor_kwargs)
    parts = [processor, *(getattr(processor, name, None) for name in ("image_processor", "feature_extractor"))]
    known = sorted({key for part in parts if part for key in dir(part) if not key.startswith("_")})
    if key := min(options.processor_kwargs.keys() - set(known), default=None):
        settings = [key for part in parts if part for key in vars(part) if not key.startswith("_")]
        raise UserError(f"model.processor_kwargs: the processor has no '{key}'. It has {choices(key, settings)}")
    processor.tokenizer = copy.deepcopy(tokenizer)
    processor.tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if options.chat_template:
        processor.chat_template = tokenizer.chat_template
    return processor


def copy_processor(options: Model, folder: Path) -> None:
    """As files, since loading a processor can need packages that text does not."""
    for name in _PROCESSOR_FILES:
        sources = filter(None, [described_by(options), base_of(options)])
        if file := next(filter(None, (find_file(source, name) for source in sources)), None):
            shutil.copyfile(file, folder / name)


@contextmanager
def remembering_towers(model: PreTrainedModel, seen: dict[str, Any]) -> Iterator[None]:
    """Given the very tensor that it had last time, a tower answers from `seen`. So generation does not run it again."""
    base = without_lora_wrapper(model).base_model

    def remembering(kind: str, tower: Any) -> Any:
        @wraps(tower)  # `generate` reads its signature.
        def call(*arguments: Any, **options: Any) -> Any:
            given = next(filter(torch.is_tensor, [*arguments, *options.values()]), None)
            if given is None or seen.get(kind, [None])[0] is not given:
                seen[kind] = given, tower(*arguments, **options)
            return seen[kind][1]

        return call

    with ExitStack() as patches:
        for kind, part in (("image", "vision_tower"), ("audio", "audio_tower")):
            # Most families have a method for it. Qwen2-Audio calls its tower directly.
            for owner, name in ((base, f"get_{kind}_features"), (getattr(base, part, None), "forward")):
                if hasattr(owner, name):
                    patches.enter_context(patch.object(owner, name, remembering(kind, getattr(owner, name))))
                    break
        yield
