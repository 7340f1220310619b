import os
import sys
from pathlib import Path

import datasets
import hypothesis
import pytest
import seeing
import tiny
import torch
from accelerate import Accelerator
from harness import Project
from task_rows import use

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    datasets.config.HF_DATASETS_CACHE = os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """model_folder("llama") builds a tiny random model once, and returns its folder."""
    root = tmp_path_factory.mktemp("models")

    def build(kind, **changes):
        folder = root / "-".join([kind, *(f"{key}-{value}" for key, value in changes.items())])
        if not folder.exists():
            (tiny if kind in tiny.KINDS else seeing).save_model(folder, kind, **changes)
        return str(folder)

    return build


@pytest.fixture
def project(tmp_path, model_folder):
    yield Project(tmp_path, model_folder("llama"))
    # Else a later test with a module of the same name would get this test's.
    sys.path[:] = [folder for folder in sys.path if folder != str(tmp_path)]
    for file in tmp_path.glob("*.py"):
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]


@pytest.fixture(scope="session")
def accelerator():
    return Accelerator(cpu=True)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("PLAINLOOP_DATA"):
        pytest.skip("Set PLAINLOOP_DATA to the data folder to test on real models and data.")
    return Path(os.environ["PLAINLOOP_DATA"]).absolute()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("slow")
        if (in_ci := item.get_closest_marker("in_ci")) and item.callspec.id not in in_ci.args:
            item.add_marker("soak")


@pytest.fixture
def pairs(project):
    others = tiny.chat_rows(22, seed=5)
    rows = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"], "kind": row["kind"]}
        for row, other in zip(project.train_rows, others, strict=True)
    ]
    use(project, rows, task="recipes.dpo.Preference", task_options={"beta": 0.2}, train__lr=0.001)
    return rows


@pytest.fixture
def reported(real_data):
    return real_data.parent / "inputs/reported"
