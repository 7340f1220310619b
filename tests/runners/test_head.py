"""The chunked head and packed rows against each model's own logits and gradients."""

from dataclasses import replace

import plain
import pytest
import torch
import torch.nn.functional as F
from harness import evaluating, first_step, load_prepared, one_update
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import train
from plainloop.batch import Batch
from plainloop.runners import head
from plainloop.runners.packing import pack
from plainloop.training.optimizer import make_optimizer

PACKED = {"llama": True, "qwen3": True, "gpt2": True, "granite": True, "mixtral": True, "gemma2": False, "mamba": False}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda device, training: 7)


def one_batch(project, accelerator, **keys):
    task, data, _ = project.load(**keys)
    model, examples = load_prepared(accelerator, task), list(data)
    return task, model, Batch(examples, task.collate(examples))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("kind", PACKED)
def test_loss_and_gradients_are_the_models_own(project, accelerator, model_folder, kind, smoothing):
    task, model, batch = one_batch(
        project, accelerator, model__name=model_folder(kind), train__label_smoothing=smoothing
    )
    assert task.runner_for(model).head.linear is not None and task.runner_for(model).packed == PACKED[kind]
    assert task.runner_for(model).decodes_padded == (kind == "gemma2")
    loss = task.score(model, batch).objective / len(batch["targets"])
    loss.backward()
    reference, tokenizer = plain.load(model_folder(kind))
    expected = plain.loss(reference, tokenizer, project.train_rows, smoothing)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", PACKED)
def test_reductions_see_the_models_own_logits_in_chunks(project, accelerator, model_folder, kind):
    task, model, batch = one_batch(project, accelerator, model__name=model_folder(kind))
    chunks = []
    reductions = {"spy": lambda logits, targets: chunks.append(logits.clone()) or targets}
    with evaluating(accelerator, model, task):
        scores = task.score(model, replace(batch, measured=model, reductions=reductions))
        logits, targets = plain.all_logits_and_targets(*plain.load(model_folder(kind)), project.train_rows)
    assert max(map(len, chunks)) == 7
    torch.testing.assert_close(torch.cat(chunks), logits, atol=1e-4, rtol=1e-4)
    assert scores.loss.sum().item() / len(targets) == pytest.approx(F.cross_entropy(logits, targets).item(), abs=1e-5)


def test_nothing_of_vocabulary_width_is_kept_for_the_backward_pass(project, accelerator):
    task, model, batch = one_batch(project, accelerator)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape) or tensor, lambda t: t):
        task.score(model, batch)
    assert shapes and not any(shape[-1:] == (model.config.vocab_size,) for shape in shapes)


def test_a_model_that_changes_its_logits_in_an_unknown_way_uses_its_own(project, accelerator, capsys):
    task, data, _ = project.load()
    model, examples = task.load_model(), list(data)
    forward = model.forward

    def doubled(*arguments, **options):
        output = forward(*arguments, **options)
        output.logits = output.logits * 2
        return output

    model.forward = doubled
    with evaluating(accelerator, model, task):
        scores = task.score(model, Batch(examples, task.collate(examples)))
        expected = plain.loss(model, task.tokenizer, project.train_rows)
    assert "does not reproduce the logits" in capsys.readouterr().out
    assert scores.loss.sum().item() / data.summary.targets == pytest.approx(expected.item(), abs=1e-5)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8))
def test_packing_holds_each_distinct_prefix_once(rows):
    packed = pack(rows)
    assert packed["input_ids"].shape[1] == len({tuple(row[: n + 1]) for row in rows for n in range(len(row))})
    for row, slots in zip(rows, packed["slots"], strict=True):
        assert packed["input_ids"][0, slots[: len(row)]].tolist() == row


LOSSES = {
    "sum": lambda loss, log_probs: loss.sum(),
    "weighted": lambda loss, log_probs: (loss * torch.arange(len(loss))).sum(),
    "squared": lambda loss, log_probs: (loss**2).mean(),
    "focal": lambda loss, log_probs: -((1 - log_probs.exp()) ** 2 * log_probs).sum(),
    "both": lambda loss, log_probs: loss.sum() + log_probs.exp().sum(),
}


@given(st.lists(st.sampled_from(list(LOSSES)), min_size=1, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_any_function_of_the_scores_has_the_gradient_that_whole_logits_give(names, frozen, capped, smoothed):
    """One head meets several losses in a row, so what it made early is sometimes of use and sometimes not."""
    torch.manual_seed(0)
    layer = head.Head(None)
    layer.linear, layer.cap, layer.scale = torch.nn.Linear(5, 11).requires_grad_(not frozen), 2.0 * capped, 0.5
    states, targets, owners = torch.randn(20, 5, requires_grad=True), torch.randint(11, (20,)), torch.arange(20) % 3
    inputs = [states, *([] if frozen else layer.linear.parameters())]
    for name in names:
        ours = LOSSES[name](*layer.score(states, targets, owners, 3, 0.1 * smoothed))
        logits = layer.linear(states * 0.5)
        logits = torch.tanh(logits / 2) * 2 if capped else logits
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1 * smoothed)
        by_example = torch.stack([losses[owners == n].sum() for n in range(3)])
        expected = LOSSES[name](by_example, -F.cross_entropy(logits, targets, reduction="none"))
        assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
        for _ in range(2):
            found, wanted = (torch.autograd.grad(value, inputs, retain_graph=True) for value in (ours, expected))
            torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("keys", "of_the_release"), [({}, 58_152_960), ({"model__lora": {"r": 2}}, 42_169_856)])
def test_a_plain_step_multiplies_no_more_than_in_the_release(project, accelerator, keys, of_the_release):
    task, data, _ = project.load(train__batch_size=22, **keys)
    model = load_prepared(accelerator, task)
    objective, optimizer = train.Objective(model, task), make_optimizer(model, task.config.train)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **rest: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        one_update(accelerator, objective, optimizer, first_step(accelerator, task, model, data, 640), 0.1)
    assert 0 < counter.get_total_flops() <= of_the_release
