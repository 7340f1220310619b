"""Refresh report.html in a process of its own, so that training never waits for it."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from plainloop.console import say
from plainloop.evaluation.catalog import Catalog


class ReportRefresher:
    def __init__(self, run: Path, catalog: Catalog, enabled: bool) -> None:
        self.run, self.catalog, self.enabled = run.absolute(), catalog, enabled
        self.process: subprocess.Popen[str] | None = None
        self.wanted = False

    def _start(self, output: int) -> "subprocess.Popen[str]":
        """The process finds modules as this one does, and so gets the same built-in metrics."""
        command = [sys.executable, "-P", "-m", "plainloop.reports", str(self.run), pickle.dumps(self.catalog).hex()]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output, text=True)

    def request(self) -> None:
        self.wanted = self.enabled

    def poll(self) -> None:
        """Start a requested refresh, unless the last one is still at work."""
        if self.wanted and (self.process is None or self.process.poll() is not None):
            self.process = self._start(subprocess.DEVNULL)
            self.wanted = False
            with suppress(psutil.Error):
                psutil.Process(self.process.pid).nice(19)

    def finish(self) -> None:
        """Write the last report and show its verdict. A failure here is shown, but does not fail the run."""
        self.stop()
        if not self.enabled:
            return
        self.process = self._start(subprocess.PIPE)
        verdict, errors = self.process.communicate()
        if self.process.returncode:
            cause = errors.strip() or "it was interrupted."
            say(f"\nThe report failed: {cause}\nThe run is complete. Try again: python report.py {self.run}")
        else:
            say("\n" + verdict.rstrip())

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()
