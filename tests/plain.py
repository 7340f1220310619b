"""The obvious computations that results are checked against: one row at a time, with whole logits."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from plainloop.data.order import step_examples

CONSTANT = {"train__schedule": "constant", "train__warmup": 0}


def load(folder, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(folder, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(folder)


def prompt_ids(tokenizer, row):
    messages = [{"role": "user", "content": row["prompt"]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def logits_and_targets(model, tokenizer, row):
    prompt = prompt_ids(tokenizer, row)
    answer = tokenizer(row["completion"] + "<|im_end|>", add_special_tokens=False)["input_ids"]
    return model(torch.tensor([prompt + answer])).logits[0, -len(answer) - 1 : -1], torch.tensor(answer)


def all_logits_and_targets(model, tokenizer, rows):
    logits, targets = zip(*(logits_and_targets(model, tokenizer, row) for row in rows), strict=True)
    return torch.cat(logits), torch.cat(targets)


def loss(model, tokenizer, rows, smoothing=0.0):
    return F.cross_entropy(*all_logits_and_targets(model, tokenizer, rows), label_smoothing=smoothing)


def generate(model, tokenizer, row, new_tokens, **options):
    ids = torch.tensor([prompt_ids(tokenizer, row)])
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    options = {"do_sample": False, "eos_token_id": stops, "pad_token_id": stops[0]} | options
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def train(project, model, loss_of, steps, optimizer=None, **keys):
    """The run's own rows for each step, as one batch, at a constant rate. Returns the losses and gradient norms."""
    task, data, _ = project.load(**keys)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = optimizer or torch.optim.AdamW(trained, lr=task.config.train.lr, weight_decay=0)
    losses, norms = [], []
    for examples in islice(step_examples(task.config, data, 0), steps):
        (loss := loss_of([project.train_rows[example.index] for example in examples])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def assert_same_training(run, losses_and_norms):
    losses, norms = losses_and_norms
    assert run.losses() == pytest.approx(losses, abs=1e-4)
    assert [line["grad_norm"] for line in run.lines("train")] == pytest.approx(norms, rel=1e-4)


def check_every_split(project, model, loss_of, optimizer=None):
    """22 rows in steps of 5: the last step has fewer rows than there are ranks."""
    expected = train(project, model, loss_of, 5, optimizer)
    for processes, budget in ((1, 4096), (1, 60), (3, 4096), (3, 60)):
        run = project.run(f"run-{processes}-{budget}", processes, train__max_batch_tokens=budget)
        assert_same_training(run, expected)
    return run
