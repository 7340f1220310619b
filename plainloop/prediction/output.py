"""The output file. It grows under another name, beside a note of how far it has come, and is renamed when whole."""

import csv
import io
import json
import os
import re
from collections import Counter
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plainloop.console import counted, printable, say
from plainloop.data.cache import media_files
from plainloop.errors import UserError
from plainloop.hashes import digest
from plainloop.models.origins import hash_settings, hash_weights
from plainloop.prediction.answers import Question, Questions
from plainloop.source_code import changed_code
from plainloop.storage.files import cannot_write, to_line, write_text
from plainloop.storage.identity import FREE_KEYS
from plainloop.storage.provenance import deciding_code
from plainloop.tasks.base import Task

_MOST_COLUMNS = 16_384  # Of a spreadsheet.
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Output:
    def __init__(self, path: Path, task: Task, questions: Questions, loop: str, overwrite: bool) -> None:
        """`loop` names the module that predicts, whose code is part of the job's identity."""
        if path.suffix.lower() not in (".jsonl", ".ndjson", ".csv"):
            raise UserError(f"{path}: the output is JSON Lines or CSV, so its name must end in .jsonl or .csv.")
        self.path, self.questions, self.overwrite = path, questions, overwrite
        self.task, self.loop = task, loop
        self._check_name()
        self.partial = path.with_name(f"{path.name}.partial")
        self.note = path.with_name(f".{path.name}.plainloop.json")
        self.lock = FileLock(self.note.with_suffix(".lock"), blocking=False)
        added = [*task.outputs, "error"]
        if task.config.data.too_long == "truncate":
            added.insert(-1, "truncated")
        self.names = {column: column for column in questions.columns}
        for column in self.names.keys() & set(added):  # The row's own is kept under another name.
            while self.names[column] in [*added, *questions.columns]:
                self.names[column] = f"input_{self.names[column]}"
            say(f"Note: the input has a column '{column}', which is written as '{self.names[column]}'.")
        self.header = [*self.names.values(), *added] if path.suffix.lower() == ".csv" else None
        if len(self.header or []) > _MOST_COLUMNS:
            raise UserError(f"The input has over {_MOST_COLUMNS:,} columns, the limit for CSV. Write to .jsonl.")
        self.progress: dict[str, Any] = {"rows": 0, "digest": "", "bytes": 0, "errors": 0, "cut_off": 0, "notes": {}}

    def open(self) -> int:
        """Begin, or go on with what the same command began. Returns the number of rows that are done."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
            job = self._describe_job()
            if (earlier := self._earlier(job)) and earlier["rows"]:
                self.progress = earlier
                say(f"Going on after row {earlier['rows']}.")
            else:
                self.progress |= job
                self.partial.unlink(missing_ok=True)
                write_text(self.note, json.dumps(self.progress))
            with self.partial.open("ab") as file:
                file.truncate(self.progress["bytes"])
        except Timeout:
            raise UserError(f"Another process is writing {self.path}. Stop it, or choose another name.") from None
        except OSError as error:
            raise cannot_write(self.path, error) from None
        return self.progress["rows"]

    def _check_name(self) -> None:
        source = Path(self.questions.source.path).expanduser()
        if self.path.is_dir() or (self.path.exists() and source.exists() and self.path.samefile(source)):
            raise UserError(f"{self.path} is the input, or a folder. Choose another name for the output.")
        is_in_the_folder = (
            source.resolve() in self.path.resolve().parents[: None if self.questions.source.documents else 1]
        )
        if is_in_the_folder or _matches(self.path, source):
            raise UserError(f"{self.path} lies among the input's files, and would be read as one. Put it elsewhere.")
        if self.path.exists() and not self.overwrite:
            raise UserError(f"{self.path} exists. Choose another name, or add --overwrite to replace it.")

    def _describe_job(self) -> dict[str, Any]:
        config, free = self.task.config, tuple(f"{key}." for key in (*FREE_KEYS, "model.name"))
        keys = {key: value for key, value in config.flat().items() if not f"{key}.".startswith(free)}
        rows = [self.questions.rows.fingerprint, self.questions.source.map]
        shaped = (row for question in self.questions for row in question.shaped)
        media = ""
        for file in media_files(self.task, shaped, training=False):
            media = digest([media, os.path.getsize(file), os.path.getmtime(file)])
        model = [hash_weights(config.model), hash_settings(config.model), repr(self.task.fingerprint())]
        job = digest([rows, media, repr(keys), model])
        return {"job": job, "code": deciding_code(self.task, self.loop)}

    def _earlier(self, job: dict[str, Any]) -> dict[str, Any] | None:
        if not self.partial.exists():
            return None
        with suppress(OSError, ValueError, LookupError, TypeError):
            earlier = json.loads(self.note.read_text())
            is_same = earlier["job"] == job["job"] and not changed_code(earlier["code"], job["code"])
            if is_same and self.partial.stat().st_size >= earlier["bytes"]:
                return earlier
            if not earlier["rows"]:
                return None
        if self.overwrite:
            return None
        raise UserError(
            f"{self.partial} is from another input, model, setting or code. Choose another name for the output, or "
            "add --overwrite to start afresh."
        )

    def append(self, questions: list[Question], answers: list[dict[str, Any]]) -> None:
        rows = []
        for question, answer in zip(questions, answers, strict=True):
            if "error" in answer:
                answer = {"error": f"{question.row.where}: {answer['error']}"}
                self.progress.setdefault("first_error", answer["error"])
            rows.append({self.names.get(column, column): value for column, value in question.row.data.items()} | answer)
            self.progress["digest"] = digest([self.progress["digest"], question.row.hash])
        progress = self.progress
        text = self._as_table(rows) if self.header else "".join(map(to_line, rows))
        try:
            with self.partial.open("ab") as file:
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
                progress["bytes"] = file.tell()
        except OSError as error:
            raise cannot_write(self.path, error) from None
        progress["rows"] += len(rows)
        progress["errors"] += sum("error" in answer for answer in answers)
        progress["cut_off"] += sum(bool(answer.get("cut_off")) for answer in answers)
        notes = Counter(progress["notes"]) + Counter(note for question in questions for note in question.notes)
        progress["notes"] = dict(notes.most_common(20))
        write_text(self.note, json.dumps(progress))

    def _as_table(self, rows: list[dict[str, Any]]) -> str:
        header, text = self.header or [], io.StringIO()
        writer = csv.writer(text)
        if not self.progress["rows"]:
            text.write("\ufeff")  # Without this mark, Excel would not read it as UTF-8.
            writer.writerow(map(as_cell, header))
        writer.writerows([as_cell(row.get(column)) for column in header] for row in rows)
        return text.getvalue()

    def finish(self) -> str:
        """Returns what there is to say."""
        progress = self.progress
        if progress["digest"] != self.questions.digest:
            self.partial.unlink()
            self.note.unlink()
            raise UserError(f"{self.questions.rows.label} was changed while it was read. Run the command again.")
        self._check_name()
        self.partial.replace(self.path)
        self.note.unlink()
        lines = [f"Note: {counted(count, 'row')}: {note}." for note, count in progress["notes"].items()]
        if progress["cut_off"]:
            lines.append(f"Note: {progress['cut_off']} of the texts were cut off at {self._limits()}.")
        lines.append(f"Wrote {counted(progress['rows'], 'row')} to {self.path}, {progress['errors']} with an error.")
        lines += [f"The first: {progress['first_error'][:400]}"] if progress["errors"] else []
        return "\n".join(map(printable, lines))

    def _limits(self) -> str:
        options = self.task.config.eval
        limit = f"--eval.generate.max_new_tokens {options.generate.max_new_tokens}"
        if options.plays_episodes:
            return f"{limit}, --eval.max_turns {options.max_turns} or --model.max_length"
        return limit

    def close(self) -> None:
        if self.lock.is_locked:
            Path(self.lock.lock_file).unlink(missing_ok=True)
            self.lock.release()


def _matches(path: Path, pattern: Path) -> bool:
    name, wanted = os.path.abspath(path), os.path.abspath(pattern)
    if "**" in wanted:
        return fnmatchcase(name, wanted.replace("**/", "*"))
    return Path(name).match(wanted)


def as_cell(value: Any) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return to_line(value).strip() if isinstance(value, bool | list | dict) else str(value)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value.strip())
    return f"'{value}" if is_formula or value.startswith(("\t", "\r")) else value
