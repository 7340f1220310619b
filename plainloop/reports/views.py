"""One row as a reader wants it: what the model was given, and its outputs with right and wrong marked."""

import base64
import io
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jiwer
from scipy.special import softmax

from plainloop.data.conversations import STARTED, Message, read_conversation, read_tools
from plainloop.data.fields import Fields, as_text
from plainloop.data.media import files_of, find_file, read_media
from plainloop.data.passages import read_query
from plainloop.data.pictures import read_picture
from plainloop.errors import UserError
from plainloop.labels import entities
from plainloop.privacy import without_folders
from plainloop.reports.rows import Change, Changes, episode_text, shown
from plainloop.reports.runs import Run

_MOST_TURNS = 8
_MOST_WORDS = 200
_MOST_PICTURES = 4
_MOST_ACCEPTED = 8
_ANSWERS = (
    "completion",
    "output",
    "target",
    "label",
    "tags",
    "references",
    "choices",
    "score",
    "answers",
    "positive",
    "negatives",
)


@dataclass
class Piece:
    text: str
    kind: str = ""  # right, wrong, missed, entity or unseen
    label: str = ""


@dataclass
class Output:
    title: str
    pieces: list[Piece]
    is_right: bool | None = None
    aside: str = ""
    thought: str = ""


@dataclass
class View:
    change: Change
    about: dict[str, str]  # Its groups and kept columns.
    inputs: list[tuple[str, str]] = field(default_factory=list)  # A speaker or a column, and the text.
    outputs: list[Output] = field(default_factory=list)
    choices: list[dict[str, Any]] = field(default_factory=list)
    pictures: list[str] = field(default_factory=list)  # Small JPEGs, in base64.


class Viewer:
    def __init__(self, run: Run, set_name: str, changes: Changes) -> None:
        self.run, self.changes = run, changes
        known = run.facts["known_columns"]  # The task's roles, and then the columns that data.columns names.
        self.roles = known[: len(known) - len(run.config.data.columns)]
        self.used = run.facts.get("used_columns", {}).get(set_name)
        self._pictures: dict[int, list[str]] = {}

    def view(self, change: Change) -> View:
        line = change.lines[-1]
        values, about = line.get("values", {}), line.get("columns", {}) | line.get("group", {})
        view = View(
            change, {name: shown(without_folders(value))[:80] for name, value in about.items() if value is not None}
        )
        fields = Fields(change.row, self.run.config.data.columns, training=False) if change.row else None
        if "words" in values and fields and fields.has("tokens"):
            view.outputs = self._tagged(change, [as_text(word, "tokens") for word in fields.items("tokens")])
            return view
        if fields and "image" in self.roles:
            if change.index not in self._pictures:
                self._pictures[change.index] = _thumbnails(fields, is_chat="messages" in self.roles)
            view.pictures = self._pictures[change.index]
        if "seen" in line:
            view.inputs = [("what the model got", line["seen"])]
        elif fields:
            view.inputs = self._inputs(fields, line)
        if "log_likelihoods" in values:
            view.choices = _choices(change.lines)
            return view
        accepted = list(filter(None, dict.fromkeys(map(shown, [line.get("reference"), *line.get("references", [])]))))
        if accepted:
            more = f" (and {len(accepted) - _MOST_ACCEPTED} more)" if accepted[_MOST_ACCEPTED:] else ""
            between = "\n\n" if "rank" in values else " | "
            view.outputs.append(Output("wanted", [Piece(between.join(accepted[:_MOST_ACCEPTED]) + more)]))
        sides = zip(change.titles, change.lines, strict=True)
        view.outputs += _once_each(
            [self._output(title, own) for title, own in sides if own.get("prediction") is not None]
        )
        return view

    def _inputs(self, fields: Fields, line: dict[str, Any]) -> list[tuple[str, str]]:
        if "query" in self.roles:
            with suppress(UserError):
                return [("query", shown(read_query(fields)))]
        turns = []
        with suppress(UserError):
            if "messages" in self.roles and (messages := self._conversation(fields)):
                messages = messages[:-1] if messages[-1]["role"] == "assistant" and "reference" in line else messages
                turns = [("tools", shown(tools))] if (tools := read_tools(fields)) else []
                for message in messages:
                    turns.append((message["role"], shown(message["content"] or message.get("tool_calls"))))
                    turns += [("the answer starts", shown(message[STARTED]))] if STARTED in message else []
        if len(turns) == 1 and "log_likelihoods" in line.get("values", {}) and isinstance(fields.get("prompt"), str):
            turns = [("prompt", turns[0][1])]  # It got no chat template.
        if len(turns) > _MOST_TURNS:
            turns[2 : 3 - _MOST_TURNS] = [("...", f"{len(turns) - _MOST_TURNS + 1} more turns")]
        is_chat, shows_chosen = bool(turns), "reference" not in line
        for role in self.roles or fields.row:
            column, is_answer = fields.column(role), role in _ANSWERS or (role == "text" and "audio" in self.roles)
            if is_chat and role not in ("chosen", "rejected") and (role != "audio" or "image" in self.roles):
                continue
            is_answer = not shows_chosen if role == "chosen" else is_answer
            if column and not is_answer and (self.used is None or column in self.used):
                value = fields.value(role)
                value = value.get("path") or "(a clip)" if role == "audio" and isinstance(value, dict) else value
                value = without_folders(value) if role in ("audio", "image") else value
                turns += [(role, shown(value))] if value not in (None, "") else []
        return turns

    def _conversation(self, fields: Fields) -> list[Message] | None:
        if "image" not in self.roles or not (messages := read_media(fields, needs_answer=False)):
            return read_conversation(fields, needs_answer=False)
        for message in (message for message in messages if "files" in message):
            names = (Path(file).name if isinstance(file, str) else kind for kind, file in message["files"])
            message["content"] = "".join(part.get("text") or f"[{next(names)}] " for part in message["content"])
        return messages

    def _output(self, title: str, line: dict[str, Any]) -> Output:
        score = self.changes.scorer.of_a_line(self.changes.metric, line)
        prediction, values, perfect = line["prediction"], line.get("values", {}), self.changes.perfect
        output = Output(title, [Piece(shown(prediction))], thought=shown(line.get("thought")))
        is_graded = 0 < score != perfect and self.changes.metric not in ("wer", "cer", "rank")
        is_graded = is_graded and isinstance(prediction, str)
        if (
            perfect is not None and not math.isnan(score) and not is_graded
        ):  # A ROUGE of 0.8 is neither right nor wrong.
            output.is_right = score == perfect
        if isinstance(prediction, str) and (chance := values.get("probabilities", {}).get(prediction)):
            output.aside = f"{chance:.0%} sure"
        if "rank" in values:
            output.aside = f"the wanted passage has rank {values['rank']}" + ", and the first is" * (values["rank"] > 1)
            is_the_wanted = prediction in line.get("references", [line.get("reference")])
            output.pieces = [] if is_the_wanted else output.pieces
        if episode := line.get("episode"):
            output.pieces = [Piece(shown(episode_text(line)))]
            output.aside = ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in episode.items() if count)
        if line.get("cut_off"):
            output.aside = "cut off"
        if line.get("samples"):
            output.pieces = [Piece("\n".join(f"{n}. {shown(text)}" for n, text in enumerate(line["samples"][:16], 1)))]
            output.aside = f"{len(line['samples'])} samples"
        is_one_pair = "reference" in line and not line.keys() & {"references", "samples"}
        if self.changes.metric in ("wer", "cer") and is_one_pair:
            with suppress(UserError):
                output.pieces = word_errors(self._normalize(line["reference"]), self._normalize(prediction))
        return output

    @cached_property
    def _normalize(self) -> Callable[[str], str]:
        with self.run.at_home():
            return self.run.catalog.load_normalizer(self.run.config)

    def _tagged(self, change: Change, words: list[str]) -> list[Output]:
        line = change.lines[-1]
        seen, true = line["tokens"] if "truncated" in line else len(words), entities(line["reference"])
        outputs = [Output("wanted", _marked(words, true, None, seen))]
        for title, own in zip(change.titles, change.lines, strict=True):
            found = entities(own["prediction"])
            outputs.append(Output(title, _marked(words, found, true, seen), found == true))
        return outputs


def _once_each(outputs: list[Output]) -> list[Output]:
    """A text that did not change is printed once."""
    if len(outputs) < 2 or outputs[0].pieces != outputs[1].pieces or outputs[0].thought != outputs[1].thought:
        return outputs
    earlier, later = outputs
    if replace(earlier, title=later.title) == later:
        return [replace(later, title=f"{earlier.title} and {later.title}")]
    return [earlier, replace(later, pieces=[Piece("(the same)")] if later.pieces else [], thought="")]


def _thumbnails(fields: Fields, is_chat: bool) -> list[str]:
    found = []
    with suppress(UserError):  # The file may have gone since the run.
        if is_chat:
            files = files_of(read_media(fields, needs_answer=False) or [])
        else:
            files = [("image", find_file(fields.value("image"), fields.source_row.folder, "image"))]
        for picture in map(read_picture, [file for kind, file in files if kind == "image"][:_MOST_PICTURES]):
            picture.thumbnail((256, 256))
            picture.save(jpeg := io.BytesIO(), "JPEG", quality=70)
            found.append(base64.b64encode(jpeg.getvalue()).decode())
    return found


def _marked(words: list[str], spans: set[Any], true: set[Any] | None, seen: int) -> list[Piece]:
    """A sentence with its entities. One that was wanted, and has no prediction on any of its words, is `missed`."""
    covered = {position for _, start, end in spans for position in range(start, end + 1)}
    starts = {s[1]: (s, "missed") for s in true or () if not covered.intersection(range(s[1], s[2] + 1))}
    starts |= {s[1]: (s, "entity" if true is None else "right" if s in true else "wrong") for s in spans}
    pieces, position = [], 0
    while position < min(len(words), _MOST_WORDS):
        (label, _, end), kind = starts.get(position, (("", position, position), ""))
        pieces.append(Piece(" ".join(words[position : end + 1]), f"{kind} unseen" if position >= seen else kind, label))
        position = end + 1
    if position < len(words):
        pieces.append(Piece("..."))
    return pieces


def word_errors(reference: str, prediction: str) -> list[Piece]:
    """The prediction as WER aligns it: a wrong word, an extra one, and the reference's words that it lacks."""
    wanted, given = reference.split(), prediction.split()
    pieces = []
    for part in jiwer.process_words(" ".join(wanted), " ".join(given)).alignments[0]:
        lacks = " ".join(wanted[part.ref_start_idx : part.ref_end_idx])
        has = " ".join(given[part.hyp_start_idx : part.hyp_end_idx])
        both = [Piece(has)] if part.type == "equal" else [Piece(lacks, "missed"), Piece(has, "wrong")]
        pieces += [piece for piece in both if piece.text]
    return pieces[:_MOST_WORDS]


def _choices(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each choice, with its log-likelihood, its share and whether it was picked, in each evaluation."""
    values, each = lines[-1]["values"], [line["values"]["log_likelihoods"] for line in lines]
    return [
        {
            "text": shown(text),
            "is_right": number == values.get("right"),
            "likelihoods": [(own[number], softmax(own)[number], number == own.index(max(own))) for own in each],
        }
        for number, text in enumerate(values["choices"])
    ]
