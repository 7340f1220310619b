"""For a task's `rollout`: have the model write samples, and reward them. The ranks share both jobs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedModel

from plainloop.batch import Batch, Example, Sample, make_batch
from plainloop.data.batching import cut
from plainloop.errors import UserError
from plainloop.gather import failing_together
from plainloop.hardware.budgets import default_budgets, device_memory
from plainloop.hardware.memory import Halving
from plainloop.record import Record
from plainloop.scores import Generated
from plainloop.tasks.causal_lm import CausalLM

Drawn = list[list[list[int]]]  # For each prompt and each of its samples, the ids through the stop token.
Sampler = Callable[[CausalLM, Any, list[Example], range, float], Drawn]

Rewarded = tuple[float, dict[str, float]]  # The reward, and if it has several parts, each one's score.


def draw_tokens(
    task: CausalLM, model: PreTrainedModel, prompts: list[Example], numbers: range, temperature: float
) -> Drawn:
    """The sampler: for each `example.prompt`, the samples with these numbers, of at most `example.new_tokens`.

    They are from the model's own distribution at this temperature, with no other rule.
    """
    runner, device = task.runner_for(model), model.device
    decoder = runner.decoder.sampler(temperature)
    collate = partial(CausalLM.collate, task)
    halving = Halving(collate, device, "Draw fewer samples, or shorter ones.")
    budget = task.config.eval.max_batch_tokens
    if budget is None:
        budget = default_budgets(model, task.config, device, device_memory(device)).generate

    def draw(batch: Batch) -> list[list[Generated]]:
        batch = replace(batch, measured=runner.model)
        return runner.generate_samples(batch, runner.score(batch), numbers, decoder)

    asked = [
        replace(e, inputs={"input_ids": e.prompt, "spans": []}, length=len(e.prompt or []), samples=len(numbers))
        for e in prompts
    ]
    drawn: dict[int, list[Generated]] = {}
    for examples in cut(asked, budget):
        drawn.update(zip(map(id, examples), halving.run(draw, make_batch(collate, examples)), strict=True))
    return [[text.ids + text.stop for text in drawn[id(example)]] for example in asked]


def sample(
    task: CausalLM,
    model: PreTrainedModel,
    examples: list[Example],
    samples: int,
    max_new_tokens: int | None,
    temperature: float = 1.0,
    sampler: Sampler = draw_tokens,
) -> list[list[Sample]]:
    """A group of samples for each example's prompt, ready to be trained on. Every rank must call this, and gets all.

    In the memory trial, which is step 0, the model is not run, and every sample is as long as it can be.
    """
    prompts = _prompts(task, examples, max_new_tokens)
    if examples[0].is_trial:
        task.turn_off_dropout(model)  # So that training sees the probabilities that were sampled from.
        return _groups(task, model, prompts, [_longest(prompt, samples) for prompt in prompts], temperature)

    ranks = PartialState()
    indices, numbers = range(len(prompts)), range(samples)
    if len(indices) >= ranks.num_processes:
        indices = indices[ranks.process_index :: ranks.num_processes]
    else:
        numbers = numbers[ranks.process_index :: ranks.num_processes]
    mine = []
    with failing_together(ranks):
        drawn = sampler(task, model, [prompts[index] for index in indices], numbers, temperature) if numbers else []
        for index, group in zip(indices, drawn, strict=bool(numbers)):
            mine += [((index, number), ids) for number, ids in zip(numbers, group, strict=True)]
    found = dict(gather_object(mine))
    drawn = [[found[index, number] for number in range(samples)] for index in range(len(prompts))]
    return _groups(task, model, prompts, drawn, temperature)


def sample_alone(
    task: CausalLM,
    model: PreTrainedModel,
    examples: list[Example],
    samples: int,
    max_new_tokens: int | None,
    temperature: float = 1.0,
) -> list[list[Sample]]:
    """The same on this rank alone, for `score` in an evaluation."""
    prompts = _prompts(task, examples, max_new_tokens)
    return _groups(task, model, prompts, draw_tokens(task, model, prompts, range(samples), temperature), temperature)


def give_rewards(groups: list[list[Sample]], reward: Callable[[list[Record]], list[Rewarded]]) -> None:
    """Set each sample's `reward`. Every rank must call this. A group is judged whole, once, by one rank."""
    if groups[0][0].is_trial:  # The memory trial's samples are not worth a judge's time.
        for group in groups:
            for drawn in group:
                drawn.reward = float(drawn.sample)
        return
    ranks = PartialState()
    mine = [drawn for group in groups[ranks.process_index :: ranks.num_processes] for drawn in group]
    with failing_together(ranks):
        rewards = reward([_record(drawn) for drawn in mine])
    found = dict(
        gather_object([((drawn.prompt_index, drawn.sample), own) for drawn, own in zip(mine, rewards, strict=True)])
    )
    for group in groups:
        for drawn in group:
            drawn.reward, drawn.rewards = found[drawn.prompt_index, drawn.sample]


def _prompts(task: CausalLM, examples: list[Example], max_new_tokens: int | None) -> list[Example]:
    if task.config.train.label_smoothing:
        raise UserError("train.label_smoothing has no meaning for a model's own samples. Set it to 0.")
    for example in examples:
        if not example.prompt:
            raise UserError(f"{example.where}: there is no prompt to sample from. Give it `prompt` or `messages`.")
        if example.inputs.keys() & {"image", "audio"}:
            raise UserError(f"{example.where}: samples to train on can be drawn for text alone.")
    max_new_tokens = max_new_tokens or task.config.eval.generate.max_new_tokens or 0
    room = [task.position_limit - len(example.prompt or []) for example in examples]
    return [replace(e, new_tokens=min(max_new_tokens, most)) for e, most in zip(examples, room, strict=True)]


def _longest(prompt: Example, samples: int) -> list[list[int]]:
    return np.random.default_rng(prompt.seed).choice(prompt.prompt or [], (samples, prompt.new_tokens)).tolist()


def _groups(
    task: CausalLM, model: PreTrainedModel, prompts: list[Example], drawn: Drawn, temperature: float
) -> list[list[Sample]]:
    decoder = task.runner_for(model).decoder.sampler(temperature)
    groups = []
    for prompt_index, (asked, group) in enumerate(zip(prompts, drawn, strict=True)):
        samples = []
        for number, ids in enumerate(group):
            written = task.replies.split(asked, decoder.finish(ids), stops=[])
            samples.append(_as_sample(asked, prompt_index, number, ids, written, temperature))
        groups.append(samples)
    return groups


def _as_sample(
    asked: Example, prompt_index: int, number: int, ids: list[int], written: Generated, temperature: float
) -> Sample:
    prompt = asked.prompt or []
    fields: dict[str, Any] = vars(asked) | {
        "inputs": asked.inputs | {"input_ids": prompt + ids, "spans": [(len(prompt), len(prompt + ids))]},
        "length": len(prompt + ids),
        "targets": len(ids),
        "new_tokens": 0,
        "sample": number,
        "samples": 1,
        "seed": (*asked.seed, number + 1),
    }
    return Sample(
        **fields,
        prompt_index=prompt_index,
        ids=ids,
        text=written.text,
        thought=written.thought,
        cut_off=written.cut_off,
        temperature=temperature,
    )


def _record(drawn: Sample) -> Record:
    return Record(
        drawn.index,
        loss=math.nan,
        tokens=len(drawn.ids),
        prediction=drawn.text,
        reference=drawn.reference,
        references=drawn.references,
        cut_off=drawn.cut_off,
        thought=drawn.thought,
        row=drawn.row,
        where=drawn.where,
    )
