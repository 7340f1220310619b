import pytest
from harness import ROOT

from arguments import load_config, make_parser, parse_command
from config import Config
from errors import UserError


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
    config.eval.generate.stop, config.model.labels = ["\n", "no", "1e3", "null", "007"], ["007", "1e3", 5]
    assert load(tmp_path, config.to_yaml()) == config


def test_the_demo_runs_unless_data_is_given():
    assert parse_command([])[0].output_dir == "runs/demo"
    assert parse_command(["--data.eval", "a.jsonl"])[0].data.train is None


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


def test_help_explains_every_key():
    explained = {action.dest for action in make_parser()._actions if action.help}
    assert set(Config().flat()) <= explained


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_config_names_samples_that_exist(file):
    data = load_config(file).data
    assert all((ROOT / path).is_file() for path in [data.train, *data.eval_sources.values()])
