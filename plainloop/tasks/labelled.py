"""What the two classification tasks share: the names of the classes, and their order."""

import re
from abc import abstractmethod
from collections import Counter
from contextlib import suppress
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from plainloop.data.fields import Fields, as_text, named_classes, simplify
from plainloop.data.rows import RowSource
from plainloop.errors import UserError, choices, first_few
from plainloop.labels import is_unnamed
from plainloop.runners.classifier import ClassifierRunner, text_probe
from plainloop.tasks.base import Task
from plainloop.text import tidy

MAX_LABELS = 20_000


def label_name(value: Any, column: str) -> str:
    """1, 1.0 and " 1" are one label."""
    name = tidy(as_text(int(value) if isinstance(value, float) and value.is_integer() else value, column))
    if not name:
        raise UserError(f"'{column}' is empty. Fill it in or remove the row.")
    return name


def _pairing(names: list[str]) -> str:
    return first_few([f"{number} = {name}" for number, name in enumerate(names)], 20)


def _are_scores(labels: set[str]) -> bool:
    with suppress(ValueError):
        return not all([float(label).is_integer() for label in labels])
    return False


class LabelledTask(Task):
    head_suffix: str  # How the name of an architecture with this head ends.
    labels: list[str]
    target_role = "label"

    @abstractmethod
    def read_labels(self, fields: Fields) -> list[str]:
        """The labels of one row."""

    def study(self, sources: list[RowSource]) -> None:
        """model.labels if set; else those of the model's head, in its order; else those of the first set, sorted."""
        has_head = any(name.endswith(self.head_suffix) for name in self.model_config.architectures or [])
        own = [tidy(str(name)) for _, name in sorted(self.model_config.id2label.items())] if has_head else []
        repeated = {name for name, count in Counter(own).items() if count > 1}  # As ImageNet's two cranes.
        own = [f"{name} ({number})" if name in repeated else name for number, name in enumerate(own)]
        given = [tidy(str(name)) for name in self.config.model.labels or []]
        if self.config.predicts and not own:
            raise UserError(f"'{self.config.model.name}' has no trained head for {self.config.task}. Train it first.")
        if len(own) == 1 and not given:
            raise UserError(
                f"'{self.config.model.name}' has a head of one logit, and no classes. For a reranker, see "
                "configs/reranker.yaml; for a number, configs/regression.yaml. For a new head, set model.labels."
            )
        if own and not given and self.config.trains and self.needs_a_new_head(own, sources[0]):
            own = []
        if own and (not given or set(given) == set(own)):
            self.labels = own
        else:
            self.labels = given or self.find_labels(sources[0])
        self.numbered = given or self.labels  # What the numbers in data with no names stand for.
        self.new_head = self.labels != own
        self.label_ids = {name: number for number, name in enumerate(self.labels)}
        if len(self.label_ids) < max(2, len(self.labels)):
            raise UserError(f"There must be two or more distinct labels, not {self.labels}. Set model.labels.")

    def needs_a_new_head(self, own: list[str], source: RowSource) -> bool:
        """If not, a label that the head lacks is a bad row."""
        return False

    def find_labels(self, source: RowSource) -> list[str]:
        first = next((Fields(row, self.config.data.columns, True) for row in source if not row.problem), None)
        if not source.parts and (names := first and first.class_names(self.target_role)):
            return [tidy(name) for name in names]
        if source.streamed:
            raise UserError("A stream cannot be searched for its labels. List them in model.labels.")
        found: set[str] = set()
        problem = None
        for row in source:
            try:
                fields = Fields(row, self.config.data.columns, training=True)
                found.update(self.read_labels(fields) if self.is_labelled(fields) else [])
            except UserError as error:  # Encoding lists the bad rows, unless all are bad.
                problem = problem or f"{row.where}: {row.problem or error}"
            if len(found) > MAX_LABELS and not _are_scores(found):
                raise UserError(f"{source.label}: over {MAX_LABELS:,} labels, the limit. Check data.columns.")
        if not found:
            raise UserError(problem or f"{source.label}: it has no rows with a label.")
        if _are_scores(found):
            raise UserError(
                f"{source.label}: the labels are scores, such as {', '.join(sorted(found)[:3])}. To predict a number, "
                "see configs/regression.yaml. If they really are classes, list them in model.labels."
            )
        with suppress(ValueError):
            return sorted(sorted(found), key=int)
        return sorted(found)

    def is_labelled(self, fields: Fields) -> bool:
        role = self.target_role
        if not fields.has_target(role):
            return False
        names = fields.class_names(role)
        return not names or fields.value(role) is None or named_classes(fields.value(role), names) is not None

    def names_of(self, fields: Fields, values: list[Any]) -> list[str]:
        """Labels as the row has them, to their names."""
        names = fields.class_names(self.target_role)
        return [label_name(named_classes(value, names) if names else value, self.target_role) for value in values]

    def read_ids(self, fields: Fields) -> list[int]:
        found, names = self.read_labels(fields), fields.class_names(self.target_role)
        if names and all(map(is_unnamed, self.labels)) and not all(map(is_unnamed, names)):
            fields.note(f"the model's classes have no names, so they are taken to be {_pairing(names)}")
            found = [str([tidy(name) for name in names].index(name)) for name in found]
        elif not self.config.model.labels and any(n.isdecimal() and n not in self.label_ids for n in found):
            fields.note(f"the labels are numbers, and are matched to the model's by position: {_pairing(self.labels)}")
        if any(re.fullmatch(r"\d+([,;| ] ?\d+)+", name) for name in found):
            fields.note("a label such as 1,15 is read as one class. For several, write [1, 15], with `map` if need be")
        for name in found if not any(label.isdecimal() for label in self.labels) else ():
            fields.note_number(name, len(self.labels))
        return [self.label_id(name) for name in found]

    def label_id(self, name: str) -> int:
        """A number that is not itself a label's name stands for the label with that id."""
        if name in self.label_ids:
            return self.label_ids[name]
        if name.isdecimal() and int(name) < len(self.labels) and not any(label.isdecimal() for label in self.labels):
            return self.label_ids[self.numbered[int(name)]]
        if len(alike := [label for label in self.labels if simplify(label) == simplify(name)]) == 1:
            return self.label_ids[alike[0]]
        raise UserError(
            f"the label '{name}' is not one of {choices(name, self.labels)} "
            "Mend the row, rename it in the source's `map`, or list your labels in model.labels to train a new head."
        )

    def probe(self, model: PreTrainedModel) -> dict[str, Tensor]:
        return {name: tensor[:1] for name, tensor in self._probe_batch(0).items()}

    def _probe_batch(self, seed: int) -> dict[str, Tensor]:
        return text_probe(self.tokenizer, self.pad_id, self.max_length, seed)

    def make_runner(self, model: PreTrainedModel) -> ClassifierRunner:
        return ClassifierRunner(model, self.probe(model), self._probe_batch)

    def fingerprint(self) -> list[Any]:
        return [*super().fingerprint(), self.labels, self.numbered, bool(self.config.model.labels)]

    def model_arguments(self) -> dict[str, Any]:
        names = {"id2label": dict(enumerate(self.labels)), "label2id": self.label_ids}
        return names | {"ignore_mismatched_sizes": True} if self.new_head else {}
