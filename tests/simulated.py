"""Run folders made from given records, with no model."""

import json

import numpy as np
import tiny

from metrics import BUILT_IN, Record
from plainloop.config import Config, Data, Eval, RunConfig, Train
from plainloop.evaluation.catalog import SetMetrics
from plainloop.evaluation.scoreboard import Scoreboard
from plainloop.hashes import digest
from plainloop.reports.runs import Run
from plainloop.storage.files import json_lines

CONFIGS = {}


def skip_the_slow_parts(monkeypatch):
    """For tests with hundreds of runs: nothing waits for the disk, and no config is parsed again."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("plainloop.config.Config.to_yaml", lambda config: "")
    monkeypatch.setattr("plainloop.storage.old_formats.load_config", CONFIGS.pop)


def write_run(path, rows, evaluations, metrics=(), vocabulary="same", columns=None, file=None, **options):
    """`evaluations` maps a step to each row's Record fields. Rows are grouped by their column `kind`."""
    path.mkdir(parents=True)
    data = Data(eval={"set": tiny.write_rows(file or path / "rows.jsonl", rows)}, columns=columns or {})
    config = Config(data=data, eval=Eval(metrics=list(metrics), group_by=["kind"]), **options)
    (path / "config.yaml").write_text(config.to_yaml())
    CONFIGS[path / "config.yaml"] = config
    facts = {"format_version": 1, "total_steps": 100, "finished_step": 100, "data": {}, "machine": {}}
    facts |= {"vocabulary": vocabulary, "chat_template": "", "known_columns": [], "working_directory": str(path)}
    (path / "run.json").write_text(json.dumps(facts))
    hashes = [digest(row) for row in rows]
    with json_lines(path / "metrics.jsonl") as log:
        for step, results in evaluations.items():
            scoreboard = Scoreboard(SetMetrics(RunConfig.of(config), "set", BUILT_IN))
            with json_lines(path / f"predictions/set/step-{step:06d}.jsonl") as write:
                pairs = enumerate(zip(rows, results, strict=True))
                records = [Record(n, hashes[n], group={"kind": row["kind"]}, **result) for n, (row, result) in pairs]
                for line in scoreboard.add(records):
                    write(line)
            for line in scoreboard.result().lines(step):
                log(line)
    return path


def open_run(path):
    return Run(path, BUILT_IN)


def scoreboard_of(metrics, **options):
    return Scoreboard(SetMetrics(RunConfig(eval=Eval(metrics=metrics, **options)), "set", BUILT_IN))


HOSTILE = "<script>alert(1)</script><img src=//example.invalid/a.png> $x^2$ =1+1 {{ 7 * 7 }}"


def losses(values, tokens=None):
    tokens = np.ones(len(values), dtype=int) if tokens is None else tokens
    return [{"loss": float(value * count), "tokens": int(count)} for value, count in zip(values, tokens, strict=True)]


def hurt_run(path, name="b"):
    """Everything improves but the group `name`, and a group of three rows."""
    generator = np.random.default_rng(0)
    kinds = ["a"] * 150 + [name] * 30 + ["tiny"] * 3
    before = generator.uniform(2, 4, len(kinds))
    after = before + np.where(np.array(kinds) == "a", -0.5, 0.4) + generator.normal(0, 0.2, len(kinds))
    texts = {"prediction": HOSTILE, "reference": "plain"}
    evaluations = {step: [row | texts for row in losses(values)] for step, values in ((0, before), (10, after))}
    return write_run(path, [{"prompt": f"{n} {HOSTILE}", "kind": kind} for n, kind in enumerate(kinds)], evaluations)


def labelled(predictions, references):
    pairs = zip(predictions, references, strict=True)
    return [
        {"loss": 1, "tokens": 1, "prediction": p, "reference": r, "values": {"probabilities": {}}} for p, r in pairs
    ]


def answered(is_right, is_cut):
    """Texts for exact_match. One that is cut off is wrong, whatever the model knew."""
    return [
        {"loss": 1, "tokens": 1, "reference": f"a{n}", "prediction": f"a{n}" if right and not cut else f"so {n}"}
        | {"cut_off": bool(cut)}
        for n, (right, cut) in enumerate(zip(is_right, is_cut, strict=True))
    ]


def briefer_run(path):
    """At step 0, 92 of 100 answers are cut off. Then none is, and the 8 that had finished go from 8 right to 3."""
    places = np.arange(100)
    evaluations = {0: answered([True] * 100, places >= 8), 8: answered((places >= 5) & (places < 61), [False] * 100)}
    return write_run(path, [{"kind": "a"}] * 100, evaluations, ["exact_match"])


PASSAGE = "The ferry leaves at nine from the north pier, and comes back before dark if the wind allows it. " * 12


def ranked(ranks, candidates=50):
    return [
        {"loss": 1, "tokens": 1, "reference": f"{n}. {PASSAGE}", "values": {"rank": rank, "candidates": candidates}}
        | {"prediction": f"{n if rank == 1 else n + 1}. {PASSAGE}"}
        for n, rank in enumerate(map(int, ranks))
    ]


def retrieval_run(path, before, after):
    rows = [{"kind": "a", "asked": f"When does ferry {n} leave?"} for n in range(len(before))]
    metrics = ["metrics.ranks.recall_at_1", "metrics.ranks.mrr_at_10"]
    write_run(path, rows, {0: ranked(before), 4: ranked(after)}, metrics, columns={"query": "asked"})
    return with_facts(path, known_columns=["query", "positive", "asked"])


def with_facts(path, **facts):
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | facts))
    return path


def class_sweep(folder, settings=2, classes=3, count=90):
    """Seeds 1 and 2 of every setting are right on nine rows in ten. Seed 0 of the last never finds the first class."""
    true, paths = [f"class_{n % classes}" for n in range(count)], []
    for setting in range(settings):
        for seed in range(3):
            said = [true[n - 1] if n % 10 == seed + setting else label for n, label in enumerate(true)]
            if (setting, seed) == (settings - 1, 0):
                said = [label.replace("class_0", "class_1") for label in said]
            evaluations = {0: labelled(true[::-1], true), 5: labelled(said, true)}
            keys = {"seed": seed, "train": Train(lr=setting + 1.0), "file": folder / "rows.jsonl"}
            paths.append(
                write_run(folder / f"lr{setting}-s{seed}", [{"kind": "a"}] * count, evaluations, ["accuracy"], **keys)
            )
    return paths
