"""What decides speed and memory on a GPU, checked on a CPU."""

import json
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
import transformers
from harness import Job, evaluating, first_step, load_prepared, one_update, reduce_batch
from hypothesis import assume, given
from hypothesis import strategies as st
from pretend_gpu import counting
from task_rows import MODELS, rows_for
from tiny import shaped
from torch.utils.flop_counter import FlopCounterMode

import train
from plainloop.batch import Batch, Example
from plainloop.hardware import budgets
from plainloop.runners import attention
from plainloop.runners.logit_rules import LogitRules
from plainloop.startup.model import prepare
from plainloop.training import meter
from plainloop.training.optimizer import make_optimizer
from plainloop.training.sums import StepSums


def ours(waits):
    """With padded rows, transformers looks at the mask in each forward pass, which is a wait of its own."""
    return [wait for wait in waits if "masking_utils" not in wait]


def reduce(accelerator, model, task, examples):
    batch = Batch(examples, task.collate(examples))
    with evaluating(accelerator, model, task), counting(model, getattr(task, "reference", None)) as counts:
        counts.results = reduce_batch(accelerator, model, task, batch)
    return counts


def test_the_counter_sees_each_kind_of_wait():
    model = torch.nn.Linear(2, 2)
    with counting(model) as counts:
        output = model(torch.ones(2, 2).to(model.weight.device, non_blocking=True))
        assert not counts.waits and torch.ones(2).tolist()
        output.sum().item(), output.tolist(), output[[0]], output[output > 0], torch.tensor([1], device=output.device)
    assert len(counts.waits) == 5


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_work_per_new_token_does_not_depend_on_the_rows(project, accelerator, model_folder, kind):
    keys = {"eval__generate": {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.3, "stop": ["never said"]}}
    keys |= {"task": "seq2seq", "data__columns": {"source": "prompt", "target": "completion"}} if kind == "t5" else {}
    task, _, sets = project.load(
        model__name=model_folder(kind), data__eval=project.write("many", tiny.chat_rows(64)), **keys
    )
    model = load_prepared(accelerator, task)
    settings = {"suppress_tokens": [5], "begin_suppress_tokens": [6], "no_repeat_ngram_size": 2, "min_new_tokens": 99}
    model.generation_config.update(**settings, bad_words_ids=[[7, 8]])

    def counts_for(rows, tokens):
        examples = list(islice(sets["eval"], rows))
        for number, example in enumerate(examples):
            example.new_tokens = tokens - 2 * (number % 2)  # Half of the rows leave early.
        return reduce(accelerator, model, task, examples)

    per_four_tokens = []
    for rows in (8, 64):
        short, long = counts_for(rows, 5), counts_for(rows, 9)
        per_four_tokens.append((Counter(long.operators) - Counter(short.operators), long.from_lists))
        waits = [len(ours(counts.waits) if kind == "t5" else counts.waits) for counts in (short, long)]
        assert waits[1] - waits[0] == 4 and long.from_lists == short.from_lists, long.waits
    assert per_four_tokens[0] == per_four_tokens[1]


CASES = ["causal_lm", "system", "choices", "dpo", "seq2seq", "classification", "token_classification"]


def load_case(project, accelerator, model_folder, case):
    task = case if case in MODELS else "causal_lm"
    rows, keys = rows_for(task, project), {"task": "recipes.dpo.Preference" if case == "dpo" else task}
    more = {"system": {"system": "the cat " * 60}, "choices": {"choices": ["sat", "ran on"], "label": 0}}
    more["dpo"] = {"chosen": "sat", "rejected": "ran on"}
    rows = [({"prompt": row["prompt"]} if case in ("choices", "dpo") else row) | more.get(case, {}) for row in rows]
    keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows))
    task, data, sets = project.load(model__name=model_folder("bert" if "class" in task else MODELS[task]), **keys)
    reduce(
        accelerator, model := load_prepared(accelerator, task), task, list(sets["eval"])
    )  # It tries a second model once.
    return model, task, data, sets["eval"]


@pytest.mark.parametrize("case", CASES)
def test_a_scored_batch_waits_once(project, accelerator, model_folder, case):
    model, task, _, data = load_case(project, accelerator, model_folder, case)
    waits = reduce(accelerator, model, task, list(data)).waits
    assert len(waits if getattr(task.runner_for(model), "packed", False) else ours(waits)) == 1, waits


@pytest.mark.parametrize("case", CASES)
def test_a_training_step_waits_once(project, accelerator, model_folder, case):
    model, task, data, _ = load_case(project, accelerator, model_folder, case)
    objective, optimizer = train.Objective(model, task), make_optimizer(model, task.config.train)
    for budget, batches in ((1, 5), (10_000, 1)):
        step = first_step(accelerator, task, model, data, budget)
        with counting(model, getattr(task, "reference", None)) as counts:
            one_update(accelerator, objective, optimizer, step, 1e-3)
        waits = counts.waits if getattr(task.runner_for(model), "packed", False) else ours(counts.waits)
        assert len(step.batches) == batches and len(waits) == 1, waits


TOKEN = st.integers(0, 5)
SETTINGS = {
    "repetition_penalty": st.just(1.5),
    "no_repeat_ngram_size": st.integers(1, 3),
    "bad_words_ids": st.just([[1], [2, 3]]),
    "min_length": st.integers(1, 5),
    "min_new_tokens": st.integers(1, 3),
    "forced_bos_token_id": TOKEN,
    "forced_eos_token_id": TOKEN,
    "suppress_tokens": st.just([4]),
    "begin_suppress_tokens": st.just([5, 2]),
}


@given(
    st.fixed_dictionaries({}, optional=SETTINGS),
    st.lists(st.lists(TOKEN, min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_rules_for_a_batch_are_transformers_own_for_each_row(settings, prompts):
    forced = {settings.get("forced_bos_token_id"), settings.get("forced_eos_token_id")}
    assume(not forced & set(settings.get("suppress_tokens", [])))  # transformers refuses that.
    config = transformers.GPT2Config(vocab_size=6, n_embd=4, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    model, settings = transformers.GPT2LMHeadModel(config).eval(), transformers.GenerationConfig(**settings)
    options = {"max_new_tokens": 4, "output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    own = [model.generate(torch.tensor([p]), settings, eos_token_id=0, pad_token_id=9, **options) for p in prompts]
    examples = [Example({}, 0, 0, prompt=prompt, new_tokens=4) for prompt in prompts]
    rules = LogitRules(settings, settings.repetition_penalty or 1, [0], examples, own[0].logits[0])
    for step in range(min(len(output.scores) for output in own)):
        scores = rules.apply(torch.cat([output.logits[step] for output in own]))
        torch.testing.assert_close(scores, torch.cat([output.scores[step] for output in own]))
        tokens = [output.sequences[0, len(prompt) + step] for output, prompt in zip(own, prompts, strict=True)]
        rules.advance(torch.stack(tokens))


def types_in_half_precision(flags):
    """Of what attention and the experts multiply, in a whole run."""
    seen, attention, grouped = set(), torch.nn.functional.scaled_dot_product_attention, torch.nn.functional.grouped_mm

    def watched(name, function):
        def call(*tensors, **options):
            if torch.is_autocast_enabled("cpu"):
                seen.add((name, tensors[1].dtype, torch.backends.cuda.cudnn_sdp_enabled()))
            return function(*tensors, **options)

        return call

    def prepare_and_watch(*arguments):
        budgets = prepare(*arguments)  # The start-up checks also run the model as its library does.
        torch.nn.functional.scaled_dot_product_attention = watched("keys", attention)
        torch.nn.functional.grouped_mm = watched("experts", grouped)
        return budgets

    train.prepare = prepare_and_watch
    assert train.main(flags) == 0
    return seen


def test_under_autocast_keys_and_experts_are_in_half_precision(project, model_folder):
    project.keys |= {"model__name": model_folder("mixtral"), "eval__generate": {"always": True, "max_new_tokens": 3}}
    project.keys |= {"train__lr": 1e-3, "train__gradient_checkpointing": True, "eval__every": 2}
    [seen] = Job(project.folder, 1, types_in_half_precision, project.flags(precision="bf16")).values
    assert seen == {("keys", torch.bfloat16, False), ("experts", torch.bfloat16, False)}
    lines = [json.loads(line) for line in (project.folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines] == pytest.approx([x["loss"] for x in project.run("fp32").lines()], rel=0.03)
    saved = project.evaluate("saved", model__name=str(project.folder / "run/final"), precision="bf16")
    assert saved.scores()["loss"] == pytest.approx(lines[-1]["loss"], abs=1e-5)


def test_key_heads_are_repeated_where_no_kernel_takes_them_grouped(project, accelerator, monkeypatch):
    task, _, sets = project.load()
    model, heads = load_prepared(accelerator, task), []
    expected, sdpa = reduce(accelerator, model, task, list(sets["eval"])).results, attention._sdpa
    monkeypatch.setattr(attention, "lacks_grouped_kernel", lambda query: True)
    monkeypatch.setattr(
        attention, "_sdpa", lambda *given, **more: heads.append(given[2].shape[1]) or sdpa(*given, **more)
    )
    results = reduce(accelerator, model, task, list(sets["eval"])).results
    assert heads == [4, 4] and [r["loss"] for r in results] == pytest.approx([r["loss"] for r in expected])


def test_that_holds_for_a_model_that_is_not_packed_and_for_no_other_in_the_process(project, accelerator, monkeypatch):
    monkeypatch.setattr(attention, "lacks_grouped_kernel", lambda query: True)
    task, *_ = project.load()
    task.may_pack = False
    model, heads, sdpa = load_prepared(accelerator, task), [], attention._sdpa
    monkeypatch.setattr(
        attention, "_sdpa", lambda *given, **more: heads.append(given[2].shape[1]) or sdpa(*given, **more)
    )
    ids = torch.arange(5, 12)[None]
    torch.testing.assert_close(model(ids).logits, plain.load(project.keys["model__name"])[0](ids).logits)
    assert heads == [4, 4] and transformers.AttentionInterface()["sdpa"] is sdpa


def test_the_estimate_of_activations_and_keys_is_near_what_a_model_keeps():
    model, kept = shaped(2, "cpu", vocab_size=8), {}

    def note(tensor):
        if 64 in tensor.shape or (tensor.numel() % (64 * 3) == 0 and tensor.shape[0] == 3):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        cache = model.model(torch.zeros(1, 64, dtype=torch.long), use_cache=True).past_key_values
    assert 0.7 < sum(kept.values()) / 64 / budgets.activation_bytes(model, 2) < 1.1
    assert budgets.cache_bytes(model.config, 2) * 64 == sum(
        2 * (s.keys.numel() + s.values.numel()) for s in cache.layers
    )


def test_budgets_follow_the_gpu_and_the_model():
    def on(gigabytes, model, trains=True):
        return budgets.budgets_for(model, gigabytes * 10**9, half=True, trains=trains)

    small, large = on(24, shaped()), on(80, shaped())
    assert 2048 < small.train < 8192 and 16_384 < large.train < 65_536 and large.score == 65_536
    assert (
        small.generate < on(24, shaped(), trains=False).generate < on(24, shaped(num_key_value_heads=2), False).generate
    )
    (model := shaped()).gradient_checkpointing_enable()
    assert on(24, model).train > 5 * small.train and on(8, shaped()) == budgets.Budgets(512, 512, 512)


def smallest_gpu(totals):
    accelerator = train.Accelerator(cpu=True)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=totals[accelerator.process_index])
    gpu = SimpleNamespace(device=SimpleNamespace(type="cuda"), gather=accelerator.gather)
    make = torch.tensor
    torch.tensor = lambda values, device: make(values)
    return budgets.least_memory(gpu)


def test_all_ranks_plan_for_the_smallest_gpu(tmp_path):
    assert Job(tmp_path, 2, smallest_gpu, [80 * 10**9, 24 * 10**9]).values == [24 * 10**9] * 2


def test_the_share_of_the_peak_counts_the_products_that_were_made(project, accelerator, monkeypatch):
    task, data, _ = project.load()
    model, sums = load_prepared(accelerator, task), StepSums()
    step = first_step(accelerator, task, model, data, 100)
    monkeypatch.setattr(meter, "gpu_name", lambda device: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(meter, "peak_memory_gb", lambda: 1.5)
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=iter([0, 2]).__next__))
    measuring = meter.Meter(SimpleNamespace(num_processes=1, device=None, mixed_precision="bf16"), model)
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.addmm_: lambda _, a, b, **k: 2 * a[0] * a[1] * b[1]}
    ) as flops:
        for batch in step.batches:
            train.Objective(model, task)(batch, sums).backward()
    products = sum(
        count for op, count in flops.get_flop_counts()["Global"].items() if "bmm" not in str(op) and "mm" in str(op)
    )
    values = measuring.read(step, sums.result(accelerator, step, torch.zeros(())))
    assert values["share_of_peak"] == pytest.approx(products / 2 / 989e12, abs=0) and values["peak_memory_gb"] == 1.5
