"""A measurement ends cleanly."""

import faults
import pytest
from harness import Job

from benchmarks import ours


def measure_training(flags):
    faults.insist_that_the_group_ends()
    return ours.run("train", flags, with_rate=False)["losses"]


@pytest.mark.slow
def test_a_measurement_of_training_ends_its_process_group(project):
    job = Job(project.folder, 2, measure_training, project.flags("run", train__max_steps=2)).wait()
    assert job.code == 0, job.output
    assert [len(losses) for losses in job.values] == [2, 2]
