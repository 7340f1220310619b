"""Use a model: label a file, or answer what you type.

accelerate launch predict.py MODEL INPUT OUTPUT   a row of OUTPUT (.jsonl or .csv) for each row of INPUT
python predict.py MODEL                           answer each line that is typed

MODEL is a saved folder or a hub name. INPUT is a path, or a source such as '{path: rows.csv, map: my.function}'.
Any config key may follow, such as --eval.generate.max_new_tokens 200. --overwrite replaces an existing OUTPUT.
"""

import sys
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from console import outlive_the_terminal, progress_bar, say
from errors import UserError, exit_on_error
from gather import failing_together
from loading.batches import chunks
from loading.workers import Workers
from predicting.answers import Questions, answer, rows_at_once
from predicting.output import Output
from predicting.settings import load_for_predicting, load_trained_model
from predicting.typed import answer_typed
from running.modes import evaluating
from running.processes import accelerator_options, settle_in


def predict(accelerator: Accelerator, task: Any, path: Path, overwrite: bool = False, model: Any = None) -> None:
    """Answer each row of the config's one evaluation source, a window at a time. Every rank must call this."""
    questions = Questions(task)
    output = Output(path, questions, overwrite)
    with closing(output), closing(Workers(task, accelerator.device)) as workers:
        model = load_trained_model(accelerator, task) if model is None else model
        with failing_together(accelerator):
            done = output.open() if accelerator.is_main_process else 0
        [done] = broadcast_object_list([done])
        with (
            evaluating(accelerator, model, task),
            progress_bar("Predicting", questions.count, "row", initial=done) as bar,
        ):
            for rows in chunks(islice(questions, done, None), rows_at_once(accelerator, task)):
                answers = answer(accelerator, model, task, rows, workers, bar)
                with failing_together(accelerator):
                    if accelerator.is_main_process:
                        output.append(rows, answers)
                done += len(rows)
                bar.update(done - bar.n)
        if accelerator.is_main_process:
            say(output.finish())


def main(arguments: list[str]) -> int:
    names = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    with outlive_the_terminal(), exit_on_error():
        try:
            _carry_out(names, flags=arguments[len(names) :])
        except KeyboardInterrupt:
            say("\nStopped." + " The same command goes on." * (len(names) == 3))
            return 130
    return 0


def _carry_out(names: list[str], flags: list[str]) -> None:
    if len(names) not in (1, 3):
        raise UserError(f"Give MODEL INPUT OUTPUT, or MODEL alone, before any flags.\n\n{__doc__}")
    name, *files = names
    task, overwrite = load_for_predicting(name, files[0] if files else None, flags)
    accelerator = Accelerator(**accelerator_options(task.config.precision))
    settle_in(accelerator, task.config.threads, task.config.fast_cpu_matmul)
    if files:
        predict(accelerator, task, Path(files[1]).expanduser(), overwrite)
    else:
        answer_typed(accelerator, task)
    accelerator.end_training()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
