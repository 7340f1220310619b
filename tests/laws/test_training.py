from functools import partial
from itertools import islice

import faults
import plain
import pytest
import torch
from accelerate import Accelerator
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from plainloop.batch import Example
from plainloop.config import Train
from plainloop.data.batching import cut, padded_size
from plainloop.data.order import step_examples
from plainloop.gather import deal
from plainloop.training.optimizer import learning_rate, make_optimizer


@pytest.mark.parametrize(("processes", "budget"), [(1, 4096), (1, 1), (2, 80), (3, 4096), (3, 50)])
@pytest.mark.in_ci("1-4096", "1-1", "3-50")
def test_any_split_gives_the_plain_training_run(project, processes, budget):
    """22 rows in steps of 5: each epoch ends with 2 rows, fewer than 3 ranks."""
    run = project.run(processes=processes, train__max_batch_tokens=budget, train__epochs=2, **plain.CONSTANT)
    model, tokenizer = plain.load(project.keys["model__name"])
    plain.assert_same_training(run, plain.train(project, model, lambda rows: plain.loss(model, tokenizer, rows), 10))


@pytest.mark.parametrize("processes", [1, 3])
def test_the_gradient_is_that_of_one_plain_batch(project, processes):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    run = project.run(processes=processes, train__batch_size=22, train__max_batch_tokens=90, train__max_grad_norm=0)
    state = torch.load(run.path / "checkpoints/step-000001/optimizer.bin", weights_only=True)["state"]
    model, tokenizer = plain.load(project.keys["model__name"])
    plain.loss(model, tokenizer, project.train_rows).backward()
    parameters = [p for group in make_optimizer(model, Train()).param_groups for p in group["params"]]
    for number, parameter in enumerate(parameters):
        torch.testing.assert_close(state[number]["exp_avg"] * 10, parameter.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("keys", [{"train__gradient_checkpointing": True}, {"data__workers": 2}])
def test_options_for_the_hardware_leave_the_run_as_it_is(project, keys):
    assert project.run("other", 2, **keys).losses() == pytest.approx(project.run().losses(), abs=1e-4)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.soak
def test_a_compiled_run_matches_and_saves_plain_weights(project, checkpointing):
    project.keys |= {"train__gradient_checkpointing": checkpointing, "train__max_steps": 2}
    compiled, eager = project.run("compiled", 2, train__compile=True, before=faults.use_quick_compiler), project.run()
    assert compiled.losses() == pytest.approx(eager.losses(), abs=1e-4) and "uncompiled" not in compiled.output
    assert compiled.weights().keys() == eager.weights().keys()


def test_a_run_that_compiled_nothing_says_so(project):
    switch_off = partial(faults.set_variable, "TORCHDYNAMO_DISABLE", "1")
    assert "runs uncompiled" in project.run(train__compile=True, before=switch_off).output


def test_evaluation_never_changes_a_run_with_dropout(project, model_folder):
    project.keys["model__name"] = model_folder("gpt2", resid_pdrop=0.3)
    sampled = {"eval__generate__always": True, "eval__generate__temperature": 1.0, "eval__generate__max_new_tokens": 3}
    watched, blind = project.run("watched", eval__every=1, **sampled), project.run("blind", data__eval={})
    torch.testing.assert_close(watched.weights(), blind.weights(), atol=0, rtol=0)
    without_dropout = project.run("none", model__name=model_folder("gpt2"))
    assert abs(blind.losses()[0] - without_dropout.losses()[0]) > 1e-3


def test_final_loads_in_plain_transformers_and_stops_at_the_end_of_turn(project, model_folder):
    run = project.run(model__name=model_folder("qwen3", dtype="bfloat16"), processes=2)
    model, tokenizer = plain.load(run.path / "final")
    assert {tensor.dtype for tensor in run.weights().values()} == {torch.float32}
    assert plain.loss(model, tokenizer, project.eval_rows).item() == pytest.approx(run.scores()["loss"], abs=1e-5)
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    assert "packed_rows" not in (run.path / "final/config.json").read_text()


def test_bf16_autocast_stays_near_fp32(project):
    half, full = project.run("half", precision="bf16"), project.run()
    assert half.losses() != full.losses() and half.losses() == pytest.approx(full.losses(), abs=0.05)


def test_label_smoothing_is_in_the_training_loss_only(project):
    run = project.run(train__label_smoothing=0.2, train__batch_size=22)
    model, tokenizer = plain.load(project.keys["model__name"])
    assert run.losses() == pytest.approx([plain.loss(model, tokenizer, project.train_rows, 0.2).item()], abs=1e-5)
    assert run.lines("eval")[0]["loss"] == pytest.approx(
        plain.loss(model, tokenizer, project.eval_rows).item(), abs=1e-5
    )


@pytest.mark.parametrize("added", [[], ["<mark>"]])
def test_lora_saves_adapters_that_load_and_merge(project, added):
    from peft import AutoPeftModelForCausalLM

    run = project.run(processes=2, model__lora={"r": 2, "merge": True}, model__add_tokens=added)
    stored = run.weights("checkpoints/step-000005")
    assert all("lora" in name or (added and ("embed" in name or "lm_head" in name)) for name in stored)
    assert run.scores()["loss"] < run.lines("eval")[0]["loss"]
    for model, tokenizer in (plain.load(run.path / "merged"), plain.load(run.path / "final", AutoPeftModelForCausalLM)):
        assert plain.loss(model, tokenizer, project.eval_rows).item() == pytest.approx(run.scores()["loss"], abs=1e-4)


def test_added_tokens_grow_the_model(project):
    model, tokenizer = plain.load(project.run(model__add_tokens=["<mark>"]).path / "final")
    assert tokenizer("<mark>")["input_ids"] == [model.config.vocab_size - 1]


def test_drop_last_and_the_order_of_rows(project):
    task, data, _ = project.load()
    steps = [[example.index for example in step] for step in islice(step_examples(task.config, data, 0), 10)]
    first, second = ([index for step in epoch for index in step] for epoch in (steps[:5], steps[5:]))
    assert sorted(first) == sorted(second) == list(range(22)) and first != second
    assert len(project.run(train__drop_last=True).losses()) == 4


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_biases_and_norms_do_not_decay(model_folder, kind):
    import tiny

    model, _ = plain.load(model_folder(kind), tiny.KINDS[kind][0])
    decayed, _ = make_optimizer(model, Train(weight_decay=0.1)).param_groups
    layers = [(name, m) for name, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D", "Embedding")]
    assert set(decayed["params"]) == {module.weight for name, module in layers if "bias" not in name}


def test_the_learning_rate_warms_up_and_decays():
    rates = [learning_rate(Train(lr=1.0, warmup=2), step, 6) for step in range(1, 7)]
    assert rates == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert learning_rate(Train(lr=1.0, warmup=0, schedule="cosine"), 3, 4) == pytest.approx(0.5)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=40), st.integers(1, 120), st.integers(1, 5))
def test_cutting_and_dealing_keep_each_example_once(lengths, budget, ranks):
    batches = cut([Example({}, length, 1, index=n) for n, length in enumerate(lengths)], budget)
    assert all(len(batch) == 1 or padded_size(batch) <= budget for batch in batches)
    costs = [padded_size(batch) for batch in batches]
    shares = deal(batches, costs, ranks)
    assert sorted(e.index for share in shares for batch in share for e in batch) == list(range(len(lengths)))
    loads = [sum(map(padded_size, share)) for share in shares]
    assert max(loads) - min(loads) <= max(costs)


def test_a_context_that_model_kwargs_lengthen_is_used(project):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 10000.0}
    kwargs, text = {"max_position_embeddings": 1024, "rope_parameters": rope}, "the cat sat on the mat " * 70
    file = project.write("long", [{"prompt": text, "completion": "ran home"}])
    [line] = project.evaluate(data__eval=file, model__kwargs=kwargs).predictions()
    model = AutoModelForCausalLM.from_pretrained(project.keys["model__name"], **kwargs)
    tokenizer = AutoTokenizer.from_pretrained(project.keys["model__name"])
    start = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
    answer = tokenizer("ran home<|im_end|>", add_special_tokens=False)["input_ids"]
    loss = model(torch.tensor([start + answer]), labels=torch.tensor([[-100] * len(start) + answer])).loss
    assert len(start) > 256 and line["loss"] == pytest.approx(loss.item() * len(answer), rel=1e-5)


def as_a_failed_trainer_leaves_it():
    Accelerator(cpu=True).sync_gradients = False


def test_what_another_loop_left_in_accelerate_changes_nothing(project):
    assert project.run(before=as_a_failed_trainer_leaves_it).losses() == project.run("fresh").losses()
