"""No credential is stored, printed or compared; what is shared holds no path; and opening a folder runs no code."""

import json
import os
import pickle
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import faults
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from labelling import label

from plainloop.arguments import parse_arguments
from plainloop.config import Config
from plainloop.errors import UserError
from plainloop.privacy import without_credentials, without_folders
from report import report

SECRET = "Zq7x81secretly"
JUDGED = """
    from dataclasses import dataclass
    from plainloop.tasks.causal_lm import CausalLM

    class Judged(CausalLM):
        @dataclass
        class Options:
            api_key: str
            judge: dict

        def prepare(self, model):
            super().prepare(model)
            assert self.options.api_key in self.options.judge["url"], "The task itself gets them."
            if self.config.seed:
                raise ConnectionError(f"refused {self.options.api_key}")
"""


def hiding_places(secret):
    named = dict.fromkeys(["token", "hf_token", "api_key", "X-Api-Key", "password", "clientSecret", "db_pass"], secret)
    named |= {"api_keys": [secret], "dsn": f"host=db.test password={secret}", "odd": f"https://me:a/{secret}@a.test"}
    urls = {"url": f"https://me:{secret}@judge.test/v1", "signed": [f"https://judge.test/?a=1&access_token={secret}"]}
    return named | urls | {"headers": {"Authorization": f"Bearer {secret}"}, "note": f"use hf_{secret * 3}"}


def files_with(text, *folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    return [file for file in files if str(text).encode() in file.read_bytes().replace(b"<wbr>", b"")]


def keys_of(section, prefix=""):
    for key in fields(section):
        yield from keys_of(key.type, f"{prefix}{key.name}.") if is_dataclass(key.type) else [prefix + key.name]


def test_a_secret_under_any_key_is_in_no_stored_config_and_no_error(tmp_path):
    places = hiding_places(SECRET)
    for key in [*keys_of(Config), "model.lora.kwargs", "data.eval.a.path", "no_such_key"]:
        for value in (places, [places], places["url"], places["signed"], {places["url"]: 1}):
            try:
                config = parse_arguments([], {key: value}).config
                shown = config.to_yaml() + repr(config.flat())
            except UserError as error:
                shown = str(error)
            assert SECRET[:6] not in shown, key
    (tmp_path / "broken.yaml").write_text(f"model:\n  kwargs: {{token: {SECRET}]\n")
    with pytest.raises(UserError, match="line 2") as error:
        parse_arguments(["--config", str(tmp_path / "broken.yaml")])
    assert SECRET not in str(error.value)


@pytest.mark.slow
def test_a_secret_is_in_no_file_and_no_output_and_a_new_one_resumes(project):
    project.module("judged", JUDGED)
    project.keys |= {"task": "judged.Judged", "trackers": ["tensorboard"], "train__max_steps": 2}
    output = ""
    for secret, code, before in ((SECRET, 143, faults.at_step(1, faults.terminate)), (SECRET + "2", 0, None)):
        places = hiding_places(secret)
        keys = {"task_options": {"api_key": secret, "judge": places}, "model__chat_template_kwargs": places}
        run = project.run(code=code, before=before, **keys)
        output += run.output
    assert "Resuming from" in output
    output += report([run.path], [], [])
    output += project.refusal("hub", model__kwargs={"token": SECRET}, **keys)
    output += project.refusal("url", data__train=places["url"], **keys)
    output += project.run("quoted", code=1, seed=1, **keys).output
    assert "refused ***" in output and "Found in model.chat_template_kwargs.token" in output
    assert "HF_TOKEN" in output and SECRET not in output
    assert not files_with(SECRET, run.path, Path(os.environ["HF_DATASETS_CACHE"]))
    assert "https://judge.test/v1" in (run.path / "config.yaml").read_text()


def test_a_stored_run_that_holds_a_token_goes_on_without_it(project):
    run = project.run(train__max_steps=1)
    file = run.path / "config.yaml"
    file.write_text(file.read_text().replace("  kwargs: {}", f"  kwargs: {{token: {SECRET}}}"))
    assert "Resuming from" in project.run(train__max_steps=2).output and not files_with(SECRET, run.path)


def test_what_only_looks_like_a_credential_is_kept():
    values = {"eos_token": "<|end_1|>", "stop_token": "Observation", "max_tokens": 5, "key": "id", "author": "me"}
    values |= {"url": "https://a.test/b@c?page=2", "reward": {"my.keeps_secret": 1.0}, "token": None}
    values |= {"sort_key": "length_v3_norm", "port": "https://a.test:8080/b@c", "pass_at": 2, "monkey": "capuchins"}
    assert without_credentials(values) == values


@given(st.lists(st.text("abc.-_", min_size=1), min_size=2, max_size=5))
def test_only_absolute_paths_lose_their_folders(parts):
    path = "/".join(parts)
    assert (
        without_folders(f"in '/{path}', or {path} and https://{path}")
        == f"in '{parts[-1]}', or {path} and https://{path}"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("pairs")
def test_what_is_shared_holds_no_absolute_path(project, tmp_path_factory):
    other = str(shutil.copytree(project.keys["model__name"], project.folder / "a/llama0"))
    project.keys |= {"model__lora": {"r": 2, "merge": True}, "train__max_steps": 1}
    first = project.run("first", task_options={"reference": other, "beta": 0.2})
    second = project.run("second", model__name=other, data__train=project.write("more", project.train_rows))
    os.remove(project.keys["data__eval"])  # The page then says why it lacks the rows.
    report([first.path], [], [])
    report([first.path, second.path], [], [])
    for run in (first, second):
        found = {str(file.relative_to(run.path)) for file in files_with(tmp_path_factory.getbasetemp(), run.path)}
        private = {name for name in found if not name.startswith("checkpoints/")}
        assert private == {"config.yaml", "run.json", "best/adapter_config.json", "final/adapter_config.json"}
    project.keys |= {"model__lora": None, "data__eval": project.write("eval", project.train_rows[:11])}
    again = project.evaluate("again", model__name=str(first.path / "merged"))
    assert again.scores()["margin"] == pytest.approx(first.scores()["margin"], abs=1e-4)


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


def test_resuming_runs_no_pickle(project):
    run = project.run(train__max_steps=1)
    (shares := run.path / "checkpoints/step-000001/optimizer").mkdir()
    (shares / ".metadata").write_bytes(pickle.dumps(Trap(project.folder / "ran")))
    assert "nothing in it was run" in project.refusal(train__max_steps=2)
    assert not (project.folder / "ran").exists()


@pytest.mark.slow
def test_the_sharded_checkpoint_of_an_earlier_release_opens(project):
    home = shutil.copytree(ROOT / "tests/format-1", project.folder / "old", ignore=shutil.ignore_patterns("run"))
    shutil.copytree(ROOT / "tests/format-2/sharded-88060dd", home / "sharded-88060dd")
    project.keys = {"config": "sharded-88060dd/config.yaml", "train__max_steps": 4, "train__shard": False}
    run = project.run("old/sharded-88060dd", before=faults.in_folder(home))
    wanted = json.loads((ROOT / "tests/format-2/unbroken-losses.json").read_text())
    assert "Resuming from" in run.output and run.losses() == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "experts_implementation"])
@pytest.mark.in_ci("attn_implementation")
def test_a_folders_config_names_no_kernel(project, model_folder, key):
    folder = shutil.copytree(model_folder("mixtral"), project.folder / "theirs")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: "somebody/their-kernel"}))
    flags = ["--eval.generate.max_new_tokens=2"]
    [line], output = label(project, folder, [{"prompt": "a cat"}], *flags, before=faults.go_offline)
    assert "prediction" in line and "kernel" not in output
