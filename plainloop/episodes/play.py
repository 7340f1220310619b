"""Play episodes to their end, for evaluation, predict.py and rollouts alike.

Those that are ready write their next turn together. Their calls then run in threads, and one whose tool is slow joins
a later round. A turn's draws depend on its episode's seed and its number alone, so the rounds change no text.
"""

import copy
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from plainloop.batch import Example
from plainloop.data.conversations import Message, read_messages
from plainloop.episodes.episode import Episode
from plainloop.episodes.tools import Toolbox
from plainloop.errors import UserError, blame
from plainloop.imports import import_named
from plainloop.runners.decoding import Decoder
from plainloop.runners.prefix_cache import PrefixCache
from plainloop.waiting import call, start

# From the messages so far, the row, and a dict that is the episode's own, to the next messages. None ends it.
Respond = Callable[[list[Message], dict[str, Any], dict[str, Any]], list[Message] | None]


def play(task: Any, model: PreTrainedModel, examples: list[Example], decoder: Decoder) -> tuple[list[Episode], float]:
    """An episode for each example, and the seconds in which the model only waited for replies."""
    options, runner = task.config.eval, task.runner_for(model)
    world = _World(task, len(examples))
    episodes = [Episode.of(example) for example in examples]
    cache = PrefixCache()
    ready = list(range(len(examples)))
    waiting: dict[Future[Any], int] = {}
    idle_seconds = 0.0
    while ready or waiting:
        started = time.perf_counter()
        asked = [_next_turn(examples[number], episodes[number], task.max_length) for number in ready]
        for number, prompt, written in zip(ready, asked, runner.write(asked, decoder, cache), strict=True):
            episode = episodes[number]
            episode.add_turn(task.replies, prompt, written, decoder.options.stop)
            if written.cut_off:
                continue
            if episode.counts["turns"] < options.max_turns:
                waiting[start(partial(world.reply, number, episode, examples[number].row))] = number
            elif "tool_calls" in episode.messages[-1]:  # It has not answered.
                episode.last = replace(episode.last, cut_off=True)

        finished = time.perf_counter()
        wait(waiting, return_when=FIRST_COMPLETED)
        done, _ = wait(waiting, timeout=finished - started)  # A further round would cost about as much as this one.
        idle_seconds += time.perf_counter() - finished
        ready = []
        for future in sorted(done, key=waiting.__getitem__):
            number = waiting.pop(future)
            if _goes_on(task, episodes[number], future, examples[number].where):
                ready.append(number)
    return episodes, idle_seconds


def _next_turn(example: Example, episode: Episode, max_length: int) -> Example:
    room = max(max_length - len(episode.context), 1)
    seed = (*example.seed, episode.counts["turns"] + 1)
    return replace(example, prompt=episode.context, new_tokens=min(example.new_tokens, room), seed=seed, samples=1)


def _goes_on(task: Any, episode: Episode, outcome: Future[Any], where: str) -> bool:
    if error := outcome.exception():
        culprit = "A tool" if "tool_calls" in episode.messages[-1] else "eval.respond"
        raise UserError(f"{culprit} failed on {where}: {blame(error)}") from error
    if not (replies := outcome.result()):
        return False
    try:
        has_room = episode.add_replies(task.chat, replies, task.max_length)
    except UserError:
        if "tool_calls" not in episode.messages[-1]:
            raise
        episode.counts["failed_calls"] += 1  # The template has no form for what the model wrote, such as two calls.
        return False
    episode.last = replace(episode.last, cut_off=not has_room)
    return has_room


class _World:
    """What answers the model: its tools, and else the user's eval.respond."""

    def __init__(self, task: Any, count: int) -> None:
        config = task.config
        self.toolbox = Toolbox(config, task.chat)
        self.respond: Respond | None = None
        if config.eval.respond:
            self.respond = import_named(config.eval.respond, "eval.respond", config.given)
        self.states: list[dict[str, Any]] = [{} for _ in range(count)]

    def reply(self, number: int, episode: Episode, row: dict[str, Any]) -> list[Message]:
        """In a thread of its own. A turn's calls run in their order, as one may need what another did."""
        if calls := episode.messages[-1].get("tool_calls"):
            return [self._run(episode, own) for own in calls]
        if self.respond is None:
            return []
        with self.toolbox.places:
            replies = call(self.respond, copy.deepcopy(episode.messages), row, self.states[number])
        return read_messages(replies, "what it returned") if replies else []

    def _run(self, episode: Episode, own: dict[str, Any]) -> Message:
        name = own["function"]["name"]
        result = self.toolbox.run(name, copy.deepcopy(own["function"]["arguments"]))
        episode.counts.update(calls=1, failed_calls=result.failed, cut_results=result.was_cut)
        return {"role": "tool", "name": name, "tool_call_id": own["id"], "content": result.text}
