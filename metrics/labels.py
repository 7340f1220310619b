"""Metrics over class labels and word tags."""

from collections import Counter

from plainloop.evaluation.metric import SHARE, Counts, Metric, ratio
from plainloop.labels import class_hits, entities, is_unnamed
from plainloop.record import Record


def count_choice(record: Record, by_characters: bool = True) -> Counts | None:
    """Whether the right choice is the likeliest. Equally likely ones share the point."""
    if "log_likelihoods" not in record.values:
        return None
    pairs = zip(record.values["log_likelihoods"], record.values["choices"], strict=True)
    merits = [value / len(choice) if by_characters else value for value, choice in pairs]
    best = max(merits)
    return {"sum": (merits[record.values["right"]] == best) / merits.count(best), "n": 1}


def count_accuracy(record: Record) -> Counts | None:
    """A row is right or wrong, also with several labels. Tags count word by word."""
    if "log_likelihoods" in record.values or record.cut_off is not None:  # A generated text is no label.
        return count_choice(record, by_characters=False)
    if record.values.get("words"):
        return {"sum": sum(map(str.__eq__, record.prediction, record.reference)), "n": len(record.reference)}
    return {"sum": int(record.prediction == record.reference), "n": 1}


def count_classes(record: Record) -> Counts:
    """Per class: hits, and how often it was predicted or true."""
    hits, predicted, true = class_hits(record.prediction, record.reference, bool(record.values.get("words")))
    return dict(Counter([f"hits:{label}" for label in hits] + [f"seen:{label}" for label in predicted + true]))


def macro_f1(sums: Counts) -> float:
    seen = {key.removeprefix("seen:"): n for key, n in sums.items() if key.startswith("seen:") and n}
    return sum(2 * sums.get(f"hits:{label}", 0) / n for label, n in seen.items()) / max(len(seen), 1)


def _share_found(of_predicted: bool) -> Metric:
    """Precision or recall: the mean over classes, as `f1` is; or for tags, over entities, as `entity_f1` is."""

    def count(record: Record) -> Counts:
        if record.values.get("words"):
            among = entities(record.prediction if of_predicted else record.reference)
            return {"sum": count_entities(record)["sum"] // 2, "n": len(among)}
        _, predicted, true = class_hits(record.prediction, record.reference, by_word=False)
        return count_classes(record) | {f"of:{label}": 1 for label in (predicted if of_predicted else true)}

    def score(sums: Counts) -> float:
        if "sum" in sums:
            return ratio(sums)
        seen = [key.removeprefix("seen:") for key, n in sums.items() if key.startswith("seen:") and n]
        return sum(sums.get(f"hits:{c}", 0) / max(sums.get(f"of:{c}", 0), 1) for c in seen) / max(len(seen), 1)

    return Metric(count, score, needs=("labels", "tags"), bounds=SHARE)


def count_entities(record: Record) -> Counts:
    if record.reference and all(map(is_unnamed, record.reference)):
        raise ValueError("the tags are numbers, which say nothing of entities")
    predicted, true = entities(record.prediction), entities(record.reference)
    return {"sum": 2 * len(predicted & true), "n": len(predicted) + len(true)}


accuracy = Metric(count_accuracy, ratio, needs=("labels", "tags", "choices"), bounds=SHARE)
accuracy_norm = Metric(count_choice, ratio, needs=("choices",), bounds=SHARE)
f1 = Metric(count_classes, macro_f1, needs=("labels", "tags"), bounds=SHARE)
entity_f1 = Metric(count_entities, ratio, needs=("tags",), bounds=SHARE)
precision, recall = _share_found(of_predicted=True), _share_found(of_predicted=False)
