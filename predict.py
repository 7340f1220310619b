"""Use a model: label a file, or answer what you type.

accelerate launch predict.py MODEL INPUT OUTPUT   a row of OUTPUT (.jsonl or .csv) for each row of INPUT
python predict.py MODEL                           answer each line that is typed

MODEL is a saved folder or a hub name. INPUT is a path, or a source such as '{path: rows.csv, map: my.function}'.
Any config key may follow, such as --eval.generate.max_new_tokens 200. --overwrite replaces an existing OUTPUT.
"""

import sys
from contextlib import closing
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from transformers import PreTrainedModel

from eval_loop import Evaluator
from plainloop.chunks import chunks
from plainloop.console import ignore_broken_pipe, progress_bar, say
from plainloop.errors import UserError, exit_on_error
from plainloop.gather import failing_together
from plainloop.hardware.heartbeat import heartbeat
from plainloop.hardware.parallel import Replicated
from plainloop.hardware.processes import accelerator_options, configure_process
from plainloop.hardware.signals import StopSignal
from plainloop.prediction.answers import Questions, answer, load_trained_task, rows_at_once
from plainloop.prediction.output import Output
from plainloop.prediction.settings import check_trained, config_for_predicting
from plainloop.prediction.typed import answer_typed
from plainloop.startup.model import load_model, prepare
from plainloop.tasks.base import Task


def load_evaluator(accelerator: Accelerator, task: Task) -> tuple[PreTrainedModel, Evaluator]:
    """Answers are made by evaluation's own path, with no metrics."""
    model, _ = load_model(accelerator, task)
    budgets = prepare(accelerator, task, model)
    check_trained(task, model)
    return model, Evaluator(accelerator, task, {}, budgets, Replicated(accelerator, model), StopSignal(accelerator))


def label_file(evaluator: Evaluator, model: PreTrainedModel, questions: Questions, output: Output) -> None:
    """Answer each row, a window at a time. Every rank must call this."""
    accelerator, task = evaluator.accelerator, evaluator.task
    with failing_together(accelerator):
        done = output.open() if accelerator.is_main_process else 0
    [done] = broadcast_object_list([done])
    with evaluator.evaluating(model), progress_bar("Predicting", questions.count, "row", initial=done) as bar:
        score_rows = partial(evaluator.score_rows, model, reductions={}, bar=bar)
        windows = chunks(islice(questions, done, None), rows_at_once(accelerator, task))
        for window in evaluator.stop.watchdog.each(windows, "A window of rows", None):
            answers = answer(task, window, score_rows)
            with failing_together(accelerator):
                if accelerator.is_main_process:
                    output.append(window, answers)
            done += len(window)
            bar.update(done - bar.n)
    if accelerator.is_main_process:
        say(output.finish())


def predict(names: list[str], flags: list[str], hidden: dict[str, list[str]]) -> None:
    if len(names) not in (1, 3):
        raise UserError(f"Give MODEL INPUT OUTPUT, or MODEL alone, before any flags.\n\n{__doc__}")
    name, *files = names
    config, overwrite = config_for_predicting(name, files[0] if files else None, flags)
    hidden |= config.credentials()
    accelerator = Accelerator(**accelerator_options(config.precision))
    configure_process(accelerator, config)
    if files:
        questions = Questions(config)
        task = questions.load_task(config)
        output = Output(Path(files[1]).expanduser(), task, questions, loop=__name__, overwrite=overwrite)
        model, evaluator = load_evaluator(accelerator, task)
        with closing(output), closing(evaluator), heartbeat(accelerator):
            label_file(evaluator, model, questions, output)
    else:
        if accelerator.num_processes > 1:
            raise UserError("To answer what is typed, start one process: python predict.py MODEL")
        task = load_trained_task(config)
        model, evaluator = load_evaluator(accelerator, task)
        with evaluator.evaluating(model):
            answer_typed(task, partial(evaluator.score_rows, model, reductions={}))
    accelerator.end_training()


def main(arguments: list[str]) -> int:
    names = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        return 0
    with ignore_broken_pipe(), exit_on_error() as hidden:
        try:
            predict(names, arguments[len(names) :], hidden)
        except KeyboardInterrupt:
            say("\nStopped. The same command goes on." if len(names) == 3 else "\nStopped.")
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
