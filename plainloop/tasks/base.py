"""What the two loops ask of a task: encode a row, collate examples, and score a batch.

A task may also define any of these. The loops look for them, so the base class has none.

generate(model, batch, scores) -> list[Generated]
    A text for each example.
before_scoring(model, examples, run_on)
    A pass over an evaluation set, before `score` gets its rows. Every rank gets all examples.
rollout(model, examples, step) -> list[Example]
    Turns a step's examples into those that are trained on. See training/rollouts.py.
    If the task sets `spare_rows`, so many further examples come with them, marked `is_spare`.
vectors(model, batch) -> list[Tensor], and step_loss(vectors, examples) -> Tensor
    A loss over the whole step, which trains in place of `score`. See training/step_loss.py.
optimizers(model) -> list[Optimizer]
    In place of AdamW. Each trained weight belongs to one of them.
state_dict() and load_state_dict(state)
    Whatever the task carries from step to step. A checkpoint keeps each rank's.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from plainloop.batch import Batch, Example, pad_inputs
from plainloop.config import DEFAULT_MODEL, Config, Model, RunConfig, updated, with_defaults
from plainloop.console import say
from plainloop.data.fields import Fields
from plainloop.data.rows import RowSource
from plainloop.errors import UserError
from plainloop.hashes import digest
from plainloop.limits import check_limits
from plainloop.models.build import build_model
from plainloop.models.dropout import turn_off_dropout
from plainloop.models.held import held_config, held_tokenizer
from plainloop.models.layers import in_evaluation_mode
from plainloop.models.load import frozen_copy, load_model_config, load_tokenizer, position_limit
from plainloop.models.lora import without_lora_wrapper
from plainloop.models.quantize import keep_packing
from plainloop.models.references import describe_reference, recorded_reference
from plainloop.models.save import save_configs
from plainloop.models.second import check_second_model, load_second_model
from plainloop.models.settings import read_settings, save_settings, with_saved_settings
from plainloop.record import Record
from plainloop.rng import fork_rng, mix_seeds
from plainloop.runners.base import Runner
from plainloop.runners.probes import probe_rows
from plainloop.scores import Generated, Result, Scores
from plainloop.validation import as_written, build

# Runs a function of a batch on any examples, shared out among the ranks. It returns a row for each, in their order.
RunOn = Callable[[Callable[[Batch], Tensor], list[Example]], Tensor]

_OF_TRAINER = {
    "compute_loss": "Make the loss in `score`: see docs/extending.md.",
    "training_step": "Edit `train_step` in train.py.",
    "prediction_step": "Evaluation calls `score` and `generate`.",
    "compute_metrics": "Name a function of yours in eval.metrics.",
    "create_optimizer": "Define `optimizers`, as recipes/muon.py does.",
}


class Task(ABC):
    auto_class: Any  # The transformers class that loads the model.
    roles: tuple[str, ...]  # The columns that it reads.
    produces: tuple[str, ...] = ()  # What metrics can ask for: "tokens", "text", "labels", "tags" or "choices".
    usual_metrics: tuple[str, ...] = ()
    best_metric: str | None = None  # What picks best/ if checkpoint.best is unset. None: the first on the output.
    outputs: tuple[str, ...] = ("prediction",)  # The columns that `output` may give.
    answer_role: str | None = None  # The role that the first of a row's `references` fills, if it has no column.
    Options: Any = None  # A dataclass for task_options. The task then has them, checked, as `self.options`.
    has_tokenizer = True  # False for a task with another processor, or none.
    lora_task: str | None = None  # peft's name for it.
    head_modules: tuple[str, ...] = ()  # Under LoRA, these are trained whole.
    rows_at_once = 2048  # The most results that a rank gathers at a time. Lower it if each is large.
    _is_from_the_hub = True  # False for a PlainTask.

    def __init__(self, config: Config) -> None:
        if self.Options is None and config.task_options:
            raise UserError(f"task_options: the task {config.task} has none. Remove them, or give it an Options class.")
        _refuse_trainers_methods(type(self))
        self.options: Any = build(self.Options, config.task_options, "task_options") if self.Options else None
        check_limits(self.options, "task_options")
        self.config = self.resolve(RunConfig.of(config))

        model, given = self.config.model, self.config.given
        if model.add_tokens and not self.has_tokenizer:
            raise UserError(f"model.add_tokens does not fit the task {config.task}, which has no tokenizer.")
        self.model_config: Any = None
        if self._is_from_the_hub:
            self.model_config = load_model_config(model) if given.model is None else held_config(given.model)
        self.tokenizer: Any = load_tokenizer(model, held_tokenizer(given)) if self.has_tokenizer else None
        self.pad_id: int = getattr(self.tokenizer, "pad_token_id", 0) or 0  # Padding is masked, so any id serves.
        self.position_limit = position_limit(self.model_config, self.tokenizer) if self.has_tokenizer else 10**9
        self.max_length = model.max_length or min(self.position_limit, 4096)
        if self.max_length > self.position_limit:
            raise UserError(
                f"model.max_length is {self.max_length}, but the model takes {self.position_limit}. Lower it."
            )

        # A run's identity includes the weights of these models, and the rows of these task_options.
        self.other_models: list[Model] = []
        self.other_sources: dict[str, RowSource] = {}
        self.loaded_names: set[str] = set()  # Of the parameters that `Task.load_model` gave. A subclass may add more.
        self._runners: WeakKeyDictionary[nn.Module, Runner] = WeakKeyDictionary()
        self._reference: dict[str, Any] | None = None  # What a saved model is told of `load_reference`'s model.
        self._is_prepared = False

    def resolve(self, config: RunConfig) -> RunConfig:
        """The config with a value for each key that was left unset. `fit_to_data` sets the one that needs the data."""
        changes: dict[str, Any] = {"task_options": as_written(self.options)}
        if not config.model.name and self._is_from_the_hub:
            changes["model.name"] = DEFAULT_MODEL
        config = with_defaults(
            updated(config, changes),
            {"eval.metrics": list(self.usual_metrics), "eval.normalizer": "none", "data.split_seed": 0},
        )
        return with_saved_settings(config)

    # From rows to examples

    def study(self, sources: list[RowSource]) -> None:  # noqa: B027
        """Look at the data before it is encoded, as a classifier does for its labels."""

    def fit_to_data(self, longest: int, token_passes: int) -> None:
        """Unless it is set, the limit on new tokens fits the data's longest answer, and what the model has learnt."""
        self.config = replace(self.config, token_passes=token_passes)
        if not hasattr(self, "generate"):
            return
        learnt = read_settings(self.config.model).get("generate", {}).get("max_new_tokens") or 0
        limit = max(longest * 3 // 2 + 16, 64) if longest else learnt or (256 if hasattr(self, "rollout") else 1024)
        self.config = with_defaults(self.config, {"eval.generate.max_new_tokens": max(limit, learnt)})

    @abstractmethod
    def encode(self, fields: Fields) -> list[Example]:
        """One row to examples, cut to fit and marked `too_long` if need be. Raise UserError for a bad row."""

    def excess(self, length: int) -> str | None:
        """For `Example.too_long`."""
        return f"{length} tokens, over model.max_length {self.max_length}" if length > self.max_length else None

    def fingerprint(self) -> list[Any]:
        """Everything but the rows and the code that can change what `encode` returns."""
        if not self.has_tokenizer:
            return []
        tokenizer, options = self.tokenizer, self.config.model
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = digest(backend.to_str() if backend else tokenizer.get_vocab())
        template = [tokenizer.chat_template, options.chat_template_kwargs]
        limits = [self.max_length, self.position_limit]
        return [vocabulary, tokenizer.special_tokens_map, template, limits, options.language]

    def show(self, example: Example) -> str:
        """The example as the model sees it, with its targets in [[ ]]."""
        if not self.has_tokenizer:
            return str(example.inputs)
        return self.tokenizer.decode(example.inputs.get("input_ids", []))

    # From examples to scores

    @abstractmethod
    def collate(self, examples: list[Example]) -> dict[str, Tensor]:
        """Examples to tensors on the CPU. This may run in a loader worker."""

    @abstractmethod
    def score(self, model: PreTrainedModel, batch: Batch) -> Scores:
        """Run the model and reduce its output. Training and evaluation share this."""

    def join_results(self, examples: list[Example], results: list[Result]) -> Result:
        """The fields of a row's Record, from the results of its examples. Sums add up, and the last gives the rest."""
        *earlier, joined = results
        for result in earlier:
            values = {name: value + result["values"][name] for name, value in joined["values"].items()}
            joined = joined | {"loss": joined["loss"] + result["loss"], "values": values}
        return joined

    def output(self, record: Record, examples: list[Example]) -> dict[str, Any]:
        """The columns that predict.py adds to a row."""
        return {"prediction": record.prediction}

    # The model

    def fit_to_memory(self, gathers: Any) -> None:
        """Before the model is loaded: see `RunConfig.gathers`."""
        self.config = replace(self.config, gathers=gathers)

    def model_class(self, options: Model) -> Any:
        return getattr(self, "auto_class", None)

    def model_arguments(self) -> dict[str, Any]:
        """For from_pretrained."""
        return {}

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        model = build_model(
            self.config,
            self.model_class(self.config.model),
            self.model_arguments(),
            frozen_dtype,
            self.lora_task,
            self.head_modules,
            vocabulary_size=len(self.tokenizer) if self.has_tokenizer else 0,
        )
        self.loaded_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        return model

    def prepare(self, model: PreTrainedModel) -> None:
        """Called once, with the model that is to be trained: on its device, and before any checkpoint is loaded."""
        self.runner_for(model)

    def prepare_once(self, model: PreTrainedModel) -> None:
        if not self._is_prepared:
            self.prepare(model)
            self._is_prepared = True

    def peak_lr_of(self, parameter_name: str) -> float | None:
        """A learning rate of the parameter's own, which follows the same schedule. None: train.lr."""
        return None

    def save_parts(self, model: PreTrainedModel, folder: Path) -> None:
        """All but the weights. Checkpoints get these too, so that each can be given as model.name."""
        if self.model_config is not None:
            save_configs(model, folder, self.config.model)
        if self.has_tokenizer:
            self.tokenizer.save_pretrained(folder)
        save_settings(self.config, as_written(self.options), list(self.other_sources), self._reference, folder)

    # Running it

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Model inputs of a few tokens, for the start-up checks."""
        rows = [probe_rows(self.tokenizer, seed, self.position_limit)[0] for seed in range(2)]
        return pad_inputs(rows, self.pad_id)

    def make_runner(self, model: PreTrainedModel) -> Runner:
        return Runner(model)

    def runner_for(self, model: PreTrainedModel) -> Any:
        """The runner of any model, be it a teacher or an average. The first call checks the model."""
        model = without_lora_wrapper(model)
        if model not in self._runners:
            runner = self.make_runner(model)
            keep_packing(model)  # It may be one that the user has loaded.
            with torch.no_grad(), in_evaluation_mode(model):
                runner.check()
            runner.choose_compiling(self.config.train.compile, self.config.token_passes)
            self._runners[model] = runner
        return self._runners[model]

    # A second model

    def load_frozen(self, name: str, beside: PreTrainedModel) -> Any:
        """A second model, such as a teacher, on the device of the first. Call it in `prepare`; give it to `score`."""
        check_second_model(name, self.tokenizer, self.max_length)
        return self._load_second(Model(name), beside)

    def load_reference(self, name: str | None, beside: PreTrainedModel) -> Any:
        """The model to compare with: the one named, or else `beside` as its training began. Call it in `prepare`.

        A saved model notes its reference, and is evaluated against that one. Training it further starts a new one.
        """
        if not (name or self.config.trains):
            if recorded := recorded_reference(self.config.model, self.model_config):
                options, seed = recorded
                with fork_rng(mix_seeds([seed])):  # For the embeddings of added tokens.
                    return self._load_second(options, beside)
            say(f"Note: '{self.config.model.name}' names no reference, so it is compared with itself.")
        reference = self.load_frozen(name, beside) if name else frozen_copy(beside)
        self._reference = describe_reference(Model(name) if name else self.config.model, self.config.seed)
        return reference

    def _load_second(self, options: Model, beside: PreTrainedModel) -> nn.Module:
        self.other_models.append(options)
        return load_second_model(self.model_class(options), options, self.lora_task, beside)

    def turn_off_dropout(self, model: PreTrainedModel) -> None:
        """Of every kind, for a loss that needs the model's exact probabilities. Call it before step 1."""
        turn_off_dropout(model, self.probe(model))


def _refuse_trainers_methods(task: type) -> None:
    """Unless the task calls one itself, nothing would."""
    methods = [value for parent in task.__mro__ for value in vars(parent).values() if inspect.isfunction(value)]
    called = {name for method in methods for name in inspect.unwrap(method).__code__.co_names}
    for name, advice in _OF_TRAINER.items():
        if hasattr(task, name) and name not in called:
            raise UserError(f"{task.__name__} defines {name}, as for Trainer, and it would never be called. {advice}")


def generate_in_rounds(
    task: Any, model: PreTrainedModel, batch: Batch, scores: Scores, count: int
) -> list[list[Generated]]:
    """`count` texts for each example. Each round starts from the same `scores`."""
    rounds = []
    for number in range(count):
        examples = [replace(example, sample=number) for example in batch.examples]
        texts = task.generate(model, replace(batch, examples=examples), scores)
        if len(texts) != len(examples):
            raise UserError(
                f"`generate` must give one text for each example, but gave {len(texts)} for {len(examples)}."
            )
        rounds.append(texts)
    return [list(texts) for texts in zip(*rounds, strict=True)]
