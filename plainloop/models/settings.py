"""plainloop_config.json: what a saved model was given in its run, where no file of transformers has a place for it.

A folder may come from anyone, so only plain settings are read from it, and never one that would run code.
"""

import json
from pathlib import Path
from typing import Any

from plainloop.config import Config, Model, RunConfig, Source, updated
from plainloop.console import printable, say
from plainloop.errors import UserError, brief
from plainloop.models.origins import described_by, find_file
from plainloop.privacy import without_credentials, without_folders

FILE = "plainloop_config.json"
_OF_THE_RUN = ("always", "every", "max_rows")


def save_settings(
    config: Config, options: dict[str, Any], file_options: list[str], reference: dict[str, Any] | None, folder: Path
) -> None:
    """`options` are the task's. Those in `file_options` name files of the run, and are left out."""
    own = {key: value for key, value in options.items() if key not in file_options}
    first = next(iter([*config.data.eval_sources.values(), *config.data.train_sources]), Source(""))
    settings = {
        "task": config.task,
        "task_options": without_folders(own),
        "file_options": file_options,
        "columns": config.data.columns | first.columns,
        "map": first.map,
        "generate": {key: value for key, value in vars(config.eval.generate).items() if key not in _OF_THE_RUN},
        "fits_answers": True,  # Without this, a max_new_tokens of 64 was only a default.
        "seed": config.seed,
        "chat_template_kwargs": config.model.chat_template_kwargs,
        "language": config.model.language,
        "max_length": config.model.max_length,
        "too_long": config.data.too_long,
        "threshold": config.eval.threshold,
        "reference": reference,
        "tools": config.eval.tools,  # Only to be named in a note.
    }
    (folder / FILE).write_text(json.dumps(without_credentials(settings), indent=2, default=str), encoding="utf-8")


def read_settings(options: Model) -> dict[str, Any]:
    if not (file := find_file(described_by(options), FILE)):
        return {}
    try:
        saved = without_credentials(dict(json.loads(file.read_text(encoding="utf-8"))))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged ({brief(error)}). Restore it, or delete it.") from None
    if not saved.get("fits_answers") and saved.get("generate", {}).get("max_new_tokens") == 64:
        del saved["generate"]["max_new_tokens"]
    return saved


def with_saved_settings(config: RunConfig) -> RunConfig:
    """Fill in the keys that the config leaves unset."""
    model, saved = config.model, read_settings(config.model)
    changes = {
        "model.chat_template_kwargs": saved.get("chat_template_kwargs", {}) | model.chat_template_kwargs,
        "model.language": model.language or saved.get("language"),
    }
    # A length limit suits its data. So new training sets its own, and so does a typed conversation.
    is_typed = config.predicts and not config.data.eval
    if not config.trains and model.max_length is None:
        changes["model.max_length"] = None if is_typed else saved.get("max_length")
        changes["data.too_long"] = config.data.too_long or saved.get("too_long")
    if not config.trains and config.eval.threshold is None:
        changes["eval.threshold"] = saved.get("threshold")
    resolved = updated(config, changes)

    before = config.flat()
    if changes["model.language"] == "en":  # Not worth a word, as older folders have it for text models too.
        before["model.language"] = "en"
    if taken := [f"{key}: {value}" for key, value in resolved.flat().items() if value != before.get(key)]:
        say(printable(f"As in the run that saved '{model.name}': {', '.join(taken)}."))
    if saved.get("tools") and not config.eval.tools:
        tools = ", ".join(map(str, saved["tools"]))
        say(
            printable(
                f"Note: it was trained with tools, and a folder brings none. Yours were --eval.tools '[{tools}]'."
            )
        )
    if not config.trains and not config.predicts:
        _note_other_task(config, saved)
    return resolved


def _note_other_task(config: Config, saved: dict[str, Any]) -> None:
    """A recipe's scores depend on its options, which an evaluation takes from its own config."""
    wanted, own = without_folders([saved.get("task_options", {}), config.as_dict()["task_options"]])
    differing = {key: value for key, value in wanted.items() if own.get(key) != value and key != "reference"}
    differing |= {key: "its file" for key in saved.get("file_options", []) if not config.task_options.get(key)}
    if differing:
        say(
            printable(f"Note: '{config.model.name}' was trained as {saved['task']}, with the options {differing}. ")
            + "This run lacks them. For the logged scores, use its config.yaml as --config, with --data.train null."
        )
