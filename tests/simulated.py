"""Run folders made from given records, with no model."""

import json

import tiny

from metrics import BUILT_IN, Record
from plainloop.config import Config, Data, Eval, RunConfig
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
    monkeypatch.setattr("plainloop.reports.runs.load_config", CONFIGS.pop)


def write_run(path, rows, evaluations, metrics=(), vocabulary="same", **options):
    """`evaluations` maps a step to each row's Record fields. Rows are grouped by their column `kind`."""
    path.mkdir(parents=True)
    data = Data(eval={"set": tiny.write_rows(path / "rows.jsonl", rows)})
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
