"""Every option. Each key can be set in a YAML file (--config FILE) or as a flag (--train.lr 1e-4)."""

import codecs
import os
import re
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, TypeVar

import yaml

from plainloop.errors import UserError
from plainloop.limits import check_limits
from plainloop.privacy import credentials_in, without_credentials
from plainloop.yaml_files import Dumper

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Section = TypeVar("Section")


def limited(
    default: Any = MISSING,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """A dataclass field with a range. If it holds a list or a dict, the range is for each number in that."""
    given = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    metadata = {"limits": {words: limit for words, limit in given.items() if limit is not None}}
    if isinstance(default, dict | list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Lora:
    r: int = limited(16, at_least=1, at_most=16_384)
    """Rank of the adapters."""
    alpha: float = limited(32.0, above=0)
    """Adapters are scaled by alpha / r."""
    dropout: float = limited(0.0, at_least=0, below=1)
    """Dropout on the adapters' input."""
    target_modules: list[str] | None = None
    """Names of the layers to adapt. null: every linear layer but the head."""
    merge: bool = False
    """Also write merged/, the final adapters folded into a plain model."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """More settings of peft's LoraConfig, such as use_dora, use_rslora or modules_to_save."""


@dataclass(frozen=True)
class Model:
    """The model and its tokenizer."""

    name: str = ""
    """Hub name or folder. Unset: HuggingFaceTB/SmolLM2-135M-Instruct, or no folder for a task that builds its own."""
    max_length: int | None = limited(None, at_least=1)
    """Most tokens in a row. null: the model's own limit, at most 4096; to evaluate a saved model, its run's."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """More arguments for from_pretrained, such as revision or attn_implementation."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, to use in place of the tokenizer's."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as enable_thinking."""
    add_tokens: list[str] = field(default_factory=list)
    """Tokens to add to the vocabulary."""
    labels: list[str | int] | None = None
    """Class names for a new head. null: those of the model's head, or else those in the data."""
    language: str | None = None
    """Language of the audio, for a multilingual speech model. null: a saved model's, or else as heard."""
    lora: Lora | None = None
    """Train LoRA adapters on a frozen model. {} takes the defaults: r, alpha, dropout, target_modules, and so on."""
    source_language: str | None = None
    """For NLLB, M2M100 or mBART: the source's language, in the model's own code, such as eng_Latn, en or en_XX."""
    target_language: str | None = None
    """The target's language, likewise."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in 4 bits, under model.lora or to evaluate. Needs bitsandbytes."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Settings of a multimodal model's processor, such as do_image_splitting or size."""


@dataclass(frozen=True)
class Source:
    path: str
    """File, glob, folder or hub data set."""
    name: str | None = None
    """Config name of a hub data set, or a sheet of a workbook."""
    split: str | None = None
    """Split, with an optional slice: 'test[:500]'."""
    encoding: str | None = None
    """Overrides data.encoding for this source."""
    columns: dict[str, str] = field(default_factory=dict)
    """Adds to data.columns, for this source."""
    header: list[str] | None = None
    """Column names, for a table that has no header line."""
    revision: str | None = None
    """Branch, tag or commit of a hub data set."""
    map: str | None = None
    """my_module.my_function, from a row to a row, a list of rows, or None."""
    weight: float = limited(1.0, above=0, at_most=1000)
    """How often its rows are seen in an epoch of training. 0.5: a seeded half."""
    documents: bool = False
    """Each file under the folder is one `text` row."""
    media: str | None = None
    """The folder that the rows' pictures and clips are in. null: that of the data file."""


@dataclass(frozen=True)
class Data:
    """A source is a path, or {path, name, split, revision, encoding, header, columns, map, weight, ...}."""

    train: str | Source | list[str | Source] | None = None
    """Training rows: a source, or a list to mix. null: evaluate once and stop."""
    eval: str | dict[str, str | Source] = field(default_factory=dict)
    """Evaluation sets by name. A bare path is one set named 'eval'. {}: no evaluation."""
    eval_fraction: float = limited(0.0, at_least=0, below=1)
    """Share of the training rows to split off as the evaluation set 'heldout'."""
    columns: dict[str, str] = field(default_factory=dict)
    """Your column name for each role, such as {prompt: question, completion: answers.text.0}."""
    too_long: Literal["drop", "truncate", "error"] | None = None
    """What to do with rows over the length limit. null: drop them, but refuse to lose over a tenth of a set."""
    encoding: str = "utf-8"
    """Encoding of text files, such as cp1252 or utf-16."""
    streaming: bool = False
    """Read rows as they are needed, with no cache. Training then needs train.max_steps."""
    shuffle_buffer: int = limited(10_000, at_least=1)
    """Examples held in memory to shuffle a stream."""
    workers: int | None = limited(None, at_least=0, at_most=1024)
    """Loader processes per rank. null: 2 on a GPU, none on a CPU."""
    bad_rows: Literal["error", "skip"] = "error"
    """What to do with rows that cannot be read. skip: leave them out, count them, and list them in bad_rows.jsonl."""
    split_seed: int | None = limited(None, at_least=0)
    """Seeds the split of eval_fraction, which `seed` does not move. null: 0."""

    @property
    def train_sources(self) -> list[Source]:
        if self.train is None:
            return []
        sources = self.train if isinstance(self.train, list) else [self.train]
        return [_as_source(source) for source in sources]

    @property
    def eval_sources(self) -> dict[str, Source]:
        if isinstance(self.eval, str):
            return {"eval": Source(self.eval)}
        return {name: _as_source(source) for name, source in self.eval.items()}


def _as_source(source: str | Source) -> Source:
    return Source(source) if isinstance(source, str) else source


@dataclass(frozen=True)
class Train:
    """The optimization."""

    epochs: int = limited(1, at_least=1)
    """Passes over the training rows."""
    max_steps: int | None = limited(None, at_least=1)
    """Number of steps. Overrides epochs."""
    batch_size: int = limited(32, at_least=1)
    """Rows per step, over all processes together."""
    max_batch_tokens: int | None = limited(None, at_least=1)
    """Tokens in a micro-batch; lowered until it fits. null: from 640 on a CPU; on a GPU, by its memory."""
    drop_last: bool = False
    """Leave out the short last batch of each epoch."""
    lr: float = limited(2e-5, at_least=0)
    """Peak learning rate of AdamW."""
    warmup: float = limited(0.03, at_least=0)
    """Warm-up: a share of all steps if below 1, else a number of steps."""
    schedule: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the learning rate decays after the warm-up. wsd holds it, and decays over the last fifth of those steps."""
    weight_decay: float = limited(0.0, at_least=0)
    """Weight decay, never applied to biases and norms."""
    max_grad_norm: float = limited(1.0, at_least=0)
    """Clip gradients to this norm. 0: no clipping."""
    label_smoothing: float = limited(0.0, at_least=0, below=1)
    """Label smoothing, in the training loss only."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    compile: bool | Literal["auto"] = "auto"
    """torch.compile on the layers and the head. auto: on a GPU, if the run is long enough to repay it."""
    log_every: int = limited(1, at_least=1)
    """Steps between training lines in metrics.jsonl."""
    shard: bool = False
    """Share out the weights, gradients and optimizer state among the processes, with FSDP2."""


@dataclass(frozen=True)
class Generate:
    """Generation during evaluation. It runs when a metric needs text or a row has no target."""

    always: bool = False
    """Generate even when no metric needs it."""
    max_new_tokens: int | None = limited(None, at_least=1)
    """Most tokens to generate for a row. null: the longest answer in the data, with room to spare."""
    stop: list[str] = field(default_factory=list)
    """Strings that end the text, and are left out of it."""
    every: int | None = limited(None, at_least=1)
    """Steps between evaluations that generate; those at step 0 and the end always do. null: every evaluation."""
    max_rows: int | None = limited(None, at_least=1)
    """Generate only for the first rows of each set."""
    num_beams: int = limited(1, at_least=1, at_most=1024)
    """Above 1: beam search."""
    temperature: float = limited(0.0, at_least=0)
    """Above 0: sample, seeded by row."""
    top_p: float = limited(1.0, above=0, at_most=1)
    """When sampling, keep the likeliest tokens up to this total probability."""
    repetition_penalty: float | None = limited(None, above=0)
    """Penalty on tokens already in the row. null: the model's own setting."""
    samples: int = limited(1, at_least=1, at_most=16_384)
    """Texts to draw for each row, for pass_at_K and majority_vote. Above 1, it needs a temperature."""


@dataclass(frozen=True)
class Eval:
    """When to evaluate, and what to measure."""

    on_start: bool = True
    """Evaluate before the first step."""
    every: int | None = limited(100, at_least=1)
    """Steps between evaluations. The last step is always evaluated."""
    max_batch_tokens: int | None = limited(None, at_least=1)
    """Tokens in a batch. null: up to 3072 on a CPU (16384 when generating); on a GPU, what its memory allows."""
    metrics: list[str] | None = None
    """Metrics beside the loss: built-in names or my_module.my_metric. null: the task's usual ones."""
    metrics_for: dict[str, list[str]] = field(default_factory=dict)
    """More metrics for some rows, keyed by SET, COLUMN=VALUE or SET/COLUMN=VALUE."""
    group_by: list[str] = field(default_factory=list)
    """Columns whose values each get scores of their own."""
    normalizer: str | None = None
    """Applied before wer, cer and exact_match: none, basic, squad, number, whisper_english or my.function."""
    answer_pattern: str | None = None
    """Regular expression that extracts the answer for exact_match."""
    generate: Generate = field(default_factory=Generate)
    keep_columns: list[str] = field(default_factory=list)
    """Columns, such as an id, to copy into each line of the predictions, under 'columns'."""
    answer_match: Literal["first", "last"] = "first"
    """Which match of answer_pattern counts. A model that reasons may correct itself."""
    tools: list[str] = field(default_factory=list)
    """Functions that the model may call, as my_module.my_function. They run in rollouts and predict.py too."""
    respond: str | None = None
    """my_module.my_function(messages, row, state): the messages that follow an answer, or None to end."""
    max_turns: int = limited(8, at_least=1, at_most=999)
    """Most turns that the model writes in an episode."""
    tool_seconds: float = limited(30.0, above=0, at_most=86_400)
    """A tool's call is given up after this long."""
    max_result_tokens: int = limited(512, at_least=1)
    """A tool's result is cut to this length."""
    concurrency: int = limited(32, at_least=1, at_most=1024)
    """Most calls at a time, on each process, of tools and of your own metrics and rewards that wait."""
    shard: bool | Literal["auto"] = "auto"
    """Evaluate on sharded weights, a layer at a time; true shards training too. auto: if whole ones do not fit."""
    threshold: float | dict[str, float] | None = limited(None, at_least=0, at_most=1)
    """A class is predicted from this probability on. Of two classes, it is the second's; or write {CLASS: 0.3}."""

    @property
    def plays_episodes(self) -> bool:
        return bool(self.tools or self.respond)


@dataclass(frozen=True)
class Checkpoint:
    """Checkpoints, the best model and early stopping."""

    every: int | None = limited(100, at_least=1)
    """Steps between checkpoints. The last step is always saved."""
    keep: int = limited(2, at_least=1)
    """Newest checkpoints to keep. The best step's checkpoint is kept too."""
    best: str | None = None
    """The score that picks best/, such as eval_dolly_loss. null: the first set's main score."""
    patience: int | None = limited(None, at_least=1)
    """Stop after this many evaluations in a row without a better score."""
    dtype: Literal["bf16"] | None = None
    """bf16 halves best/, final/ and merged/. null: as trained, in fp32. Checkpoints are never rounded."""


@dataclass(frozen=True)
class Config:
    """General options."""

    task: str = "causal_lm"
    """causal_lm, seq2seq, speech, classification, token_classification, multimodal, or my_module.MyTask."""
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    output_dir: str = "runs/run"
    """The run folder. The same command resumes the run in it."""
    seed: int = limited(0, at_least=0)
    """Seeds the order of rows, new weights, dropout and sampling."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Autocast type. auto: the launcher's fp16 or bf16, else bf16 where the GPU has it, else fp32."""
    threads: int | None = limited(None, at_least=1, at_most=4096)
    """CPU threads per process. null: your OMP_NUM_THREADS, or else a CPU run shares out all cores."""
    trackers: list[str] = field(default_factory=list)
    """Accelerate trackers, such as tensorboard, wandb or mlflow."""
    report: bool = True
    """Refresh report.html after each evaluation."""
    task_options: dict[str, Any] = field(default_factory=dict)
    """The task's own options, such as {beta: 0.1}. They are checked against its Options class."""
    fast_cpu_matmul: bool = True
    """On an x86 processor, use oneDNN for the fp32 matrix products that it does faster, in the whole process."""

    def __post_init__(self) -> None:
        _check_values(self)

    @property
    def asks_to_shard(self) -> bool:
        return self.train.shard or self.eval.shard is True

    @property
    def metric_names(self) -> list[str]:
        """Those of every set and group."""
        return list(chain(self.eval.metrics or [], *self.eval.metrics_for.values()))

    def as_dict(self) -> dict[str, Any]:
        """As it is stored, shown and compared: without any credential."""
        return without_credentials(self._plain_values())

    def credentials(self) -> dict[str, list[str]]:
        """The texts that `as_dict` leaves out, by dotted key."""
        return credentials_in(self._plain_values())

    def _plain_values(self) -> dict[str, Any]:
        values = {key.name: getattr(self, key.name) for key in fields(Config)}
        return {name: asdict(value) if is_dataclass(type(value)) else value for name, value in values.items()}

    def flat(self) -> dict[str, Any]:
        """Every value under its dotted key."""
        return _flatten(self.as_dict())

    def to_yaml(self) -> str:
        return yaml.dump(self.as_dict(), Dumper=Dumper, sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Given:
    """What a caller passes from Python, in place of the names in a config."""

    train_rows: Any = None
    eval_rows: dict[str, Any] = field(default_factory=dict)
    model: Any = None
    tokenizer: Any = None  # Or a processor.
    objects: dict[str, Any] = field(default_factory=dict)  # Tasks, metrics and maps, as from_python.NAME.
    digests: dict[str, str] = field(default_factory=dict)  # Of each object's code, and of all that it refers to.
    model_edits: dict[str, str] = field(default_factory=dict)  # How `model` differs from its files, weights aside.


@dataclass(frozen=True)
class RunConfig(Config):
    """A config together with the facts of one run that are no keys. `task.config` is one."""

    given: Given = field(default_factory=Given, repr=False, compare=False)
    earlier_run: dict[str, Any] = field(default_factory=dict, repr=False)  # The run.json of the run to be resumed.
    predicts: bool = False  # True under predict.py, where a row's own answer is not read.
    token_passes: int = limited(0, at_least=0)  # About how much a rank will compute.
    gathers: Literal["whole", "layers"] | None = None  # What a rank holds to evaluate. None: no weight is sharded.

    @classmethod
    def of(cls, config: Config, **facts: Any) -> "RunConfig":
        return cls(**vars(config) | facts)

    @property
    def trains(self) -> bool:
        if self.data.train or self.given.train_rows is not None:
            return True
        return not (self.data.eval or self.given.eval_rows or self.predicts)


def updated(section: Section, changes: dict[str, Any]) -> Section:
    """A copy of a config with other values under these dotted keys."""
    values: dict[str, Any] = {}
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        if rest:
            value = updated(values.get(name, getattr(section, name)), {rest: value})
        values[name] = value
    return replace(section, **values)  # type: ignore[type-var]


def with_defaults(config: Section, defaults: dict[str, Any]) -> Section:
    """A copy in which each of these dotted keys has a value: its own, or if it is unset, the default."""
    return updated(config, {key: value for key, value in defaults.items() if attrgetter(key)(config) is None})


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _check_values(config: Config) -> None:
    """What types cannot express: ranges, and keys that conflict."""
    for section in fields(Config):
        check_limits(getattr(config, section.name), section.name, section.metadata.get("limits"))
    values = config.flat()
    for key in ("model.kwargs.revision", "model.kwargs.subfolder", "model.kwargs.cache_dir"):
        if not isinstance(values.get(key), str | os.PathLike | None):
            raise UserError(
                f"{key} takes text, but was read as {values[key]}. Put it in quotes: {{{key.split('.')[-1]}: '1.10'}}."
            )
    generate = config.eval.generate
    if generate.num_beams > 1 and generate.temperature:
        raise UserError("eval.generate: choose beam search (num_beams) or sampling (temperature), not both.")
    if generate.samples > 1 and not generate.temperature:
        raise UserError("eval.generate.samples: without a temperature, all would be the same. Set one, such as 0.8.")
    if "" in generate.stop:
        raise UserError("eval.generate.stop holds an empty string, which would end every text at once. Remove it.")
    try:
        re.compile(config.eval.answer_pattern or "")
    except re.error as error:
        raise UserError(f"eval.answer_pattern is not a regular expression: {error}.") from None
    _check_sources(config.data)


def _check_sources(data: Data) -> None:
    if data.train == []:
        raise UserError("data.train is an empty list. Name a source, or set it to null to evaluate only.")
    sources = [("data", Source("", encoding=data.encoding)), *(("data.train", s) for s in data.train_sources)]
    for key, source in [*sources, *((f"data.eval.{name}", s) for name, s in data.eval_sources.items())]:
        try:
            codecs.lookup(source.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"{key}.encoding: unknown encoding '{source.encoding}'. Try utf-8, cp1252 or utf-16."
            ) from None
        if source.weight != 1 and key != "data.train":
            raise UserError(f"{key}: an evaluation set counts each row once. Remove its weight.")
