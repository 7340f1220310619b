"""What the training and evaluation loops ask of a task: load, encode, collate, score and generate."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, is_dataclass, replace
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig

from _released import OldTask, keep_overrides
from arguments import parse_task_options
from config import Config, Model
from console import say
from errors import UserError
from loading.columns import Fields
from loading.examples import Batch, Example, pad_inputs
from loading.randomness import borrowing_generators, mix_seeds
from loading.rows import digest
from loading.sources import RowSource, open_source
from metrics import Record, find_metrics
from modeling._dropout import turn_off_dropout
from modeling._saved_settings import describe_reference, recorded_reference, save_settings, take_saved_settings
from modeling.generation import Generated
from modeling.head import compute_dtype
from modeling.lora import (
    add_lora,
    has_adapter,
    make_trainable,
    save_adapter,
    save_adapter_configs,
    without_lora_wrapper,
)
from modeling.module_modes import in_evaluation_mode
from modeling.origins import base_of, find_file
from modeling.pretrained import (
    frozen_copy,
    grow_embeddings,
    load_model_config,
    load_part,
    load_tokenizer,
    load_weights,
    position_limit,
)
from modeling.probes import probe_rows
from modeling.quantized import is_quantized, keep_packing, will_be_quantized
from modeling.scores import Scores
from modeling.weights import ADDED, added_parameters, planned_dtype
from runners.base import Runner, RunnerOptions

# Runs a function of a batch on any examples, shared out among the ranks. It returns a row for each, in their order.
RunOn = Callable[[Callable[[Batch], Tensor], list[Example]], Tensor]


class Task(OldTask, ABC):
    auto_class: Any  # The transformers class that loads the model.
    roles: tuple[str, ...]  # The columns that it reads.
    produces: tuple[str, ...] = ()  # What metrics can ask for: "tokens", "text", "labels" or "tags".
    usual_metrics: tuple[str, ...] = ()
    lora_task: str | None = None  # peft's name for it.
    skips_parameters = False  # For information only: any batch may leave part of the model unused.
    rows_at_once = 2048  # The most results that a rank gathers at a time. Lower it if each is large.
    Options: Any = None  # A dataclass for task_options. The task then has them, checked, as `self.options`.
    shares_starts = False  # Whether `score` computes once what the `input_ids` of a batch start with.
    answer_role: str | None = None  # The role that the first of a row's `references` fills, if it has no column.
    budgets: Any = None  # The default token budgets for the prepared model, on this hardware.
    with_towers = True  # False in a run of format 1, whose checkpoints may hold a model's text part alone.
    loads_as_stored = False  # True if the model is to be sharded: each rank then widens only its share to fp32.
    best_metric: str | None = None  # What picks best/ if checkpoint.best is unset. None: the loss.
    outputs: tuple[str, ...] = ("prediction",)  # The columns that `output` may give.
    predicts = False  # True under predict.py, where a row's own answer is not read.
    has_tokenizer = True  # False for a task with another processor, or none.
    is_from_the_hub = True  # See tasks/plain.py.
    head_modules: tuple[str, ...] = ()  # Under LoRA, these are trained whole.

    def __init__(self, config: Config) -> None:
        self.config = config
        self.trains = bool(config.data.train) or not config.data.eval  # Until `load_sets` knows it for sure.
        if is_dataclass(self.Options):
            self.options = parse_task_options(self.Options, config.task_options)
            config.task_options = json.loads(json.dumps(asdict(self.options), default=_as_written))  # With defaults.
        elif config.task_options:
            raise UserError(f"task_options: the task {config.task} has none. Remove them, or give it an Options class.")
        if config.eval.metrics is None:
            config.eval.metrics = list(self.usual_metrics)
        take_saved_settings(config, self.trains)
        if config.model.add_tokens and not self.has_tokenizer:
            raise UserError(f"model.add_tokens does not fit the task {config.task}, which has no tokenizer.")
        self.model_config: Any = load_model_config(config.model) if self.is_from_the_hub else None
        self.tokenizer: Any = load_tokenizer(config.model) if self.has_tokenizer else None
        self.pad_id = getattr(self.tokenizer, "pad_token_id", 0) or 0  # Padding is masked by position: any id serves.
        self.position_limit = position_limit(self.model_config, self.tokenizer) if self.has_tokenizer else 10**9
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
        self.counts_bytes = "bits_per_byte" in chain(config.eval.metrics, *config.eval.metrics_for.values())
        self.prepared_model: Any = None
        self.runner: Any = None  # That of the prepared model.
        self._runners: WeakKeyDictionary[Any, Runner] = WeakKeyDictionary()
        self._loaded_names, self._added = set[str](), dict[str, Tensor]()
        self.other_models: list[Model] = []  # Their weights are part of the run's identity too.
        self.other_sources: dict[str, RowSource] = {}  # And so are these rows.
        self._reference: dict[str, Any] | None = None  # What a saved model is told of `load_reference`'s model.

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

    def generate_samples(self, model: Any, batch: Batch, scores: Scores, count: int) -> list[list[Generated]]:
        """Several texts for each example. Each round starts from the same `scores`."""
        rounds = []
        for number in range(count):
            examples = [replace(example, sample=number) for example in batch.examples]
            rounds.append(self.generate(model, replace(batch, examples=examples), scores))
            if len(rounds[-1]) != len(examples):
                raise UserError(
                    f"`generate` must give one text for each example, but gave {len(rounds[-1])} for {len(examples)}."
                )
        return [list(texts) for texts in zip(*rounds, strict=True)]

    @property
    def generates(self) -> bool:
        return type(self).generate is not Task.generate

    def vectors(self, model: Any, batch: Batch) -> list[Tensor]:
        """For `step_loss`: each example's vectors, as [their number, their width]."""
        raise NotImplementedError(f"{type(self).__name__} has a step_loss, so it must define vectors()")

    def step_loss(self, vectors: list[Tensor], examples: list[Example]) -> Tensor:
        """Each example's loss, from the vectors of the whole step. If defined, it trains in place of `score`."""
        raise NotImplementedError

    @property
    def has_step_loss(self) -> bool:
        return type(self).step_loss is not Task.step_loss

    def before_scoring(self, model: Any, examples: Iterable[Example], run_on: RunOn) -> None:
        """A pass over an evaluation set, before `score` gets its rows. Every rank gets all examples."""

    def join_results(self, examples: list[Example], results: list[dict[str, Any]]) -> dict[str, Any]:
        """The fields of a row's Record, from those of its examples. Sums add up, and the last gives the rest."""
        *earlier, joined = results
        for result in earlier:
            values = {name: value + result["values"][name] for name, value in joined["values"].items()}
            joined = joined | {"loss": joined["loss"] + result["loss"], "values": values}
        return joined

    def open_other_rows(self, option: str, path: str) -> RowSource:
        """A file that task_options names."""
        self.other_sources[f"task_options.{option}"] = source = open_source(path, self.config, list(self.roles))
        return source

    def read_other_rows(self, source: RowSource | None, read: Callable[[Fields], Any]) -> Iterable[Any]:
        for row in source or ():
            try:
                if row.problem:
                    raise UserError(row.problem)
                yield read(Fields(row, self.config.data.columns, training=False))
            except UserError as error:
                raise UserError(f"{row.where}: {error}") from None

    def output(self, record: Record, examples: list[Example]) -> dict[str, Any]:
        """The columns that predict.py adds to a row."""
        return {"prediction": record.prediction}

    def target_ids(self, example: Example) -> list[int]:
        raise UserError(f"bits_per_byte needs the targets' tokens, so {type(self).__name__} must define target_ids.")

    def target_bytes(self, examples: list[Example]) -> int:
        """Of the text of a row's targets. Its pieces are joined first, as a character may lie across two."""
        ids = [token for example in examples for token in self.target_ids(example)]
        return len(self.tokenizer.decode(ids, skip_special_tokens=True).encode())

    def rollout(self, model: Any, examples: list[Example], step: int) -> list[Example]:
        """Turn a step's examples into those that are trained on. Every rank gets all, and must return the same.

        The model is in evaluation mode, with no gradients. Step 0 is the memory trial. See running/sampling.py.
        """
        return examples

    @property
    def rolls_out(self) -> bool:
        """Training rows then need no answer, and keep their prompt and their reference."""
        return type(self).rollout is not Task.rollout

    def study(self, sources: list[RowSource]) -> None:
        """Look at the data before it is encoded, as a classifier does for its labels."""

    def prepare(self, model: Any) -> None:
        """Called once, with the model that is to be trained: on its device, and before any checkpoint is loaded."""
        self.prepared_model = model
        self.runner = self.runner_for(model)
        self.runner.is_evaluated = True

    def runner_for(self, model: Any) -> Any:
        """The runner of any model, be it a teacher or an average. The first call checks the model."""
        if model not in self._runners:
            inner = without_lora_wrapper(model)
            if inner not in self._runners:
                self._add_runner(inner)
            self._runners[model] = self._runners[inner]
        return self._runners[model]

    def _add_runner(self, model: Any) -> None:
        runner = self._runners[model] = self.make_runner(model)  # Already now, as its checks may call this task.
        keep_overrides(self, runner)
        keep_packing(model)  # It may be one that the user has loaded.
        try:
            with torch.no_grad(), in_evaluation_mode(model):
                runner.check()
        except BaseException:
            del self._runners[model]
            raise

    def make_runner(self, model: Any) -> Runner:
        return Runner(model)

    def runner_options(self, model: Any) -> RunnerOptions:
        return RunnerOptions(
            tokenizer=self.tokenizer,
            pad_id=self.pad_id,
            max_length=self.max_length,
            position_limit=self.position_limit,
            probe=self.probe(model),
            trains=self.trains,
            train=self.config.train,
            generate=self.config.eval.generate,
            seed=self.config.seed,
            reductions=lambda: self.reductions,
        )

    def state_dict(self) -> dict[str, Any]:
        """Whatever `score` carries from step to step, as tensors and plain values. A checkpoint keeps each rank's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            raise UserError(f"{type(self).__name__} has a state to restore, so it must define load_state_dict.")

    def probe(self, model: Any) -> dict[str, Tensor]:
        """Model inputs of a few tokens, for the start-up checks."""
        rows = [probe_rows(self.tokenizer, seed, self.position_limit)[0] for seed in range(2)]
        return pad_inputs(rows, self.pad_id)

    def peak_lr_of(self, parameter_name: str) -> float | None:
        """A learning rate of the parameter's own, which follows the same schedule. None: train.lr."""
        return None

    def check_second_model(self, name: str) -> None:
        """Another model can score this task's batches only if the token ids mean the same to it. It may have more."""
        tokenizer = load_tokenizer(Model(name))
        theirs = tokenizer.get_vocab()
        ours = self.tokenizer.get_vocab()
        if differing := [token for token, number in ours.items() if theirs.get(token) != number]:
            raise UserError(
                f"'{name}' has another vocabulary than '{self.config.model.name}': it lacks {len(differing)} tokens or "
                f"numbers them otherwise, such as {min(differing)!r}. Choose a model with that tokenizer."
            )
        if (limit := position_limit(load_part(AutoConfig, Model(name)), tokenizer)) < self.max_length:
            raise UserError(f"'{name}' takes only {limit} tokens. Lower model.max_length to that.")

    def load_frozen(self, name: str, beside: Any) -> Any:
        """A second model, such as a teacher, on the device of the first. Call it in `prepare`; give it to `score`."""
        self.check_second_model(name)
        return self._load_second(Model(name), beside)

    def _load_second(self, options: Model, beside: Any) -> Any:
        self.other_models.append(options)
        dtype = planned_dtype(beside) or compute_dtype(next(beside.parameters()))
        arguments = options.kwargs | {"dtype": dtype}
        model = load_weights(self.model_class(options), options, self.lora_task, **arguments)
        if options.add_tokens:
            grow_embeddings(model, len(load_tokenizer(options)))
        return model.requires_grad_(False).eval().to(beside.device)

    def load_reference(self, name: str | None, beside: Any) -> Any:
        """The model to compare with: the one named, or else `beside` as its training began. Call it in `prepare`.

        A saved model notes its reference, and is evaluated against that one. Training it further starts a new one.
        """
        if not (name or self.trains):
            if recorded := recorded_reference(self.config.model, self.model_config):
                options, seed = recorded
                with borrowing_generators(mix_seeds([seed])):  # For the embeddings of added tokens.
                    return self._load_second(options, beside)
            say(f"Note: '{self.config.model.name}' names no reference, so it is compared with itself.")
        reference = self.load_frozen(name, beside) if name else frozen_copy(beside)
        self._reference = describe_reference(Model(name) if name else self.config.model, self.config.seed)
        return reference

    def turn_off_dropout(self, model: Any) -> None:
        """Of every kind, for a loss that needs the model's exact probabilities. Call it before step 1."""
        turn_off_dropout(model, self.probe(model))

    def show(self, example: Example) -> str:
        """The example as the model sees it, with its targets in [[ ]]."""
        return self.tokenizer.decode(example.inputs.get("input_ids", [])) if self.has_tokenizer else str(example.inputs)

    def known_columns(self) -> list[str]:
        return [*self.roles, *self.config.data.columns.values()]

    def fingerprint(self) -> list[Any]:
        """Everything but the rows and the code that can change what `encode` returns."""
        if not self.has_tokenizer:
            return []
        tokenizer, options = self.tokenizer, self.config.model
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = digest(backend.to_str() if backend else tokenizer.get_vocab())
        template = [tokenizer.chat_template, options.chat_template_kwargs]
        return [
            vocabulary,
            tokenizer.special_tokens_map,
            template,
            self.max_length,
            self.position_limit,
            options.language,
        ]

    def excess(self, length: int) -> str | None:
        return f"{length} tokens, over model.max_length {self.max_length}" if length > self.max_length else None

    def model_class(self, options: Model) -> Any:
        return getattr(self, "auto_class", None)

    def model_arguments(self) -> dict[str, Any]:
        return {}

    def load_model(self, frozen_dtype: torch.dtype = torch.float32) -> Any:
        """Weights that are trained are fp32, whatever the checkpoint's type: AdamW loses small updates in bf16."""
        options = self.config.model
        arguments = self.model_arguments() | options.kwargs
        arguments.pop("torch_dtype", None)
        is_frozen = options.lora or base_of(options) or (not self.trains and will_be_quantized(options))
        arguments["dtype"] = frozen_dtype if is_frozen else "auto" if self.loads_as_stored else torch.float32
        model = load_weights(self.model_class(options), options, self.lora_task, **arguments)
        if options.lora and options.lora.merge and is_quantized(model) and model.quantization_method != "bitsandbytes":
            raise UserError("Adapters cannot be merged into a model that is quantized so. Turn model.lora.merge off.")
        if options.add_tokens:
            grow_embeddings(model, len(self.tokenizer))
        if self.config.train.gradient_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{type(model).__name__} does not support train.gradient_checkpointing. Turn it off.")
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})  # The second is its name in earlier versions of transformers.
        if options.lora:
            model = add_lora(model, options.lora, self.lora_task, bool(options.add_tokens), self.head_modules)
        elif has_adapter(model):
            model = make_trainable(model, bool(options.add_tokens))
        self._loaded_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        return model

    def find_added(self, model: Any) -> None:
        """The parameters that a subclass's `load_model` has added. Sharding puts others in their place."""
        self._added = added_parameters(model, self._loaded_names) if self._loaded_names else {}

    def restore_added(self, model: Any) -> None:
        """They get the values that model.name was saved with."""
        self.find_added(model)
        for name, value in load_file(file).items() if (file := find_file(self.config.model, ADDED)) else []:
            if name in self._added and self._added[name].shape == value.shape:
                self._added[name].data.copy_(value)
            else:
                say(f"Note: '{self.config.model.name}' was trained with a parameter {name}, which this task lacks.")

    def save(self, model: Any, folder: Path) -> None:
        """Write a folder that from_pretrained loads. With LoRA it holds the adapters."""
        if has_adapter(model):
            save_adapter(model, folder, with_embeddings=bool(self.config.model.add_tokens), but=self._added)
        else:
            model.save_pretrained(folder)
        self.save_parts(model, folder)

    def save_parts(self, model: Any, folder: Path) -> None:
        """All but the weights. Checkpoints get these too, so that each can be given as model.name."""
        inner = model.get_base_model() if has_adapter(model) else model
        inner.config.architectures = [type(inner).__name__]
        if has_adapter(model):
            save_adapter_configs(model, folder, self.config.model)
        elif not (folder / "config.json").exists():
            model.config.save_pretrained(folder)
        if inner.can_generate():
            inner.generation_config.save_pretrained(folder)
        if self.has_tokenizer:
            self.tokenizer.save_pretrained(folder)
        save_settings(self.config, self._reference, folder, but=self.other_sources)
        if self._added:
            save_file({name: value.detach().clone() for name, value in self._added.items()}, folder / ADDED)


def _as_written(option: Any) -> str:
    return option.name if isinstance(option, Enum) else str(option)
