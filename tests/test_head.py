"""The chunked head and packed rows against each model's own logits and gradients."""

import plain
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from loading.examples import Batch
from modeling import head
from modeling.packing import pack
from running.modes import evaluating, load_model

PACKED = {"llama": True, "qwen3": True, "gpt2": True, "granite": True, "mixtral": True, "gemma2": False, "mamba": False}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "chunk_rows", lambda device, training: 7)


def one_batch(project, accelerator, **keys):
    task, data, _ = project.load(**keys)
    model, examples = load_model(accelerator, task), list(data)
    return task, model, Batch(examples, task.collate(examples))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("kind", PACKED)
def test_loss_and_gradients_are_the_models_own(project, accelerator, model_folder, kind, smoothing):
    task, model, batch = one_batch(
        project, accelerator, model__name=model_folder(kind), train__label_smoothing=smoothing
    )
    assert task.head.linear is not None and task.packed == PACKED[kind]
    assert task.decodes_padded == (kind == "gemma2")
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
    task.reductions = {"spy": lambda logits, targets: chunks.append(logits.clone()) or targets}
    with evaluating(accelerator, model, task):
        scores = task.score(model, batch)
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
    model.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", output.logits * 2))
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
