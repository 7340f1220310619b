"""Run train.py, or any function, in real processes that talk over gloo.

The ranks are forked from a server that has done the slow imports once, and get the environment that the launcher
would give them. test_launcher.py uses the launcher itself.
"""

import json
import multiprocessing
import multiprocessing.util
import os
import pickle
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import datasets
import psutil
import tiny
from safetensors.torch import load_file

import train
from eval_loop import Evaluator
from metrics.tokens import token_accuracy
from plainloop.arguments import parse_arguments
from plainloop.data.batching import Budget
from plainloop.data.sets import load_sets
from plainloop.hardware.budgets import Budgets
from plainloop.hardware.modes import evaluation_mode
from plainloop.hardware.parallel import Replicated
from plainloop.models.save import save_weights
from plainloop.startup.model import load_model, prepare
from plainloop.tasks import load_task
from plainloop.tasks.saving import save_all_parts
from plainloop.training.step_loss import cache_gradients
from plainloop.training.steps import load_steps

ROOT = Path(__file__).parent.parent
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preload"])
multiprocessing.util.get_temp_dir()  # Ranks inherit it. One under a test's folder would be too long for a socket.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(folder, environment, function, arguments):
    os.environ.update(environment)
    os.chdir(folder.parent)
    sys.dont_write_bytecode = True  # A test may edit a module within a second, which its bytecode would not notice.
    tempfile.tempdir = str(folder)
    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"]
    multiprocessing.set_start_method("fork", force=True)
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    value = function(*arguments)
    (folder / f"value-{os.environ.get('RANK', 0)}").write_bytes(pickle.dumps(value))


class Job:
    def __init__(self, folder, processes, function, *arguments):
        self.folder = Path(tempfile.mkdtemp(dir=folder, prefix="job"))
        (self.folder / "output").touch()
        shared = {"HF_DATASETS_CACHE": os.environ["HF_DATASETS_CACHE"], "ACCELERATE_USE_CPU": "true"}
        shared |= {"OMP_NUM_THREADS": "1"}
        if processes > 1:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
        self.ranks = []
        for rank in range(processes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if processes > 1 else {}
            self.ranks.append(CONTEXT.Process(target=_rank, args=(self.folder, shared | own, function, arguments)))
            self.ranks[-1].start()

    def alive(self):
        return any(rank.is_alive() for rank in self.ranks)

    def wait_until(self, condition, seconds=120, pause=0.001):
        deadline = time.monotonic() + seconds
        while self.alive() and not condition():
            if time.monotonic() > deadline:
                self.kill()
                raise AssertionError(f"Still running after {seconds} s:\n{self.output}")
            time.sleep(pause)

    def wait(self, seconds=120):
        """Like the launcher, end the other ranks when one has failed."""
        self.wait_until(lambda: any(rank.exitcode in (1, -9) for rank in self.ranks), seconds, pause=0.02)
        self.code = next((rank.exitcode for rank in self.ranks if rank.exitcode), 0)
        self.kill()
        return self

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def values(self):
        assert self.wait().code == 0, self.output
        return [pickle.loads((self.folder / f"value-{rank}").read_bytes()) for rank in range(len(self.ranks))]


class Launch:
    """`accelerate launch`, as a user types it. On the CPU unless `environment` says otherwise."""

    def __init__(
        self, arguments, processes=1, options=("--main_process_port=0",), folder=ROOT, direct=False, **environment
    ):
        options = ["--multi_gpu", *options] if processes > 1 else []
        command = [sys.executable, "-m", "accelerate.commands.launch", f"--num_processes={processes}", *options]
        command = [sys.executable] if direct else command
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""} | environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen([*command, *arguments], cwd=folder, env=environment, **pipes)

    def wait(self, code=0, seconds=300):
        """Returns the output. With `code=None`, any failure is expected."""
        try:
            output = self.process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                process.kill()
            raise
        assert self.process.returncode != 0 if code is None else self.process.returncode == code, output
        return output


def write_blocks(page, folder):
    """Save each code block whose first line is a comment with a file name. Returns the names."""
    blocks = re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for code, name in blocks:
        (folder / name).write_text(code)
    return [name for _, name in blocks]


def run_script(argv, before=None):
    """For a Job: what `python *argv` would do."""
    if before:
        before()
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(os.path.abspath(argv[0])))
    runpy.run_path(argv[0], run_name="__main__")


def _main(flags, before):
    if before:
        before()
    sys.exit(train.main(flags))


def load_prepared(accelerator, task):
    """The task's model, after its start-up checks."""
    model, _ = load_model(accelerator, task)
    prepare(accelerator, task, model)
    return model


@contextmanager
def evaluating(accelerator, model, task):
    prepare(accelerator, task, model)
    with evaluation_mode(accelerator, model):
        yield


def reduce_batch(accelerator, model, task, batch):
    """What evaluation keeps of each example of one batch, with token accuracy. Use it inside `evaluating`."""
    evaluator = Evaluator(accelerator, task, {}, Budgets(), None, None)
    results = evaluator.reduce(model, {"token_accuracy": token_accuracy.reduction}, batch.to(accelerator.device))
    return [task.join_results([example], [result]) for example, result in zip(batch.examples, results, strict=True)]


def save(task, model, folder):
    save_weights(model, folder, task.config.model, added=())
    save_all_parts(task, model, folder)


def first_step(accelerator, task, model, data, tokens):
    return next(load_steps(accelerator, task, data, 0, Budget(tokens, task.runner_for(model).shares_prefixes)))


def one_update(accelerator, objective, optimizer, step, lr):
    unsaved = SimpleNamespace(weights_are_changing=lambda: None)
    if hasattr(objective.task, "step_loss"):
        step = cache_gradients(accelerator, objective.task, Replicated(accelerator, objective.model), step)
    return train.train_step(accelerator, objective, optimizer, step, lr, objective.task.config, unsaved)


class Results:
    """A run folder."""

    def __init__(self, path, output=""):
        self.path, self.output = Path(path), output

    def lines(self, split=None):
        lines = [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]
        measured = ("seconds", "tokens_per_second", "peak_memory_gb", "share_of_peak")
        timeless = [{k: v for k, v in line.items() if not k.endswith(measured)} for line in lines]
        return [line for line in timeless if split in (None, line["split"])]

    def losses(self):
        return [line["loss"] for line in self.lines("train")]

    def scores(self, **group):
        """The latest line of the whole set, or of a group."""
        return [line for line in self.lines("eval") if line["group"] == group][-1]

    def predictions(self, name="eval"):
        with max((self.path / "predictions" / name).iterdir()).open() as file:
            return [json.loads(line) for line in file]

    def texts(self):
        return [line.get("prediction") for line in self.predictions()]

    def weights(self, name="final"):
        return load_file(next((self.path / name).glob("*.safetensors")))

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.path.glob("checkpoints/step-*"))

    def snapshot(self):
        return {file: file.read_bytes() for file in self.path.rglob("*") if file.is_file()}


class Project:
    """A folder with a model's name, 22 training rows and 11 evaluation rows. In keys, __ stands for a dot."""

    def __init__(self, folder, model):
        self.folder = folder
        self.seconds = 120  # A run that takes longer has hung.
        self.train_rows, self.eval_rows = tiny.chat_rows(22), tiny.chat_rows(11, seed=1)
        self.keys = {"model__name": model, "threads": 1, "report": False, "train__batch_size": 5, "train__lr": 0.003}
        self.keys |= {"data__train": self.write("train", self.train_rows)}
        self.keys |= {"data__eval": self.write("eval", self.eval_rows)}

    def write(self, name, rows):
        return tiny.write_rows(self.folder / f"{name}.jsonl", rows)

    def module(self, name, code):
        """Write one of the user's own modules. Runs start in this folder, and so find it."""
        (self.folder / f"{name}.py").write_text(textwrap.dedent(code))

    def flags(self, name="run", **keys):
        keys = self.keys | {"output_dir": str(self.folder / name)} | keys
        return [f"--{k.replace('__', '.')}={v if isinstance(v, str) else json.dumps(v)}" for k, v in keys.items()]

    def config(self, **keys):
        return parse_arguments(self.flags(**keys)).config

    def load(self, **keys):
        """The task and the sets, in this process."""
        task = load_task(self.config(**keys))
        return task, *load_sets(task)

    def start(self, name="run", processes=1, before=None, extra=(), **keys):
        """`before` is called in each rank first; faults.py has some."""
        return Job(self.folder, processes, _main, [*self.flags(name, **keys), *extra], before)

    def run(self, name="run", processes=1, code=0, **keys):
        job = self.start(name, processes, **keys).wait(self.seconds)
        assert job.code == code, job.output
        return Results(self.folder / name, job.output)

    def evaluate(self, name="run", processes=1, **keys):
        return self.run(name, processes, **{"data__train": None} | keys)

    def refusal(self, name="run", processes=1, **keys):
        """The message of a run that must fail as a user's mistake does: once, and with no traceback."""
        output = self.run(name, processes, code=1, **keys).output
        assert output.count("\nError: ") == 1 and "Traceback" not in output, output
        return output.partition("\nError: ")[2]


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def watch_calls(module):
    """A list that gets each call's arguments. A hook would turn the fast paths off."""
    calls, forward = [], module.forward
    module.forward = wraps(forward)(
        lambda *arguments, **options: calls.append(arguments) or forward(*arguments, **options)
    )
    return calls
