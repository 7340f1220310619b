"""What a run keeps of its samples: a few figures for each step's line, and now and then the samples themselves."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from plainloop.batch import Sample, sequences_of
from plainloop.console import say
from plainloop.models.load import Tokenizer
from plainloop.storage.files import json_lines

IDLE_STEPS = 10  # So many in a row without an update get a note.


def sample_figures(samples: list[Sample]) -> dict[str, float]:
    figures = {"length": fmean(sum(map(_written, sequences_of(s))) for s in samples)}
    figures["cut_off"] = fmean(s.cut_off for s in samples)
    figures |= {name: fmean(s.figures[name] for s in samples) for name in samples[0].figures}
    if any(s.failure for s in samples):
        figures["unjudged"] = fmean(bool(s.failure) for s in samples)
    figures |= {f"{work}_seconds": round(sum(s.seconds[work] for s in samples), 3) for work in samples[0].seconds}
    groups, parts = defaultdict(list), defaultdict(list)
    for sample in samples:
        if sample.reward is not None:
            groups[sample.prompt_index].append(sample.reward)
        for key, score in sample.rewards.items():
            parts[f"reward_{key}"].append(score)
    if not groups:
        return figures
    rewards = {
        "reward": fmean(reward for group in groups.values() for reward in group),
        "reward_std": fmean(stdev(group) if len(group) > 1 else 0 for group in groups.values()),
        "equal_groups": fmean(len(set(group)) == 1 for group in groups.values()),
    }
    return rewards | {key: fmean(scores) for key, scores in parts.items()} | figures


def _written(sequence: dict[str, Any]) -> int:
    return sum(end - start for start, end in sequence["spans"])


def _with_targets(sequence: dict[str, Any], prompt: int) -> dict[str, list[int]]:
    """`trained` has a 1 for each of the model's own tokens, and a 0 for those of a tool or of the template."""
    ids, spans = sequence["input_ids"], sequence["spans"]
    trained = [int(any(start <= place < end for start, end in spans)) for place in range(prompt, len(ids))]
    return {"prompt_ids": ids[:prompt], "ids": ids[prompt:], "trained": trained}


def write_samples(file: Path, samples: list[Sample], tokenizer: Tokenizer) -> None:
    with json_lines(file) as write:
        for sample in samples:
            first, *others = (_with_targets(own, own["spans"][0][0]) for own in sequences_of(sample) if own["spans"])
            line: dict[str, Any] = {"index": sample.prompt_index, **first, "text": sample.text}
            line |= {"reward": sample.reward, "cut_off": sample.cut_off, "where": sample.where}
            more: dict[str, Any] = {"thought": sample.thought, "rewards": sample.rewards, "others": others}
            more |= {"raw": sample.raw if sample.raw != sample.text else None}
            more |= {"messages": sample.messages, "episode": sample.figures}
            more |= {"failure": sample.failure, "left_out": not sample.targets}
            if sample.sample == 0:
                more |= {"prompt": tokenizer.decode(sample.prompt), "reference": sample.reference}
            write(line | {key: value for key, value in more.items() if value})


def note_idle_steps(count: int, figures: dict[str, float]) -> None:
    if count % IDLE_STEPS or not count or "reward" not in figures:
        return
    advice = "Use prompts that the model gets right only some of the time, or a reward that gives partial credit."
    if figures["cut_off"] > 0.5:
        advice = f"{figures['cut_off']:.0%} of the samples were cut off, so raise task_options.max_new_tokens."
    say(
        f"Note: the last {count} steps made no update, as all samples of a prompt got the same reward (on average "
        f"{figures['reward']:.3g}). {advice} More task_options.samples, or a higher temperature, may help too."
    )
