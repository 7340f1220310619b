"""A model card for best/, final/ and merged/. It holds no row of the data, and no local path."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from plainloop.config import Config, Given, Source
from plainloop.console import printable, say
from plainloop.errors import UserError
from plainloop.evaluation.catalog import Catalog
from plainloop.models.origins import BASE_CONFIG, base_of
from plainloop.models.quantize import QUANTIZED_BASE
from plainloop.privacy import without_folders
from plainloop.reports.bootstrap import margin, read_columns
from plainloop.reports.runs import Run
from plainloop.reports.verdict import DRAWS, SetRows
from plainloop.reports.words import number
from plainloop.storage.files import write_text
from plainloop.storage.ownership import CARD, MODEL_FOLDERS, is_our_card, signed

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# Keys that say nothing of the model, or may hold a path, a secret or a value from the data.
_NOT_SHOWN = re.compile(
    r"output_dir|threads|trackers|report|fast_cpu_matmul|checkpoint\..*|data\.(train|eval|workers)(\..*)?"
    r"|model\.(name|chat_template|kwargs\.cache_dir)|eval\.(metrics_for|keep_columns)(\..*)?"
)
_PIPELINE_NOTE = (
    "transformers takes an adapter's stop tokens from its base. So give `pipeline` the model above, or an export, or "
    "pass it `generation_config=GenerationConfig.from_pretrained(folder)`."
)
_ALWAYS_SHOWN = ("task", "seed", "train.batch_size", "train.lr", "train.schedule")


def write_cards(folder: Path, catalog: Catalog, given: Given) -> None:
    """For a run that has finished. A card that the user has written or edited is kept."""
    try:
        run = Run(folder, catalog, given)
        for name in MODEL_FOLDERS:
            file = folder / name / CARD
            is_ours = name in run.facts["files"] and file.parent.is_dir() and not file.parent.is_symlink()
            if is_ours and (not file.exists() or is_our_card(file)):
                step = run.facts["best_step" if name == "best" else "finished_step"]
                write_text(file, signed(_card(run, file.parent, step or 0)))
    except UserError as error:
        say(f"Note: no model card was written. {error}")


def _card(run: Run, folder: Path, step: int) -> str:
    config, is_adapter = run.config, (folder / "adapter_config.json").exists()
    base = ((is_adapter and base_of(config.model)) or config.model).name
    base = base or config.task
    on_hub = bool(config.model.name) and not Path(base).exists()
    sources = config.data.train_sources
    library = "peft" if is_adapter else "transformers"
    if (folder / "modules.json").exists():
        library = "sentence-transformers"
    data = ModelCardData(
        base_model=base if on_hub else None,
        library_name=library,
        datasets=[source.path for source in sources if _is_on_hub(source.path)] or None,
        tags=["plainloop"],
    )
    from_python = "data.train" in run.facts.get("from_python", [])
    trained_on = "rows from Python" if from_python else ", ".join(_code(_name(source)) for source in sources)
    what = _code(base if on_hub else Path(base).name)
    if is_adapter:
        what = f"an adapter for {what}"
    parts = [
        f"# {_text(Path(base).name)}, fine-tuned",
        f"This is {what}, after {step} of "
        f"{run.facts['total_steps']} steps on {trained_on}. It was trained with plainloop.",
        *_scores(run, step),
        "## Use",
        f"```python\n{_loading_lines(run, folder, is_adapter)}\n```",
        "In a copy of plainloop, `python predict.py FOLDER INPUT OUTPUT` labels a file with it, and "
        "`python export.py FOLDER OUT` writes a plain model for other programs.",
        *([_PIPELINE_NOTE] if is_adapter and (folder / "generation_config.json").exists() else []),
        "## Settings",
        _table(["key", "value"], [[f"`{key}`", _code(value)] for key, value in _settings(config).items()]),
    ]
    return str(ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n"))


def _scores(run: Run, step: int) -> list[str]:
    rows = []
    for name, steps in run.steps.items():
        if step not in steps:
            continue
        before, after = (_estimates(run, name, own) for own in (steps[0], step))
        source = run.config.data.eval_sources.get(name)
        is_file = source is not None and f"data.eval.{name}" not in run.facts.get("from_python", [])
        about = _text(name) + (f" ({_code(_name(source))})" if source and is_file else "")
        count = str(run.evaluations(name)[-1]["examples"])
        rows += [
            [about, count, _text(key), before.get(key, "-") if steps[0] == 0 else "-", after[key]] for key in after
        ]
    if not rows:
        return []
    note = "In brackets are 95% intervals over the evaluation rows. They do not cover another training seed."
    note += " A score that is the same on every resample of the rows has none."
    if run.config.checkpoint.dtype:
        note += f" The scores are from before the weights were rounded to {run.config.checkpoint.dtype}."
    return ["## Scores", _table(["set", "rows", "metric", "before training", "this model"], rows), note]


def _estimates(run: Run, name: str, step: int) -> dict[str, str]:
    rows, metrics, found = SetRows(run, name, step), run.metrics(name), {}
    for key, column in read_columns(run.predictions(name, step)).items():
        estimate = rows.resamplers(column)[()].estimate(metrics[key], column, DRAWS)
        half, (low, high) = margin(estimate.draws, estimate.rows), column.bounds(metrics[key])
        found[key] = number(estimate.value)
        if half > 0:
            found[key] += f" ({number(max(low, estimate.value - half))} to {number(min(high, estimate.value + half))})"
    return found


def _loading_lines(run: Run, folder: Path, is_adapter: bool) -> str:
    if not (kind := run.facts.get("model_class")):
        return 'from safetensors.torch import load_file\n\nweights = load_file("model.safetensors")'
    if (folder / "modules.json").exists():
        return _sentence_lines(folder, has_added_tokens=is_adapter and bool(run.config.model.add_tokens))
    has_processor = any((folder / f"{start}processor_config.json").exists() for start in ("", "pre"))
    part = "processor = AutoProcessor" if has_processor else "tokenizer = AutoTokenizer"
    if not (folder / "tokenizer_config.json").exists():
        part = "processor = AutoImageProcessor"
    imports = {kind, part.split()[-1]}
    lines = ['folder = "."  # This folder, or its name on the hub.', f"{part}.from_pretrained(folder)"]
    if not is_adapter:
        lines.append(f"model = {kind}.from_pretrained(folder)")
        return "\n".join([f"from transformers import {', '.join(sorted(imports))}", "", *lines])
    imports.add("AutoConfig")
    lines.append(f'config = AutoConfig.from_pretrained(cached_file(folder, "{BASE_CONFIG}"))')
    lines.append('options = {"config": config, "ignore_mismatched_sizes": True}')
    if (folder / QUANTIZED_BASE).exists():
        imports.add("BitsAndBytesConfig")
        nf4 = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
        lines.append(f'options["quantization_config"] = BitsAndBytesConfig({nf4})')
    lines.append(
        f"base = {kind}.from_pretrained(PeftConfig.from_pretrained(folder).base_model_name_or_path, **options)"
    )
    lines.append("model = PeftModel.from_pretrained(base, folder)")
    if (folder / "generation_config.json").exists():
        imports.add("GenerationConfig")
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)  # It has the stop tokens.")
    top = ["from peft import PeftConfig, PeftModel", f"from transformers import {', '.join(sorted(imports))}"]
    return "\n".join([*top, "from transformers.utils import cached_file", "", *lines])


def _sentence_lines(folder: Path, has_added_tokens: bool) -> str:
    kind = json.loads((folder / "config_sentence_transformers.json").read_bytes()).get(
        "model_type", "SentenceTransformer"
    )
    lines = [f"from sentence_transformers import {kind}", ""]
    if not has_added_tokens:
        return "\n".join([*lines, f'model = {kind}(".")'])
    size = json.loads((folder / BASE_CONFIG).read_bytes())["vocab_size"]
    lines.append(
        f'larger = {{"config_kwargs": {{"vocab_size": {size}}}, "model_kwargs": {{"ignore_mismatched_sizes": True}}}}'
    )
    return "\n".join([*lines, f'model = {kind}(".", **larger)  # It has more tokens than its base.'])


def _settings(config: Config) -> dict[str, Any]:
    usual = Config().flat() | {"data.split_seed": 0, "eval.normalizer": "none"}
    shown = {key: value for key, value in config.flat().items() if not _NOT_SHOWN.fullmatch(key)}
    changed = {k: value for k, value in shown.items() if k in _ALWAYS_SHOWN or value not in (usual.get(k), {}, [])}
    return {key: _without_folders(value) for key, value in changed.items()}


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(part) for part in value]
    is_path = isinstance(value, str) and re.match(r"[~.\w-]*[/\\][\w.]", value) and not _is_on_hub(value)
    return Path(value).name if is_path else without_folders(value)


def _is_on_hub(path: str) -> bool:
    return bool(_HUB_NAME.fullmatch(path)) and not Path(path).exists()


def _name(source: Source) -> str:
    name = source.path if _is_on_hub(source.path) else Path(source.path).name
    return " ".join(filter(None, [name, source.name, source.split]))


def _code(value: Any) -> str:
    text = printable(str(value)).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _text(name: str) -> str:
    return re.sub(r"([^\w .-]|\b_|_\b)", r"\\\1", printable(name))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
