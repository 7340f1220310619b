import re
from dataclasses import FrozenInstanceError

import pytest
from harness import ROOT

from plainloop.arguments import load_config, parse_arguments
from plainloop.config import Config, updated
from plainloop.errors import UserError
from train import DEMO


def load(tmp_path, text, *flags, encoding="utf-8"):
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "a.yaml", *flags)


def test_yaml_as_people_type_it(tmp_path):
    text = "# café\r\ntrain:\r\n  lr: 1e-4\r\n  warmup: 10\r\neval.group_by: ['no']\r\noutput_dir: '2024'\r\n"
    config = load(tmp_path, text, encoding="utf-8-sig")
    assert (config.train.lr, config.train.warmup, config.eval.group_by, config.output_dir) == (1e-4, 10, ["no"], "2024")


def test_flags_override_the_file_and_the_result_reads_back(tmp_path):
    config = load(tmp_path, "train: {lr: 1, epochs: 3}", "--train.lr", "1e-5", "--model.lora.r", "4")
    assert (config.train.lr, config.train.epochs, config.model.lora.r) == (1e-5, 3, 4)
    texts = {"eval.generate.stop": ["\n", "no", "1e3", "null", "007"], "model.labels": ["007", "1e3", 5]}
    config = updated(config, texts)
    assert load(tmp_path, config.to_yaml()) == config


def test_the_demo_runs_unless_data_is_given():
    assert parse_arguments([], demo=DEMO).config.output_dir == "runs/demo"
    assert parse_arguments(["--data.eval", "a.jsonl"], demo=DEMO).config.data.train is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {learning_rate: 1}", "Unknown key 'train.learning_rate'.* lr,"),
        ("model: {lora: {alfa: 1}}", "Did you mean 'alpha'"),
        ("sed: 1", "Did you mean 'seed'"),
        ("train: {max_steps: many}", r"train.max_steps takes int \| null, but got many"),
        ("model: {labels: [yes, no]}", "model.labels takes .* Quote text such as 'no'"),
        ("eval: {metrics: wer}", r"Write a list as \[a, b\]"),
        ("eval: {group_by: }", "eval.group_by is empty"),
        ("train: 3", "train takes keys of its own"),
        ("", "holds no keys"),
        ("train: {batch_size: 0}", "train.batch_size is 0; it must be at least 1"),
        ("data: {too_long: cut}", "data.too_long"),
        ("data: {encoding: klingon}", "unknown encoding"),
        ("eval: {answer_pattern: '('}", "not a regular expression"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is set twice"),
        ("train:\n\tlr: 1", "line 2"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as error:
        load(tmp_path, text)
    assert "\n" not in str(error.value)


def test_help_explains_every_key(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["--help"])
    explained = re.findall(r"  --(\S+) \(.*\n      \S", capsys.readouterr().out)
    assert set(Config().flat()) | {"model.lora.r"} <= set(explained)


def test_a_config_is_read_only():
    with pytest.raises(FrozenInstanceError):
        Config().train.lr = 1


@pytest.mark.parametrize(
    ("flag", "changes"),
    [
        ("--model.lora={merge: true}", {"model.lora.merge": True}),
        ("--model.kwargs={k: 2}", {"model.kwargs.x": None, "model.kwargs.k": 2}),
        ("--model.kwargs.k=no", {"model.kwargs.k": False}),
        ("--model.kwargs.k=a: b", {"model.kwargs.k": "a: b"}),
        ("--data.train={path: b}", {"data.train.path": "b"}),
        ("--data.eval.c=123", {"data.eval.c": "123"}),
        ("--data.eval.b.split=t", {"data.eval.b.split": "t"}),
        ("--eval.metrics+=b", {"eval.metrics": ["a", "b"]}),
        ("--seed=010", {"seed": 10}),
    ],
)
def test_a_flag_sets_one_key_of_a_section_and_replaces_any_other_value(tmp_path, flag, changes):
    text = """
        model: {lora: {r: 8}, kwargs: {x: 1}}
        data: {train: {path: a, weight: 2}, eval: {b: {path: y}}}
        eval: {metrics: [a]}
    """
    before, after = load(tmp_path, text).flat(), load(tmp_path, text, flag).flat()
    assert {key: after.get(key) for key in before | after if after.get(key) != before.get(key)} == changes


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_config_names_samples_that_exist(file):
    data = load_config(file).data
    assert all((ROOT / source.path).is_file() for source in [*data.train_sources, *data.eval_sources.values()])
