"""The changelog's command rewrites a user's imports, and nothing else."""

import json
import re

import pytest
from harness import ROOT

from plainloop import upgrade

# Those in the docs of 88060dd.
OLD_IMPORTS = """\
from arguments import load_config
from config import Config, Data, Model
from console import say
from errors import UserError
from eval_loop import evaluate
from gather import distributed_concat, distributed_concat_with_sizes, reduce_rows
from limits import limited
from loading.examples import Example
from loading.sets import load_sets
from metrics import Metric, batched, pass_at, per_token, without_text
from modeling.packing import pack_batch
from modeling.pretrained import frozen_copy
from running.sampling import draw_tokens, give_rewards, sample
from tasks import load_task
from tasks.base import Scores
from tasks.causal_lm import CausalLM
from tasks.plain import PlainTask
from train import fit, train
import errors, os
"""


def upgraded(file, content, code=0):
    file.write_bytes(content)
    assert upgrade.main([str(file)]) == code
    return file.read_bytes()


def test_the_changelog_shows_the_command():
    section = (ROOT / "CHANGELOG.md").read_text().partition("Upgrading imports")[2]
    assert re.findall(r"```bash\n(.*)", section)[0] == f"python -m {upgrade.__name__} your_file.py"


def test_every_documented_import_works_afterwards(tmp_path):
    names = {}
    exec(once := upgraded(tmp_path / "mine.py", OLD_IMPORTS.encode()), names)
    assert names["errors"].UserError is names["UserError"]
    assert upgraded(tmp_path / "mine.py", once) == once


@pytest.mark.parametrize("module", sorted(set(upgrade.MOVES.values())))
def test_every_move_leads_to_a_module(module):
    path = ROOT.joinpath(*module.split("."))
    assert path.with_suffix(".py").exists() or path.is_dir()


def test_all_other_bytes_stay(tmp_path):
    before = "\ufefffrom config import (\r\n  Data,  # é from tasks\r\n)\r\nif 1:\r\n\tfrom console import say\r\n"
    after = before.replace("from config", "from plainloop.config").replace("from console", "from plainloop.console")
    assert upgraded(tmp_path / "mine.py", before.encode()) == after.encode()


def test_a_notebook_is_upgraded(tmp_path):
    cells = {"cells": [{"source": ["x = 1\n", "from tasks import load_task\n"]}]}
    after = json.loads(upgraded(tmp_path / "mine.ipynb", json.dumps(cells, indent=1).encode()))
    assert after == {"cells": [{"source": ["x = 1\n", "from plainloop.tasks import load_task\n"]}]}


def test_a_users_own_module_keeps_its_import(tmp_path):
    (tmp_path / "config.py").touch()
    assert upgraded(tmp_path / "mine.py", b"from config import BUDGET\n") == b"from config import BUDGET\n"


def test_an_import_that_cannot_be_rewritten_is_named(tmp_path, capsys):
    upgraded(tmp_path / "mine.py", b"from saving.identity import FREE_KEYS\n", code=1)
    assert "saving.identity" in capsys.readouterr().err
