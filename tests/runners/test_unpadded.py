"""An encoder's shortcuts: no padding in its layers, and its last layer for the first token alone."""

import copy
import random
from functools import cache, partial

import gpus
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from task_rows import use

from plainloop.batch import pad_inputs
from plainloop.config import RunConfig
from plainloop.hardware.budgets import default_budgets
from plainloop.runners import unpadded as _unpadded
from plainloop.runners.classifier import ClassifierRunner

SIZES = tiny.KINDS["bert"][1] | {"num_hidden_layers": 2, "initializer_range": 0.3}


def build(auto_class=tf.AutoModelForSequenceClassification):
    torch.manual_seed(0)
    return auto_class.from_config(tf.BertConfig(vocab_size=400, **SIZES)).eval()


def checked(model):
    runner = ClassifierRunner.for_text(model, tiny.make_tokenizer(), 0, 64)
    with torch.no_grad():
        runner.check()
    return runner


@cache
def ours_and_untouched(auto_class):
    model = build(auto_class)
    return checked(model), model, build(auto_class)


def rows_of(*lengths):
    generator = random.Random(0)
    return pad_inputs([[generator.randrange(4, 300) for _ in range(length)] for length in lengths], 0)


@given(
    st.sampled_from([tf.AutoModelForSequenceClassification, tf.AutoModelForTokenClassification]),
    st.lists(st.integers(1, 40), min_size=1, max_size=7),
    st.booleans(),
)
def test_any_batch_gives_the_models_own_logits_and_gradient(auto_class, lengths, has_holes):
    runner, model, untouched = ours_and_untouched(auto_class)
    inputs = rows_of(*lengths)
    inputs["token_type_ids"] = inputs["input_ids"] % 2
    if has_holes:
        inputs["attention_mask"][:, 1::3] = 0

    def real(logits):
        return logits[inputs["attention_mask"] == 1] if logits.ndim == 3 else logits

    found, wanted = real(runner.logits(inputs)), real(untouched(**inputs).logits)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(real(runner.logits(inputs)), wanted, atol=1e-4, rtol=1e-4)
    ours, own = (
        torch.cat([part.flatten() for part in torch.autograd.grad(logits.sin().sum(), list(owner.parameters()))])
        for logits, owner in ((found, model), (wanted, untouched))
    )
    assert runner.skips_padding and (ours - own).norm() <= 1e-4 * own.norm()


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.integers(0, 2000))
def test_each_row_is_in_one_group_whose_first_is_its_longest(lengths, worth):
    groups = _unpadded.group_by_length(lengths, worth)
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    assert all(lengths[group[0]] == max(lengths[row] for row in group) for group in groups)
    assert all(lengths[group[0]] - lengths[row] <= worth for group in groups for row in group)


def test_no_layer_computes_padding_and_the_last_little_but_first_tokens(monkeypatch):
    runner, tokens = checked(model := build()), []

    def counted(linear, states):
        if linear in model.bert.encoder.modules():
            tokens.append(states.shape[:-1].numel())
        return F.linear(states, linear.weight, linear.bias)

    monkeypatch.setattr(torch.nn.Linear, "forward", counted)
    with torch.no_grad():
        runner.logits(rows_of(5, 50, 30))
    assert tokens == [85] * 6 + [3, 85, 85, 3, 3, 3]
    tokens.clear()
    model(**rows_of(5, 50, 30))  # A user's own call.
    assert tokens == [150] * 12


def test_keys_and_values_are_kept_even_while_they_have_no_effect():
    """As with a new adapter, which starts at zero."""
    model = build()
    last = model.bert.encoder.layer[-1]
    torch.nn.init.zeros_(last.attention.output.dense.weight)
    wanted = [last.attention.self.query, last.attention.output.dense, last.intermediate.dense, last.output.dense]
    assert checked(model).first_token_linears == wanted


def test_a_model_that_reads_another_token_only_in_some_rows_gives_nan_and_no_wrong_number():
    model = build()
    model.bert.pooler.forward = lambda states: states[:, 40 if states.shape[1] > 40 else 0]
    with torch.no_grad():
        assert checked(model).logits(rows_of(50, 50)).isnan().all()


@pytest.mark.parametrize("when", ["before the check", "after it"])
@pytest.mark.parametrize("part", ["bert", "bert.encoder.layer.0", "bert.encoder.layer.1.output.dense"])
def test_a_users_hook_sees_the_plain_models_tensors(part, when):
    model, inputs, seen = build(), rows_of(30, 4), []
    runner = checked(model) if when == "after it" else None
    model.get_submodule(part).register_forward_hook(lambda _, __, output: seen.append(output[0]))
    runner = runner or checked(model)
    with torch.no_grad():
        runner.logits(inputs), model(**inputs)
    assert torch.equal(seen[-2], seen[-1])


@pytest.mark.parametrize(("layer", "is_unpadded"), [(-1, True), (-2, False)])
def test_the_check_is_of_what_the_task_takes(layer, is_unpadded):
    model, inputs = build(tf.AutoModel), rows_of(30, 4)
    model.config.output_hidden_states = True
    runner = ClassifierRunner.for_text(model, tiny.make_tokenizer(), 0, 64, lambda output: output.hidden_states[layer])
    with torch.no_grad():
        runner.check()
    assert runner.skips_padding == is_unpadded
    torch.testing.assert_close(runner.logits(inputs)[0], model(**inputs).hidden_states[layer][0], atol=1e-4, rtol=1e-4)


def test_a_model_whose_attention_is_changed_after_the_check_runs_padded():
    runner, inputs = checked(model := build()), rows_of(30, 4)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(runner.logits(inputs), model(**inputs).logits)


def test_the_start_up_check_finds_rows_that_attend_to_padding(monkeypatch):
    attend = _unpadded.Unpadded.attend
    monkeypatch.setattr(
        _unpadded.Unpadded, "attend", lambda *states, mask, **rest: attend(*states, mask=torch.ones_like(mask), **rest)
    )
    runner = checked(model := build())
    assert not runner.skips_padding and model.config._attn_implementation == "sdpa"
    assert not any(layer._forward_pre_hooks for layer in model.bert.encoder.layer)


def test_a_model_and_its_copy_can_be_checked_again():
    checked(model := build(tf.AutoModelForTokenClassification))
    inputs = rows_of(30, 4)
    for again in (model, copy.deepcopy(model)):
        runner = checked(again)
        assert runner.skips_padding
        torch.testing.assert_close(runner.logits(inputs)[0], model(**inputs).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("width", "tokens"), [(32, 3072), (1536, 1280), (3072, 640), (8192, 640)])
def test_a_narrow_encoder_gets_larger_batches_on_a_cpu(accelerator, width, tokens):
    with torch.device("meta"):
        model = tf.BertForMaskedLM(tf.BertConfig(**SIZES | {"intermediate_size": width}))
    budgets = default_budgets(model, RunConfig(), accelerator.device, None)
    assert budgets.train == budgets.score == tokens


def say_when_padding_is_left_out():
    attend, logits = _unpadded.Unpadded.attend, ClassifierRunner.logits
    calls = []

    def counted(*arguments, **named):
        calls.append(1)
        return attend(*arguments, **named)

    def watched(runner, inputs, batch):
        calls.clear()
        result = logits(runner, inputs, batch)
        if calls and runner.model.training:
            print("Padding was left out.")
        return result

    _unpadded.Unpadded.attend, ClassifierRunner.logits = counted, watched


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.in_ci("True")
def test_no_hook_of_a_run_is_taken_for_a_users(project, model_folder, shard):
    rows = [{"text": "a cat" + " 7" * 150 * (n % 4 == 0), "label": n % 2} for n in range(32)]
    use(project, rows, task="classification", model__name=model_folder("bert"), model__lora={"r": 2})
    project.keys |= {"train__batch_size": 32, "train__max_steps": 1, "train__gradient_checkpointing": True}
    keys = {"model__max_length": 512, "precision": "bf16", "train__shard": shard}
    assert "Padding was left out." in project.run(processes=2, before=say_when_padding_is_left_out, **keys).output


@pytest.mark.slow
@pytest.mark.parametrize("where", ["checkpointed", "sharded", "on a GPU"])
@pytest.mark.in_ci("checkpointed")
def test_a_run_with_very_unlike_rows_equals_a_plain_loop(project, where):
    """A GPU leaves padding out only where there is much."""
    model, tokenizer = build(), tiny.make_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(project.folder / "model")
    generator = random.Random(0)
    rows = [{"text": tiny.sentence(generator) + " 7" * 150 * (n % 4 == 0), "label": n % 2} for n in range(16)]
    use(project, rows, task="classification", model__name=str(project.folder / "model"), **plain.CONSTANT)
    project.keys |= {"train__batch_size": 16, "train__max_steps": 2, "train__max_batch_tokens": 8000}
    project.keys |= {"model__max_length": 512, "train__gradient_checkpointing": True}

    def loss_of(some):
        logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in some])
        return F.cross_entropy(logits, torch.tensor([row["label"] for row in some]))

    expected = plain.train(project, model, loss_of, 2)
    run_with = {
        "checkpointed": partial(project.run, before=say_when_padding_is_left_out),
        "sharded": partial(project.run, processes=2, train__shard=True, before=say_when_padding_is_left_out),
        "on a GPU": partial(project.run, before=gpus.stand_in_and(say_when_padding_is_left_out), precision="fp32"),
    }
    run = run_with[where]()
    assert "Padding was left out." in run.output
    plain.assert_same_training(run, expected)
    assert run.scores()["loss"] == pytest.approx(loss_of(rows[:11]).item(), abs=1e-4)
