"""What a task makes of a row, and of several examples."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from plainloop.rng import fork_rng, mix_seeds
from plainloop.tensors import to_device


@dataclass
class Example:
    """One model input. A row gives one, or several when it is split. Every value must be plain JSON."""

    inputs: dict[str, Any]  # Whatever the task's `collate` needs.
    length: int  # Its cost in a token budget.
    targets: int  # The number of terms in its loss.
    reference: Any = None  # The row's own answer, for metrics.
    prompt: list[int] | None = None  # Where generation starts, for tasks that generate.
    labelled: bool = True  # False: the row has no answer, and is only predicted.
    too_long: str | None = None  # Why it had to be truncated, if it was. data.too_long decides what follows.
    group: dict[str, str | None] = field(default_factory=dict)
    answer_tokens: int = 0  # Of its longest answer, for a task that generates.
    chat: dict[str, Any] | None = None  # For an episode: the prompt's `messages`, and the `tools`' schemas.
    call_prompts: list[list[int]] = field(default_factory=list)  # Those of the row's earlier turns that call a tool.
    has_no_loss: bool = False  # Its answer gives no targets, and is only compared with the prediction.
    started: str = ""  # The start of the answer, if the prompt ends in that.
    # The loader and the loops fill in the rest.
    index: int = 0
    where: str = ""
    hash: str = ""
    row: dict[str, Any] = field(default_factory=dict)  # Every column, as the file has it.
    new_tokens: int = 0  # Most tokens to generate in this evaluation.
    may_call: bool = False  # Whether tool calls are looked for in the generated text.
    source: str = ""  # In a mix, the name of its source.
    references: list[str] | None = None  # Every accepted answer, if the row lists them.
    sample: int = 0  # Which of the row's samples is being drawn.
    seed: tuple[int, ...] = ()  # The run's seed, the step (0 in evaluation), and which of its examples this is.
    samples: int = 1  # How many texts are to be generated from it at once.
    is_skipped: bool = False  # In training: its targets count in the step's divisor, but it is not computed.
    in_training: bool = False  # For `collate`, which has no model to ask.
    is_trial: bool = False  # In the memory trial before step 1.
    is_spare: bool = False  # Beyond the step's own rows, for a `rollout` that may need more.

    @property
    def cost(self) -> int:
        return self.length + self.samples * self.new_tokens

    def generator(self) -> torch.Generator:
        """Random numbers of this example's own: the same on any split, new at each step, alike in every evaluation."""
        return torch.Generator().manual_seed(mix_seeds(self.seed))


@dataclass
class Sample(Example):
    """A prompt and what the model wrote after it, which is its target. It keeps the prompt's row and reference."""

    prompt_index: int = 0  # Which of the step's prompts it answers. `sample` is its number among that one's samples.
    ids: list[int] = field(default_factory=list)  # Through the stop token.
    text: str = ""
    raw: str = ""  # The text with its thought and its special tokens.
    thought: str | None = None
    cut_off: bool = False
    temperature: float = 1.0  # It is scored at the one that it was drawn at.
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)  # The parts of a reward that has several.
    failure: str | None = None  # Why it could not be judged. It then has no reward.
    messages: list[dict[str, Any]] | None = None  # Of an episode. Its `ids` have the tokens between turns too.
    figures: dict[str, float] = field(default_factory=dict)  # For the log, which has their mean.
    seconds: dict[str, float] = field(default_factory=dict, compare=False)  # Its share of each kind of work's time.


def sequences_of(example: Example) -> list[dict[str, Any]]:
    """An example is one sequence, unless it was made by `CausalLM.together`."""
    return [example.inputs, *example.inputs.get("others", [])]


Reduction = Callable[[Tensor, Tensor], Tensor]  # (logits [n, vocabulary], targets [n]) -> a value per token


@dataclass
class Batch:
    examples: list[Example]
    tensors: dict[str, Tensor]
    is_filler: bool = False  # It counts for nothing, and only keeps a sharded model's ranks in step.
    replay: Any = None  # For a loss over the whole step. See training/step_loss.py.
    # The model that is evaluated or sampled from. A teacher that scores the batch too keeps no KV cache or metrics.
    measured: nn.Module | None = None
    reductions: dict[str, Reduction] = field(default_factory=dict)  # The per-token metrics, by name.
    prefixes: Any = None  # A PrefixCache, for a batch of prompts that go on from earlier ones.
    originals: dict[str, tuple[Tensor, Tensor, int]] = field(default_factory=dict, repr=False)  # See `on_cpu`.

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise KeyError(
                f"The batch has no '{name}', only {list(self.tensors)}. Columns are in batch.examples[n].row"
            )
        return self.tensors[name]

    def to(self, device: torch.device) -> "Batch":
        tensors = {name: to_device(tensor, device) for name, tensor in self.tensors.items()}
        originals = dict(self.originals)
        for name, moved in tensors.items():
            if moved is not self.tensors[name]:
                originals[name] = self.tensors[name], moved, moved._version
        return replace(self, tensors=tensors, originals=originals)

    def on_cpu(self, name: str) -> Tensor:
        """Reading from a GPU waits for all its work, so the original serves unless the tensor was changed since."""
        tensor = self[name]
        if name in self.originals:
            original, moved, version = self.originals[name]
            if tensor is moved and tensor._version == version:
                return original.cpu()
        return tensor.cpu()

    def pin_memory(self) -> "Batch":
        return replace(self, tensors={name: tensor.pin_memory() for name, tensor in self.tensors.items()})


Collate = Callable[[list[Example]], dict[str, Tensor]]


def make_batch(collate: Collate, examples: list[Example]) -> Batch:
    """What `collate` draws depends on these examples' seeds alone, and not on which process runs it or when."""
    seed = mix_seeds([number for example in examples for number in example.seed])
    with fork_rng(seed), torch.autocast("cpu", enabled=False):  # A loader worker has no autocast either.
        return Batch(examples, collate(examples))


def pad(rows: list[list[int]], value: int, left: bool = False) -> Tensor:
    width = max(map(len, rows))
    padded = [[value] * (width - len(row)) + row if left else row + [value] * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.long)


def pad_inputs(rows: list[list[int]], pad_id: int, left: bool = False) -> dict[str, Tensor]:
    """The mask comes from positions, never from ids: the pad token may also be a real one."""
    return {"input_ids": pad(rows, pad_id, left), "attention_mask": pad([[1] * len(row) for row in rows], 0, left)}


def pad_encodings(encodings: list[dict[str, Any]], pad_id: int) -> dict[str, Tensor]:
    """For what a tokenizer made of a text or a pair. Some models take token_type_ids to tell a pair's texts apart."""
    tensors = pad_inputs([encoding["input_ids"] for encoding in encodings], pad_id)
    if "token_type_ids" in encodings[0]:
        tensors["token_type_ids"] = pad([encoding["token_type_ids"] for encoding in encodings], 0)
    return tensors
