"""The code stays small enough to read, and keeps no hidden state."""

import re
import subprocess
import sys

import pytest
from harness import ROOT

from plainloop.tasks.base import Task
from plainloop.tasks.causal_lm import CausalLM

CHANGES_ON_IMPORT = """
import pkgutil, sys, torch, transformers, accelerate

def state():
    tables = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
    owners = torch.nn.functional, torch.nn.Module, transformers.PreTrainedModel, accelerate.Accelerator
    return [dict(table) for table in tables] + [dict(vars(owner)) for owner in owners] + [torch.get_num_threads()]

before = state()
import plainloop, predict, report, train
for module in pkgutil.walk_packages(plainloop.__path__, "plainloop."):
    if not module.name.endswith(("__main__", "build_hook")):
        __import__(module.name)
assert state() == before
assert not [finder for finder in sys.meta_path if "plainloop" in repr(finder)]
"""


@pytest.mark.parametrize(("kind", "most"), [(Task, 38), (CausalLM, 44)])
def test_a_task_has_few_public_members(kind, most):
    declared = {name for base in kind.__mro__ for name in getattr(base, "__annotations__", ())}
    assert len({name for name in {*dir(kind), *declared} if not name.startswith("_")}) <= most


def test_recipes_use_no_private_member_of_a_task():
    for file in (ROOT / "recipes").glob("*.py"):
        code = file.read_text()
        own = re.findall(r"def (_\w+)", code) + re.findall(r"self\.(_\w+)(?:: [^=\n]+)? =", code)
        assert set(re.findall(r"(?:self|super\(\))\.(_[a-z]\w*)", code)) <= set(own), file.name


def test_there_is_one_weak_dict():
    code = "".join(file.read_text() for file in (ROOT / "plainloop").rglob("*.py"))
    assert len(re.findall(r"Weak\w+\(", code)) == 1


@pytest.mark.slow
def test_importing_changes_nothing_in_other_libraries():
    subprocess.run([sys.executable, "-c", CHANGES_ON_IMPORT], cwd=ROOT, check=True)


@pytest.mark.slow
def test_a_report_starts_without_the_heavy_libraries():
    code = "import report, sys; assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
