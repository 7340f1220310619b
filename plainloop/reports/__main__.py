"""For storage/report_refresher.py: refresh one run's page. The second argument is the pickled Catalog."""

import pickle
import sys
from pathlib import Path

from plainloop.errors import exit_on_error
from plainloop.reports.page import report_on
from plainloop.reports.runs import Run

with exit_on_error():
    print(report_on(Run(Path(sys.argv[1]), pickle.loads(bytes.fromhex(sys.argv[2])))))
