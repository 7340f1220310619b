"""Things that go wrong, set up inside a rank before its run starts."""

import multiprocessing
import os
import resource
import signal
import time
import weakref
from functools import partial

import datasets
import huggingface_hub
import psutil
import tiny
import torch
from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker

import train
from plainloop.data.batching import padded_size
from plainloop.runners import causal
from plainloop.runners.decoding import Decoder
from plainloop.tasks.causal_lm import CausalLM


def _is_rank(rank):
    return rank is None or int(os.environ.get("RANK", 0)) == rank


def at_step(step, action, rank=None):
    """Do something just before this training step."""
    return partial(_at_step, step, action, rank)


def _at_step(wanted, action, rank):
    original = train.train_step

    def train_step(accelerator, objective, optimizer, step, *rest):
        if step.number == wanted and _is_rank(rank):
            action(accelerator.unwrap_model(objective).model)
        return original(accelerator, objective, optimizer, step, *rest)

    train.train_step = train_step


def terminate(model):
    os.kill(os.getpid(), signal.SIGTERM)


def interrupt(model):
    os.kill(os.getpid(), signal.SIGINT)


def crash(model):
    raise ZeroDivisionError("a bug on one rank")


def exhaust_memory(model):
    torch.empty(2**60, dtype=torch.uint8)


def fill_disk(model):
    """Writes past 30 kB now fail in the operating system, as they do on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))


def poison_word(model):
    """The loss of any row that holds a capital Z becomes NaN."""
    model.get_input_embeddings().weight.data[tiny.make_tokenizer().convert_tokens_to_ids("Z")] = torch.nan


def small_memory(tokens, rank=None):
    """A batch of more tokens than this makes a real allocation fail."""
    return partial(_small_memory, tokens, rank)


def _small_memory(tokens, rank):
    original = CausalLM.score

    def score(self, model, batch):
        if _is_rank(rank) and padded_size(batch.examples) > tokens:
            exhaust_memory(model)
        return original(self, model, batch)

    CausalLM.score = score


def in_folder(folder):
    return partial(os.chdir, folder)


def set_variable(name, value):
    os.environ[name] = value


def terminate_family(model):
    """As the launcher does: the signal goes to a rank and to its loader workers."""
    for process in [*psutil.Process().children(), psutil.Process()]:
        process.terminate()


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True


def stay_apart(processes):
    """The environment promises more processes than Accelerate has joined."""
    Accelerator(cpu=True)
    os.environ["WORLD_SIZE"] = str(processes)


def pause(model):
    time.sleep(600)


def send(number, model=None):
    os.kill(os.getpid(), number)


def kill(model):
    send(signal.SIGKILL)


def freeze(model):
    """As a machine that loses power, it closes no connection."""
    send(signal.SIGSTOP)


def never_stop():
    finish = Decoder.finish
    Decoder._stopped = lambda *_: False
    Decoder.finish = lambda self, ids: finish(self, [token for token in ids if token not in self.stop_ids])


def close_pipe_and_interrupt(model=None):
    """Ctrl-C on `train.py | tee log`: the reader goes, and the signal comes."""
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    send(signal.SIGINT)


def while_evaluating(step, action, rank=None):
    """Do something in the first batch of the evaluation that follows this training step."""
    return partial(_while_evaluating, step, action, rank)


def _while_evaluating(step, action, rank):
    original, armed = CausalLM.score, []
    _at_step(step, lambda model: armed.append(True), rank)

    def score(self, model, batch):
        if not model.training and armed and armed.pop():
            action(model)
        return original(self, model, batch)

    CausalLM.score = score


def break_tracker(model):
    def log(*arguments, **options):
        raise ConnectionError("the service is down")

    TensorBoardTracker.log = log


def together(*actions):
    return partial(_together, actions)


def _together(actions, *arguments):
    for action in actions:
        action(*arguments)


def start_workers_by(method):
    return partial(multiprocessing.set_start_method, method, force=True)


def use_quick_compiler(backend="aot_eager"):
    original = torch.compile
    torch.compile = lambda function, dynamic, options: original(function, dynamic=dynamic, backend=backend)


def insist_on_fast_paths():
    """After the checks, a packed model must use the kernel, and decode with a fixed cache."""

    def refuse(*arguments, **options):
        raise AssertionError("A plain path was taken.")

    attention_for = causal.CausalRunner._attention_for
    causal.Blocks = causal.Branches = causal.Continuation = refuse
    causal.CausalRunner._attention_for = lambda self, batch: attention_for(self, batch) or refuse()


def insist_that_the_group_ends():
    """If a process group outlives end_training, its threads hang or abort the exit now and then. This always fails."""
    original = Accelerator.end_training

    def end_training(self):
        group = weakref.ref(torch.distributed.group.WORLD)
        original(self)
        assert group() is None, "Something still holds the process group, such as DDP's wrapper."

    Accelerator.end_training = end_training


THEIRS = [
    ".notes.partial",
    ".final.old",
    ".best.1.partial",
    "a/.b.old",
    "predictions/old/step-000009.jsonl",
    "notes.txt",
]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")


def intact(folder, names):
    return all((folder / name).read_text() == f"my {name}" for name in names)
