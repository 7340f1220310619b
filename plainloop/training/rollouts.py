"""For a task's `rollout`: have the model write samples, and reward them. The ranks share both jobs."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedModel

from plainloop.batch import Batch, Example, Sample, make_batch
from plainloop.console import printable, say
from plainloop.data.batching import cut
from plainloop.episodes.episode import Episode
from plainloop.episodes.play import play
from plainloop.errors import UserError
from plainloop.gather import failing_together
from plainloop.hardware.budgets import default_budgets, device_memory
from plainloop.hardware.memory import Halving
from plainloop.record import Record
from plainloop.runners.packing import pack
from plainloop.scores import Generated
from plainloop.tasks.causal_lm import CausalLM

Drawn = list[list[list[int]]]  # For each prompt and each of its samples, the ids through the stop token.
Sampler = Callable[[CausalLM, Any, list[Example], range, float], Drawn]

# A sample's reward; if that has several parts, each one's score; and why it could not be judged, if it has none.
Rewarded = tuple[float | None, dict[str, float], str | None]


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

    def draw(batch: Batch) -> list[list[Generated]]:
        batch = replace(batch, measured=runner.model)
        return runner.generate_samples(batch, runner.score(batch), numbers, decoder)

    asked = [
        replace(e, inputs={"input_ids": e.prompt, "spans": []}, length=len(e.prompt or []), samples=len(numbers))
        for e in prompts
    ]
    drawn: dict[int, list[Generated]] = {}
    for examples in cut(asked, _budget(task, model)):
        drawn.update(zip(map(id, examples), halving.run(draw, make_batch(collate, examples)), strict=True))
    return [[text.ids + text.stop for text in drawn[id(example)]] for example in asked]


def _budget(task: CausalLM, model: PreTrainedModel) -> int:
    if budget := task.config.eval.max_batch_tokens:
        return budget
    return default_budgets(model, task.config, model.device, device_memory(model.device)).generate


def _play_episodes(
    task: CausalLM, model: PreTrainedModel, prompts: list[Example], numbers: range, temperature: float
) -> tuple[list[list[Episode]], float]:
    """In place of the sampler. Also returns the seconds that were spent waiting for tools."""
    decoder = task.runner_for(model).decoder.sampler(temperature)
    groups = [[replace(prompt, sample=number) for number in numbers] for prompt in prompts]
    played: dict[int, Episode] = {}
    waited = 0.0
    for examples in cut([example for group in groups for example in group], _budget(task, model)):
        episodes, seconds = play(task, model, examples, decoder)
        played.update(zip(map(id, examples), episodes, strict=True))
        waited += seconds
    return [[played[id(example)] for example in group] for group in groups], waited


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
        return _groups(task, model, prompts, [_longest(task, prompt, samples) for prompt in prompts], temperature)

    ranks = PartialState()
    indices, numbers = range(len(prompts)), range(samples)
    if len(indices) >= ranks.num_processes:
        indices = indices[ranks.process_index :: ranks.num_processes]
    else:
        numbers = numbers[ranks.process_index :: ranks.num_processes]
    mine, started, waited = [], time.perf_counter(), 0.0
    with failing_together(ranks):
        own = [prompts[index] for index in indices]
        drawn: list[list[Any]] = []
        if numbers and task.config.eval.plays_episodes:
            drawn, waited = _play_episodes(task, model, own, numbers, temperature)
        elif numbers:
            drawn = sampler(task, model, own, numbers, temperature)
        for index, group in zip(indices, drawn, strict=bool(numbers)):
            mine += [((index, number), ids) for number, ids in zip(numbers, group, strict=True)]
    found = dict(gather_object(mine))
    drawn = [[found[index, number] for number in range(samples)] for index in range(len(prompts))]
    groups = _groups(task, model, prompts, drawn, temperature)
    _share_out(groups, "sampling", time.perf_counter() - started - waited)
    if task.config.eval.plays_episodes:
        _share_out(groups, "tool", waited)
    return groups


def _share_out(groups: list[list[Sample]], work: str, seconds: float) -> None:
    for group in groups:
        for drawn in group:
            drawn.seconds[work] = seconds / len(groups) / len(group)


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


def give_rewards(groups: list[list[Sample]], reward: Callable[[list[list[Record]]], list[Rewarded]]) -> None:
    """Set each sample's `reward`. Every rank must call this. A group is judged whole, once, by one rank.

    A sample that could not be judged gets none, and is not trained on. If most are such, that is an error.
    """
    if groups[0][0].is_trial:  # The memory trial's samples are not worth a judge's time.
        for group in groups:
            for drawn in group:
                drawn.reward = float(drawn.sample)
        return
    ranks, started = PartialState(), time.perf_counter()
    own = groups[ranks.process_index :: ranks.num_processes]
    with failing_together(ranks):
        rewards = reward([[_record(drawn) for drawn in group] for group in own])
    keys = [(drawn.prompt_index, drawn.sample) for group in own for drawn in group]
    found = dict(gather_object(list(zip(keys, rewards, strict=True))))
    samples = [drawn for group in groups for drawn in group]
    for drawn in samples:
        drawn.reward, drawn.rewards, drawn.failure = found[drawn.prompt_index, drawn.sample]
    leave_out(drawn for drawn in samples if drawn.failure)
    _share_out(groups, "reward", time.perf_counter() - started)

    failures = [drawn.failure for drawn in samples if drawn.failure]
    if 2 * len(failures) > len(samples):
        raise UserError(f"{len(failures)} of {len(samples)} samples could not be judged. {failures[0]}")
    if failures:
        first = failures[0].partition("\n")[0]
        say(
            printable(f"Note: {len(failures)} of {len(samples)} samples could not be judged, and are left out. {first}")
        )


def leave_out(samples: Iterable[Sample]) -> None:
    """They are logged, but they are not computed, and their tokens do not count in the step's divisor."""
    for drawn in samples:
        drawn.is_skipped, drawn.targets = True, 0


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


def _longest(task: CausalLM, prompt: Example, samples: int) -> list[list[int]]:
    length, options = prompt.new_tokens, task.config.eval
    if options.plays_episodes:
        length = options.max_turns * (length + options.max_result_tokens) - options.max_result_tokens
        length = max(min(length, task.max_length - len(prompt.prompt or [])), 1)
    return np.random.default_rng(prompt.seed).choice(prompt.prompt or [], (samples, length)).tolist()


def _groups(
    task: CausalLM, model: PreTrainedModel, prompts: list[Example], drawn: list[list[Any]], temperature: float
) -> list[list[Sample]]:
    decoder = task.runner_for(model).decoder.sampler(temperature)
    groups = []
    for place, (asked, group) in enumerate(zip(prompts, drawn, strict=True)):
        prompt_index = asked.seed[2] if asked.is_spare else place  # Spare rows are numbered on from the step's own.
        samples = []
        for number, own in enumerate(group):
            if isinstance(own, Episode):
                samples.append(_of_episode(_as_sample(asked, prompt_index, number, [], own.last, temperature), own))
            else:
                written = task.replies.split(asked, decoder.finish(own), stops=[])
                samples.append(_as_sample(asked, prompt_index, number, own, written, temperature))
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
        raw=written.raw or written.text,
        thought=written.thought,
        cut_off=written.cut_off,
        temperature=temperature,
    )


def _of_episode(drawn: Sample, episode: Episode) -> Sample:
    """One example, of one sequence or several. Only the model's own tokens are targets."""
    first, *others = ({"input_ids": tokens.ids, "spans": tokens.spans} for tokens in episode.sequences)
    return replace(
        drawn,
        inputs=drawn.inputs | first | ({"others": others} if others else {}),
        length=pack([tokens.ids for tokens in episode.sequences])["input_ids"].numel(),
        targets=sum(end - start for tokens in episode.sequences for start, end in tokens.spans),
        ids=episode.sequences[0].ids[len(drawn.prompt or []) :],
        messages=episode.messages,
        figures=dict(episode.figures()),
    )


def _record(drawn: Sample) -> Record:
    return Record(
        drawn.index,
        loss=math.nan,
        tokens=drawn.targets,
        prediction=drawn.text,
        reference=drawn.reference,
        references=drawn.references,
        cut_off=drawn.cut_off,
        raw=drawn.raw or drawn.text,
        thought=drawn.thought,
        messages=drawn.messages,
        episode={name: int(count) for name, count in drawn.figures.items()} or None,
        row=drawn.row,
        where=drawn.where,
    )
