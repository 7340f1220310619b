"""What the training and evaluation loops ask of a task: load, encode, collate, score and generate."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from config import Config
from errors import UserError
from loading.columns import Fields
from loading.examples import Batch, Example
from loading.rows import digest
from loading.sources import RowSource
from metrics import find_metrics
from modeling.generation import Generated
from modeling.pretrained import add_lora, load_part, load_tokenizer, position_limit


@dataclass
class Scores:
    """A batch, reduced. Logits never leave `score`."""

    loss: Tensor  # Per example, summed over its targets.
    objective: Tensor | None = None  # What training minimizes, summed over the batch. None: the loss.
    values: dict[str, Any] = field(default_factory=dict)  # Per example; becomes Record.values.
    predictions: list[Any] | None = None  # Per example, for tasks that predict without generating.
    context: Any = None  # Work that `generate` can reuse, such as an encoder's output.


def sum_by_example(values: Tensor, owners: Tensor, examples: int) -> Tensor:
    dtype = torch.float32 if values.device.type == "mps" else torch.float64
    return values.new_zeros(examples, dtype=dtype).index_add_(0, owners, values.to(dtype))


class Task(ABC):
    auto_class: Any  # The transformers class that loads the model.
    roles: tuple[str, ...]  # The columns that it reads.
    produces: tuple[str, ...] = ()  # What metrics can ask for: "tokens", "text", "labels" or "tags".
    usual_metrics: tuple[str, ...] = ()
    lora_task: str | None = None  # peft's name for it.
    skips_parameters = False  # True if a batch may leave part of the model unused.

    def __init__(self, config: Config) -> None:
        self.config = config
        if config.eval.metrics is None:
            config.eval.metrics = list(self.usual_metrics)
        self.model_config = load_part(AutoConfig, config.model)
        self.tokenizer = load_tokenizer(config.model)
        self.pad_id = self.tokenizer.pad_token_id or 0  # Padding is masked by position, so any id serves.
        self.position_limit = position_limit(self.model_config, self.tokenizer)
        self.max_length = config.model.max_length or min(self.position_limit, 4096)
        if self.max_length > self.position_limit:
            raise UserError(
                f"model.max_length is {self.max_length}, but the model takes {self.position_limit}. Lower it."
            )
        self.reductions = {
            name: reduction
            for names in [config.eval.metrics, *config.eval.metrics_for.values()]
            for metric in find_metrics(names, config).values()
            for name, reduction in metric.reductions.items()
        }
        self.prepared_model: Any = None

    @abstractmethod
    def encode(self, fields: Fields) -> list[Example]:
        """One row to examples, cut to fit and marked `too_long` if need be. Raise UserError for a bad row."""

    @abstractmethod
    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Examples to tensors on the CPU. This may run in a loader worker."""

    @abstractmethod
    def score(self, model: Any, batch: Batch) -> Scores:
        """Run the model and reduce its output. Training and evaluation share this."""

    def generate(self, model: Any, batch: Batch, scores: Scores) -> list[Generated]:
        raise NotImplementedError(f"{type(self).__name__} produces text, so it must define generate()")

    def study(self, sources: list[RowSource]) -> None:  # noqa: B027
        """Look at the data before it is encoded, as a classifier does for its labels."""

    def prepare(self, model: Any) -> None:
        """Called once before a model is scored, when it is on its device."""
        self.prepared_model = model

    def show(self, example: Example) -> str:
        """The example as the model sees it, with its targets in [[ ]]."""
        return self.tokenizer.decode(example.inputs.get("input_ids", []))

    def known_columns(self) -> list[str]:
        return [*self.roles, *self.config.data.columns.values()]

    def fingerprint(self) -> list[Any]:
        """Everything but the rows and the code that can change what `encode` returns."""
        tokenizer, options = self.tokenizer, self.config.model
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = digest(backend.to_str() if backend else tokenizer.get_vocab())
        template = [tokenizer.chat_template, options.chat_template_kwargs]
        return [vocabulary, tokenizer.special_tokens_map, template, self.max_length, options.language]

    def excess(self, length: int) -> str | None:
        return f"{length} tokens, over model.max_length {self.max_length}" if length > self.max_length else None

    def model_arguments(self) -> dict[str, Any]:
        return {}

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> Any:
        """Weights that are trained are fp32, whatever the checkpoint's type: AdamW loses small updates in bf16."""
        options = self.config.model
        arguments = self.model_arguments() | options.kwargs
        arguments.pop("torch_dtype", None)
        arguments["dtype"] = frozen_dtype if options.lora else torch.float32
        model = load_part(self.auto_class, options, **arguments)
        if options.add_tokens and len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(self.tokenizer))
        if self.config.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{type(model).__name__} does not support train.gradient_checkpointing. Turn it off.")
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return add_lora(model, options.lora, self.lora_task, bool(options.add_tokens)) if options.lora else model

    def save(self, model: Any, folder: Path) -> None:
        """Write a folder that from_pretrained loads. With LoRA it holds the adapters."""
        adapters = (
            {"save_embedding_layers": bool(self.config.model.add_tokens)} if hasattr(model, "get_base_model") else {}
        )
        model.save_pretrained(folder, **adapters)
        self.tokenizer.save_pretrained(folder)
        if adapters and model.can_generate():
            model.generation_config.save_pretrained(folder)
