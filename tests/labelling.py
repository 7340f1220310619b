"""Run predict.py in a real process."""

import sys
from pathlib import Path

from harness import Job, lines_of

import predict


def _main(arguments, before):
    if before:
        before()
    sys.exit(predict.main(arguments))


def command(project, *arguments, processes=1, code=0, before=None):
    job = Job(project.folder, processes, _main, [*map(str, arguments), "--threads=1"], before).wait()
    assert job.code == code and "Traceback" not in job.output, job.output
    return job.output


def label(project, model, rows, *flags, name="out.jsonl", **options):
    source = rows if isinstance(rows, str | Path) else project.write("input", rows)
    output = command(project, model, source, project.folder / name, *flags, **options)
    return lines_of(project.folder / name), output
