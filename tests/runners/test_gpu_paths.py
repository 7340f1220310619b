"""The GPU's fast paths: attention in one kernel, compiled layers, and decoding with a fixed cache."""

import random
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import faults
import gpus
import plain
import pytest
import tiny
import torch
from harness import Job, evaluating, load_prepared, reduce_batch
from hypothesis import given
from hypothesis import strategies as st
from pretend_gpu import counting
from stand_in import flash, graphs
from torch._dynamo.utils import counters

import train
from plainloop.batch import Batch, Example
from plainloop.config import Config, Train
from plainloop.data.encoding import Summary
from plainloop.data.workload import token_passes
from plainloop.runners import causal, compiler, fixed_decoding, gpu_probes, head, varlen
from plainloop.runners.packing import pack
from plainloop.scores import chunk_rows

FAMILIES = ["llama", "qwen3", "gemma3_text"]
SAMPLING = {"always": True, "max_new_tokens": 20, "temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2}


def pretend_kernel(stack=None):
    """The kernel's reference takes fp32 here, so that the paths can be compared exactly, and compiled on the CPU."""
    (stack or gpus.FOR_GOOD).enter_context(flash.flash_kernel([torch.float32, torch.bfloat16]))
    patches = (stack or gpus.FOR_GOOD).enter_context(pytest.MonkeyPatch.context())
    for module in (causal, fixed_decoding, gpu_probes):
        patches.setattr(module, "has_varlen_kernel", lambda weight: True)


@pytest.fixture
def kernel():
    with ExitStack() as stack:
        pretend_kernel(stack)
        yield


@pytest.mark.parametrize("takes_groups", [True, False], ids=["2.12", "2.11"])
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6), st.integers(0, 4))
def test_one_call_of_the_kernel_is_the_attention_of_each_row(takes_groups, rows, window):
    layout = pack(rows)
    slots, width = layout["slots"], layout["slots"].shape[1]
    generator = torch.Generator().manual_seed(0)
    states = [torch.randn(1, n, len(layout["origins"]), 8, generator=generator).requires_grad_() for n in (4, 2, 2)]
    allowed = torch.ones(width, width).tril().triu(1 - (window or width)).bool()
    by_row = [part[0][:, slots].transpose(0, 1) for part in states]
    wanted = torch.nn.functional.scaled_dot_product_attention(*by_row, allowed, enable_gqa=True)
    wanted = wanted.transpose(1, 2).flatten(0, 1)[layout["origins"]]
    with flash.flash_kernel([torch.float32]), pytest.MonkeyPatch.context() as patches:
        patches.setattr(varlen, "_TAKES_GROUPS", takes_groups)
        attention = varlen.Varlen(slots, layout["origins"], torch.device("cpu"))
        found = attention.attend(*states, attention.make_mask(window))[0]
        gradients = [torch.autograd.grad(output.square().sum(), states) for output in (found, wanted)]
    torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]), atol=1e-4, rtol=1e-4)


def loaded(project, accelerator, model_folder, kind, rows, **keys):
    name = model_folder(kind, max_position_embeddings=2048)
    task, _, sets = project.load(model__name=name, data__eval=project.write("rows", rows), **keys)
    return task, load_prepared(accelerator, task), list(sets["eval"])


def real_rows(count):
    generator = random.Random(0)

    def text(median):
        return " ".join(generator.choices(tiny.WORDS, k=1 + int(min(median * generator.lognormvariate(0, 1), 150))))

    return [{"prompt": text(12), "completion": text(20)} for _ in range(count)]


@pytest.mark.parametrize("kind", FAMILIES)
def test_uneven_rows_and_samples_of_a_prompt_launch_about_as_much_as_even_rows(
    project, accelerator, model_folder, kernel, monkeypatch, kind
):
    monkeypatch.setattr(head, "chunk_rows", lambda device, training: chunk_rows(torch.device("cuda"), training))
    even = [{"prompt": f"{letter} cat", "completion": "sat on the mat"} for letter in "ABCDEFGH" * 2]
    samples = [{"prompt": "the cat " * (60 + n % 2), "completion": f"{n} sat"} for n in range(16)]
    task, model, examples = loaded(project, accelerator, model_folder, kind, even + real_rows(16) + samples)
    launches = []
    for rows in (examples[:16], examples[16:32], examples[32:]):
        batch = Batch(rows, task.collate(rows))
        with counting(model) as counts:
            task.score(model, batch.to(accelerator.device)).loss.sum().backward()
        launches.append(len(counts.operators))
        assert counts.operators.count("_varlen_attn_backward") == model.config.num_hidden_layers and not counts.waits
        model.zero_grad()
    assert max(launches) <= 1.2 * launches[0]


def new_graphs():
    return counters["stats"]["unique_graphs"]


def compile_for_many_batches(project, name):
    pretend_kernel()
    faults.use_quick_compiler("eager")
    accelerator = train.Accelerator(cpu=True, mixed_precision="bf16")
    keys = {"train__compile": True, "eval__generate": SAMPLING}
    task, model, examples = loaded(project, accelerator, lambda *_, **__: name, None, real_rows(230), **keys)
    objective, sizes, graphs_so_far = train.Objective(model, task), random.Random(0), []
    for _ in range(51):
        rows = sizes.sample(examples, sizes.randint(1, 8))
        with accelerator.autocast():
            total = objective(Batch(rows, task.collate(rows)))
        total.backward()
        graphs_so_far.append(new_graphs())

    faults.never_stop()
    with evaluating(accelerator, model, task):
        for count, tokens in ((3, 2), (7, 20)):
            reduce_batch(accelerator, model, task, generating(task, examples[:count], tokens))
            graphs_so_far.append(new_graphs())
    return graphs_so_far, dict(counters["graph_break"]), task.runner_for(model).compiler.is_on


def generating(task, examples, tokens):
    examples = [replace(example, new_tokens=tokens) for example in examples]
    return Batch(examples, task.collate(examples))


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.in_ci("gemma3_text")
def test_a_layer_is_one_graph_for_any_batch_and_any_token(project, model_folder, kind):
    job = Job(project.folder, 1, compile_for_many_batches, project, model_folder(kind, max_position_embeddings=2048))
    [(graphs_so_far, breaks, is_on)] = job.values
    assert is_on and not breaks, job.output
    assert graphs_so_far[50] - graphs_so_far[0] <= 2 and graphs_so_far[-1] == graphs_so_far[-2] > graphs_so_far[50]


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_host_waits_once_in_eight_tokens(project, accelerator, model_folder, kernel, monkeypatch, kind):
    task, model, examples = loaded(project, accelerator, model_folder, kind, real_rows(5), eval__generate=SAMPLING)
    monkeypatch.setattr(task.runner_for(model).decoder, "_stopped", lambda ids: False)
    waits = []
    with evaluating(accelerator, model, task):
        for tokens in (2, 8, 40):  # The first generation has the check.
            with counting(model) as counts:
                reduce_batch(accelerator, model, task, generating(task, examples, tokens))
            waits.append(len(counts.waits))
    assert waits[1:] == [2, 6]  # One is for the loss.


@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {"samples": 3}), ("gemma3_text", {"stop": ["e", " "], "samples": 2})]
)
@pytest.mark.in_ci("gemma3_text-more1")
def test_a_fixed_cache_gives_the_texts_of_the_plain_path(project, model_folder, kind, more):
    """With rows that finish early, so that the batch shrinks."""
    project.keys |= {"model__name": model_folder(kind), "eval__generate": SAMPLING | more | {"max_new_tokens": 40}}
    project.write("eval", tiny.chat_rows(40))
    before = gpus.stand_in_and(allow_fp32_on_the_stand_in, faults.insist_on_fast_paths)
    fixed = project.evaluate("fixed", precision="fp32", before=before).predictions()
    assert [[line.get(key) for key in ("prediction", "samples", "cut_off")] for line in fixed] == [
        [line.get(key) for key in ("prediction", "samples", "cut_off")] for line in project.evaluate().predictions()
    ]


def allow_fp32_on_the_stand_in():
    check = flash._check
    flash._check = lambda *arguments: check(*arguments[:-1], [torch.float32])
    varlen.HALF_DTYPES = [torch.float32]


def break_kernel(how):
    original = flash._options
    changes = {"not causal": lambda c, s, left, right: (False, s, left, -1), "raises": None}
    changes["wider window"] = lambda c, s, left, right: (c, s, left + (left > 0), right)
    flash._options = lambda *given, **more: changes[how](*original(*given, **more))


def break_replay():
    graphs.Graph.replay = lambda self: None


def wait_in_the_step():
    make_mask = fixed_decoding.FixedCache.make_mask
    fixed_decoding.FixedCache.make_mask = lambda self, **given: self.first[0].item() or make_mask(self, **given)


def break_compiler(how):
    def wrong(function, *args, **kwargs):
        result = function(*args, **kwargs)
        if not torch.is_tensor(result):
            return result
        return result * 1.2 if how == "forward" else result * 2 - result.detach()

    counters["stats"]["unique_graphs"] += 1
    torch.compile = lambda *_, **__: None if how == "raises" else wrong


BROKEN = {
    "kernel-not-causal": (partial(break_kernel, "not causal"), "attention in one kernel"),
    "kernel-window": (partial(break_kernel, "wider window"), "attention in one kernel"),
    "kernel-raises": (partial(break_kernel, "raises"), "attention in one kernel"),
    "replay": (break_replay, "decoding with a fixed cache"),
    "wait": (wait_in_the_step, "decoding with a fixed cache"),
    "compiler-forward": (partial(break_compiler, "forward"), "train.compile failed"),
    "compiler-backward": (partial(break_compiler, "backward"), "train.compile failed"),
    "compiler-raises": (partial(break_compiler, "raises"), "train.compile failed"),
}


@pytest.mark.parametrize("case", BROKEN)
@pytest.mark.in_ci("kernel-window", "replay", "compiler-backward")
def test_a_path_that_fails_or_is_wrong_gives_way_in_one_line(project, case):
    fault, words = BROKEN[case]
    project.write("eval", project.eval_rows[:2])
    project.keys |= {"train__max_steps": 2, "eval__on_start": False, "data__workers": 0, "precision": "fp32"}
    project.keys |= {"eval__generate": {"always": True, "max_new_tokens": 5}, "train__gradient_checkpointing": True}
    before = gpus.stand_in_and(allow_fp32_on_the_stand_in, fault)
    run, cpu = project.run("gpu", before=before, train__compile="compiler" in case or "auto"), project.run()
    [note] = [line for line in run.output.splitlines() if "Note: " in line]
    assert words in note and run.losses() == pytest.approx(cpu.losses(), abs=1e-4) and run.texts() == cpu.texts()


def without_a_compiler():
    torch._inductor.config.cpp.cxx = ("no-such-compiler",)
    torch.compiler.config.force_disable_caches = True


@pytest.mark.soak
def test_a_missing_compiler_gives_way_too(project):
    project.keys |= {"train__max_steps": 1, "data__eval": {}}
    run = project.run(train__compile=True, before=without_a_compiler)
    assert run.output.count("runs uncompiled") == 1 and run.losses() == project.run("plain").losses()


@pytest.mark.parametrize(
    ("kind", "keys", "before"),
    [
        ("qwen3", {"model__lora": {"r": 2, "dropout": 0.1}, "train__gradient_checkpointing": True}, pretend_kernel),
        ("gemma3_text", {"train__label_smoothing": 0.1}, pretend_kernel),
        ("llama", {}, None),
    ],
    ids=["lora", "windows", "cpu"],
)
@pytest.mark.soak
def test_inductor_gives_the_plain_run(project, model_folder, kind, keys, before):
    project.keys |= keys | plain.CONSTANT | {"model__name": model_folder(kind), "train__lr": 1e-3}
    project.keys |= {"eval__generate": SAMPLING | {"every": 99}, "eval__every": 2}
    project.seconds = 1200
    compiled, own = project.run("compiled", train__compile=True, before=before), project.run()
    assert "uncompiled" not in compiled.output and "plain path" not in compiled.output
    assert compiled.texts() == own.texts()
    for found, wanted in zip(compiled.lines(), own.lines(), strict=True):
        assert [found.get(key) for key in ("loss", "grad_norm")] == pytest.approx(
            [wanted.get(key) for key in ("loss", "grad_norm")], abs=1e-4
        )


def test_auto_compiles_a_long_run_on_a_gpu_and_no_other(project, accelerator, request):
    def passes(steps):
        summary = Summary(examples=10_000, tokens=3_000_000)
        return token_passes(Config(train=Train(max_steps=steps)), [summary], [], rolls_out=False)

    assert passes(100) == 3 * 100 * 32 * 300
    assert [compiler.repays_compiling(tiny.shaped(), passes(steps)) for steps in (100, 1000)] == [False, True]

    def compiles(token_passes):
        task, *_ = project.load()
        task.fit_to_data(0, token_passes)
        return task.runner_for(load_prepared(accelerator, task)).compiler.is_on

    assert not compiles(10**12)
    request.getfixturevalue("kernel")
    assert compiles(10**12) and not compiles(10**6)


def test_long_shared_prompts_keep_the_paths_that_hold_them_once(monkeypatch):
    layout = pack([[1] * 2000 + [number] * 10 for number in range(200)])
    assert not varlen.suits_varlen(layout["slots"], layout["origins"])
    model = SimpleNamespace(device=torch.device("cuda"), config=tiny.shaped().config)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 10**9))

    def fits(samples):
        example = Example({}, 2000, 0, prompt=[1] * 2000, new_tokens=9, samples=samples)
        return fixed_decoding.fits_a_fixed_cache(model, [example])

    assert fits(8) and not fits(1000)
