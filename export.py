"""Write a plain model for other programs: python export.py MODEL OUT

MODEL is a saved folder, a checkpoint or a hub name. Any adapter is merged in. A chat model gets a Modelfile for Ollama.
Config keys may follow: --checkpoint.dtype bf16 halves the size. --overwrite replaces an earlier export.
"""

import gc
import sys
from itertools import takewhile
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from plainloop.console import say
from plainloop.errors import UserError, exit_on_error
from plainloop.exporting.output import check_output, write_modelfile, writing
from plainloop.exporting.proof import Behaviour, observe, prove
from plainloop.hardware.modes import without_gradients
from plainloop.hardware.processes import configure_process
from plainloop.models.lora import has_adapter, merge_adapter
from plainloop.models.other_readers import agree_on_bos
from plainloop.models.save import save_weights
from plainloop.models.weights import added_parameters, save_added
from plainloop.prediction.answers import load_trained_task
from plainloop.prediction.settings import check_trained, config_for_predicting
from plainloop.startup.model import load_model
from plainloop.storage.bf16 import round_to_bf16
from plainloop.tasks.saving import save_all_parts


def write_model(accelerator: Accelerator, task: Any, folder: Path) -> tuple[Any, Behaviour]:
    """Returns the class that loads it, and what the source did."""
    model, _ = load_model(accelerator, task)
    check_trained(task, model)
    with without_gradients(accelerator, model):
        runner = task.runner_for(model.eval())  # This also adds the end of turn to the model's stop tokens.
        source = observe(task, model)

    added = added_parameters(model, task.loaded_names)
    save_added(model, added, folder)
    if has_adapter(model):
        model = merge_adapter(model)
    save_weights(model, folder, task.config.model, added)
    save_all_parts(task, model, folder)
    if hasattr(task, "chat") and task.chat.has_template:
        agree_on_bos(folder, task.chat)
        write_modelfile(task, runner.decoder, folder)
    return type(model), source


def export(name: str, out: Path, flags: list[str], hidden: dict[str, list[str]]) -> None:
    config, overwrite = config_for_predicting(name, None, flags)
    hidden |= config.credentials()
    check_output(out, config.model, overwrite)
    accelerator = Accelerator(cpu=True, mixed_precision="no")  # In fp32, as half precision rounds small updates away.
    configure_process(accelerator, config)
    task = load_trained_task(config)
    if task.model_config is None:
        raise UserError(f"The task {config.task} builds its own model, which no other program could load.")

    with writing(out) as folder:
        model_class, source = write_model(accelerator, task, folder)
        gc.collect()  # The source goes before its copy is loaded.
        if config.checkpoint.dtype:
            round_to_bf16(folder)
        summary = prove(task, model_class, folder, source)
    say(f"Wrote {out}. {summary}")
    if (out / "Modelfile").exists():
        say(f"For Ollama: ollama create NAME --file {out / 'Modelfile'}")


def main(arguments: list[str]) -> int:
    names = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    with exit_on_error() as hidden:
        if len(names) != 2:
            raise UserError(f"Give MODEL and OUT, before any flags.\n\n{__doc__}")
        export(names[0], Path(names[1]).expanduser().resolve(), arguments[2:], hidden)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
