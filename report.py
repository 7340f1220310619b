"""Did training help, which run won, and what does the model get wrong? No model is loaded.

python report.py RUN                       refresh RUN/report.html and report.json
python report.py RUN_A RUN_B ...           rank runs, row by row
python report.py RUN --metrics chrf        rescore the stored predictions, into RUN/rescored
"""

import argparse
import sys
from pathlib import Path

from metrics import BUILT_IN
from plainloop.errors import UserError, exit_on_error
from plainloop.reports.page import report_on, summarize, write_report
from plainloop.reports.ranking import rank_runs
from plainloop.reports.rescore import rescore
from plainloop.reports.runs import Run


def report(paths: list[Path], metrics: list[str], group_by: list[str], by: str | None = None) -> str:
    """Write the page and its JSON, and return the verdict as text."""
    runs = [Run(path, BUILT_IN) for path in paths]
    if len(runs) == 1:
        if by:
            raise UserError("--by ranks several runs. One run is judged by its checkpoint.best.")
        if metrics or group_by:
            return report_on(Run(rescore(runs[0], metrics, group_by), BUILT_IN))
        return report_on(runs[0])

    if metrics or group_by:
        raise UserError("Rescore each run alone, then compare their rescored folders.")
    more = f"-and-{len(runs) - 2}-more" if len(runs) > 2 else ""
    page = runs[-1].path / f"compared-with-{runs[0].path.name}{more}.html"
    findings = rank_runs(runs, by)
    write_report(runs, findings, page)
    return f"{summarize(findings)}\nReport: {page}"


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="A run folder, or several to rank.")
    parser.add_argument("--by", help="The score to rank by, such as accuracy or eval_arc_accuracy.")
    parser.add_argument("--metrics", nargs="+", default=[], help="Metrics to add: names, or my_module.my_metric.")
    parser.add_argument("--group_by", nargs="+", default=[], help="Columns of the data to add as groups.")
    options = parser.parse_args(arguments)
    with exit_on_error():
        print(report(options.runs, options.metrics, options.group_by, options.by))


if __name__ == "__main__":
    main(sys.argv[1:])
