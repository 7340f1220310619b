import json
import re
from dataclasses import FrozenInstanceError, dataclass
from functools import reduce

import pytest
import yaml
from harness import ROOT
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plainloop.arguments import load_config, parse_arguments
from plainloop.config import Config, Data, updated
from plainloop.errors import UserError
from plainloop.validation import build, type_of_key
from plainloop.yaml_files import Dumper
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


CHECKED = ("eval.answer_pattern", "data.encoding", "data.train.encoding")  # These must be of a certain form.
TEXT_KEYS = [key for key in Config().flat() if reduce(type_of_key, key.split("."), Config) in (str, str | None)]
TEXTS = st.text(st.sampled_from("#:-[]{}'\"~&*!|>%@`, \n\t\\.05enul\x85\u2028\u00e9")) | st.text()


@settings(max_examples=40)
@given(st.sampled_from([key for key in TEXT_KEYS if key not in CHECKED]), TEXTS.filter(lambda text: text != "null"))
@example("eval.answer_pattern", r"#### (-?[\d,.]+)")
@example("eval.answer_pattern", r"answer: (\w)")
@example("model.chat_template", "### {{ messages }}")
@example("output_dir", "2024-01-02")
@example("output_dir", "1e3")
@example("checkpoint.best", "~")
def test_a_text_arrives_as_it_was_typed_and_comes_back_from_the_runs_config(tmp_path_factory, key, text):
    file = tmp_path_factory.getbasetemp() / "typed.yaml"
    inside = {"eval.generate.stop": [text or "a"], "data.eval": {"a": {"path": text, "columns": {"prompt": text}}}}
    file.write_text(yaml.dump({key: text} | inside, Dumper=Dumper), encoding="utf-8")
    from_a_file = load_config(file)
    source = from_a_file.data.eval["a"]
    assert (source.path, source.columns["prompt"], from_a_file.eval.generate.stop) == (text, text, [text or "a"])
    for config in (
        from_a_file,
        parse_arguments([f"--{key}", text]).config,
        parse_arguments([f"--{key}={text}"]).config,
    ):
        file.write_text(config.to_yaml(), encoding="utf-8")
        assert config.flat()[key] == text and load_config(file) == config


@pytest.mark.parametrize("text", ["# a", "a: b", "~", "", "- a"])
def test_a_tasks_own_text_option_arrives_too(text):
    @dataclass
    class Options:
        pattern: str | None = None

    for flag in (f"--task_options.pattern={text}", f"--task_options={json.dumps({'pattern': text})}"):
        assert build(Options, parse_arguments([flag]).config.task_options).pattern == text


FREEZE = {"task": "recipes.freeze.Freeze", "task_options": {"frozen": ["*.layers.0.*"]}}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"eval__generate__repetition_penalty": ".nan"}, "repetition_penalty is NaN"),
        ({"model__lora": "{alpha: 0}"}, "model.lora.alpha is 0.0; it must be above 0"),
        ({"model__lora": {"r": 10**9}}, "model.lora.r is 1000000000; it must be at least 1 and at most"),
        ({"model__lora__r": "1e9"}, "model.lora"),
        ({"train__lr": ".inf"}, "train.lr is inf"),
        ({"seed": 10**30}, "too large"),
        ({"model__kwargs": "{rope_theta: .nan}"}, "model.kwargs.rope_theta is NaN"),
        (FREEZE | {"task_options": {"rates": {"*": -1}}}, r"task_options.rates.\* is -1"),
        ({"task": "recipes.dpo.Preference", "task_options": {"beta": 0}}, "task_options.beta is 0"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(project, keys, words):
    with pytest.raises(UserError, match=words):
        project.load(**keys)


def test_every_number_in_the_config_has_limits():
    from dataclasses import fields, is_dataclass

    from plainloop import config

    for section in filter(is_dataclass, vars(config).values()):
        for field in fields(section):
            assert field.type not in (int, float, int | None, float | None) or field.metadata["limits"], field.name
    assert Data().eval_fraction == 0
