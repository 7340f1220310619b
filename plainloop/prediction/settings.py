"""Which task and settings a model is used with. A folder may come from anyone, so it never names code to be run."""

import re
from dataclasses import fields
from itertools import islice
from typing import Any

import yaml
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, PreTrainedModel

from plainloop.arguments import parse_arguments
from plainloop.config import Config, Generate, Given, Model, RunConfig, Source, updated
from plainloop.console import printable, say
from plainloop.data.fields import Fields
from plainloop.data.passages import PASSAGE_ROLES
from plainloop.data.sources import open_source
from plainloop.errors import UserError, brief
from plainloop.models.load import load_model_config
from plainloop.models.lora import has_adapter
from plainloop.models.origins import find_file, is_checkpoint
from plainloop.models.settings import read_settings
from plainloop.models.weights import is_new
from plainloop.source_code import PACKAGE
from plainloop.tasks import Task, built_in_tasks, load_task_class
from plainloop.validation import build

TYPED_TOKENS = 256  # An answer to what is typed gets at least so many.
_REGRESSION, _RERANKER = "recipes.regression.Regression", "recipes.reranker.Reranker"
_BY_ENDING = {
    "ForSequenceClassification": "classification",
    "ForTokenClassification": "token_classification",
    "ForQuestionAnswering": "recipes.question_answering.QuestionAnswering",
    "ForImageClassification": "recipes.image_classification.ImageClassification",
    "ForMaskedLM": "recipes.masked_lm.MaskedLM",
}


def config_for_predicting(name: str, source: str | None, flags: list[str]) -> tuple[RunConfig, bool]:
    """The config, with any `source` as its one evaluation set; and whether --overwrite was given."""
    typed = updated(parse_arguments(flags, {"task": ""}).config, {"model.name": name})
    saved = read_settings(typed.model)
    command = parse_arguments(flags, _from_the_folder(typed, saved, source))
    if command.check_only:
        raise UserError("--check is for train.py. Here, a bad row gets an `error` in the output.")
    changes: dict[str, Any] = {
        "model.name": name,
        "model.lora": None,
        "data.train": None,
        "data.eval": {} if source is None else {"input": _source(source)},
        "data.eval_fraction": 0,
        "eval.metrics": [],
        "eval.metrics_for": {},
        "eval.group_by": [],
        "eval.generate.always": True,
        "eval.generate.max_rows": None,
    }
    if source is None:
        changes["data.workers"] = 0
    elif saved.get("map") and not changes["data.eval"]["input"].map:
        example = f"'{{path: {source}, map: {saved['map']}}}'"
        say(printable(f"Note: its training rows passed through a `map`. If yours need that, give INPUT as {example}."))
    return RunConfig.of(updated(command.config, changes), predicts=True), command.overwrite


def _source(text: str) -> Source:
    try:
        return build(Source, yaml.safe_load(text), "INPUT") if text.startswith("{") else Source(text)
    except yaml.YAMLError as error:
        raise UserError(f"INPUT starts with {{, but is no mapping ({brief(error)}).") from None


def _from_the_folder(typed: Config, saved: dict[str, Any], source: str | None) -> dict[str, Any]:
    """The keys that the user's own then override."""
    task = typed.task or _saved_task(saved, typed.model.name) or task_by_architecture(typed.model)
    if task == _REGRESSION and not (typed.task or saved.get("task")) and source and _has_queries(typed, source):
        task = _RERANKER
    if not typed.task:
        say(f"Task: {task}, " + ("as it was trained." if saved.get("task") else "by the model's architecture."))
    known = {field.name for field in fields(Generate)}
    generate = {key: value for key, value in saved.get("generate", {}).items() if key in known}
    base: dict[str, Any] = {"task": task, "eval": {"generate": generate}, "seed": saved.get("seed", 0)}
    if source is None:
        generate["samples"] = 1
        if generate.get("max_new_tokens"):
            generate["max_new_tokens"] = max(generate["max_new_tokens"], TYPED_TOKENS)
    else:
        roles = load_task_class(task, Given()).roles
        saved_columns = {role: name for role, name in saved.get("columns", {}).items() if role in roles}
        base["data"] = {"columns": saved_columns | typed.data.columns}
    if task == saved.get("task") and not typed.task:
        base["task_options"] = saved.get("task_options", {})
    elif task == saved.get("task") and saved.get("task_options") and not typed.task_options:
        say(printable(f"Note: it was trained with --task_options '{saved['task_options']}'. Give those that it needs."))
    return base


def _has_queries(config: Config, source: str) -> bool:
    """A head of one logit is a reranker's if the input has them."""
    rows = open_source(_source(source), RunConfig.of(config, predicts=True), ["text", *PASSAGE_ROLES, "text_pair"])
    return any(Fields(row, config.data.columns, training=False).has("query") for row in islice(rows, 1))


def _saved_task(saved: dict[str, Any], model: str) -> str | None:
    """A recipe that only changes how a built-in task trains gives way to that one."""
    if not (name := saved.get("task")):
        return None
    recipe = re.fullmatch(r"recipes\.(\w+)\.\w+", str(name))
    if "." in str(name) and not (recipe and (PACKAGE.parent / "recipes" / f"{recipe[1]}.py").is_file()):
        raise UserError(
            printable(f"'{model}' was trained with the task {name}, which is not ours, and a folder never makes us ")
            + printable(f"import code. If you trust it, add --task {name}. Or name a task of ours, such as causal_lm.")
        )
    kind = load_task_class(name, Given())
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UserError(f"'{model}' names {name} as its task, which is none. Set --task.")
    built_in = {load_task_class(own, Given()): own for own in built_in_tasks()} if recipe else {}
    for parent in kind.__mro__:
        if parent in built_in and parent.auto_class is kind.auto_class:
            return built_in[parent]
    return name


def task_by_architecture(options: Model) -> str:
    config = load_model_config(options)
    architecture = (config.architectures or [""])[0]
    if find_file(options, "modules.json") and not architecture.endswith("ForSequenceClassification"):
        return "recipes.embedding.Embedding"
    if architecture.endswith("ForSequenceClassification") and config.num_labels == 1:
        return _REGRESSION
    for ending, task in _BY_ENDING.items():
        if architecture.endswith(ending):
            return task
    if config.is_encoder_decoder:
        return "speech" if config.model_type == "whisper" else "seq2seq"
    has_processor = find_file(options, "processor_config.json") or find_file(options, "preprocessor_config.json")
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return "multimodal" if has_processor else "causal_lm"
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not architecture.endswith(("Model", "PreTraining")):
        return "causal_lm"
    if architecture.endswith("LMHeadModel"):
        return "causal_lm"
    raise UserError(f"No task is known for '{options.name}', a {architecture or config.model_type}. Set --task.")


def check_trained(task: Task, model: PreTrainedModel) -> None:
    options = task.config.model
    new = [name for name, weight in model.named_parameters() if is_new(weight)]
    if task.model_config is None or has_adapter(model) or options.add_tokens or is_checkpoint(options):
        new = getattr(model, "random_weights", [])  # Their stored weights count as new too.
    if random := [name for name in new if "pooler" not in name]:
        raise UserError(
            f"'{options.name}' has no trained {random[0]}, which {task.config.task} needs, so its predictions would "
            "be random. Train it first, or set --task."
        )
