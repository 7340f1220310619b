"""An old result is never given as new."""

import json
import shutil
from functools import partial
from pathlib import Path

import faults
import plain
import pytest
import tiny
from harness import Job, lines_of
from labelling import command, label
from peft import LoraConfig, get_peft_model
from task_rows import classifier, rows_for, use_for_both, write_clip

import predict
from plainloop.errors import UserError
from plainloop.prediction.output import Output
from train import fit


def outcome(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except UserError as error:
        return str(error)
    return "done"


def fit_streams(project):
    rows, changed = tiny.chat_rows(160), tiny.chat_rows(160)
    changed[130]["completion"] = "another"

    def run(steps, train=rows, held=rows):
        config = project.config(data__train=None, data__eval={}, train__max_steps=steps, eval__on_start=False)
        return outcome(fit, config, lambda: iter(train), {"held": lambda: iter(held)})

    first = run(1)
    return [
        first,
        run(1),
        run(1, train=changed),
        run(2, train=changed),
        run(1, held=changed),
        run(1, held=rows * 2),
        run(2),
    ]


def test_a_stream_is_known_by_every_row_that_was_read(project):
    first, again, *changed, longer = Job(project.folder, 1, fit_streams, project).values[0]
    assert first == again == longer == "done"
    for message, key in zip(changed, ["train", "train", "eval.held", "eval.held"], strict=True):
        assert f"data.{key}: other rows" in message


@pytest.mark.slow
def test_a_stream_is_known_by_its_clips(project, model_folder):
    use_for_both(project, rows_for("speech", project), task="speech", model__name=model_folder("whisper"))
    project.keys |= {"data__streaming": True, "train__max_steps": 1, "data__eval": {}}
    project.run()
    write_clip(project.folder / "3.wav", 0.3, pitch=123)
    assert "data.train: other rows, pictures or clips" in project.refusal()


def fit_edited_models(project):
    def run(edit):
        model, _ = plain.load(project.keys["model__name"])
        edit(model)
        return outcome(fit, project.config(train__max_steps=1, data__eval={}), model=model)

    return [
        run(lambda model: None),
        run(lambda model: None),
        run(lambda model: model.model.norm.requires_grad_(False)),
        run(lambda model: setattr(model.model.layers[0].self_attn, "attention_dropout", 0.2)),
        run(lambda model: setattr(model.config, "rms_norm_eps", 0.1)),
        run(lambda model: model.train().model.layers[0].eval()),
        run(lambda model: model.lm_head.weight.register_hook(lambda gradient: gradient * 0)),
        run(lambda model: setattr(model.model.norm, "forward", lambda states: states)),
    ]


def test_a_held_model_is_known_by_more_than_its_weights(project):
    first, again, *changed = Job(project.folder, 1, fit_edited_models, project).values[0]
    assert first == again == "done"
    for message, words in zip(
        changed, ["frozen", "dropout", "config", "evaluation mode", "hooks", "hooks"], strict=True
    ):
        assert "holds another run" in message and words in message


def after_the_first_window(action):
    predict.rows_at_once = lambda *_: 2
    append = Output.append

    def append_and_act(self, questions, answers):
        append(self, questions, answers)
        if self.progress["rows"] == 2:
            action(None)

    Output.append = append_and_act


def test_labelling_does_not_go_on_under_other_labels(project, model_folder):
    classifier(project, model_folder, id2label={0: "a", 1: "b"})
    folder, rows = project.folder / "classifier", project.write("rows", [{"text": "the cat"}] * 4)
    command(project, folder, rows, "out.jsonl", code=-9, before=partial(after_the_first_window, faults.kill))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {0: "x", 1: "y"}}))
    assert "another input, model" in command(project, folder, rows, "out.jsonl", code=1)
    lines, _ = label(project, folder, rows, "--overwrite")
    assert {line["prediction"] for line in lines} <= {"x", "y"}


@pytest.mark.slow
def test_labelling_does_not_go_on_under_another_template(project):
    folder = shutil.copytree(project.keys["model__name"], project.folder / "model")
    arguments = [folder, project.keys["data__eval"], "out.jsonl", "--eval.generate.max_new_tokens=2"]
    command(project, *arguments, code=-9, before=partial(after_the_first_window, faults.kill))
    (folder / "chat_template.jinja").write_text("the " + tiny.CHATML)
    assert "another input, model" in command(project, *arguments, code=1)


def test_an_adapter_with_no_trained_head_labels_nothing(project):
    model, _ = plain.load(project.keys["model__name"])
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(project.folder / "adapter")
    flags = ["--task=recipes.reward_model.RewardModel"]
    rows = project.write("rows", [{"prompt": "the cat", "completion": "sat"}])
    assert "would be random" in command(project, "adapter", rows, "out.jsonl", *flags, code=1)


def sort_again(file, _):
    Path(file).write_text("".join(reversed(Path(file).read_text().splitlines(keepends=True))))


def test_input_that_changes_while_it_is_labelled_is_an_error(project, model_folder):
    classifier(project, model_folder, id2label={0: "a", 1: "b"})
    rows = project.write("rows", [{"text": "the cat", "id": n, "filler": "x" * 9000} for n in range(6)])
    before = partial(after_the_first_window, partial(sort_again, rows))
    assert "was changed" in command(project, "classifier", rows, "out.jsonl", code=1, before=before)
    assert not list(project.folder.glob("*out.jsonl*"))


@pytest.mark.parametrize("source", ["inputs", "inputs/*.jsonl"])
def test_the_output_is_never_among_the_inputs(project, source):
    (project.folder / "inputs").mkdir()
    file = project.write("inputs/a", [{"prompt": "the cat"}])
    for output in ("inputs/out.jsonl", file):
        arguments = [project.keys["model__name"], source, output, "--overwrite"]
        assert "among the input's files" in command(project, *arguments, code=1)
    assert lines_of(file) == [{"prompt": "the cat"}]


def test_labelling_keeps_an_unnamed_column_and_an_empty_row(project, model_folder):
    classifier(project, model_folder, id2label={0: "a", 1: "b"})
    (project.folder / "indexed.csv").write_text(",text\n7,the cat\n9,a dog\n")
    lines, _ = label(project, "classifier", "indexed.csv")
    assert [line["Unnamed: 0"] for line in lines] == ["7", "9"]
    (project.folder / "plain.csv").write_text('text\nthe cat\n""\na dog\n\n')
    lines, _ = label(project, "classifier", "plain.csv", name="second.jsonl")
    assert [line["text"] for line in lines] == ["the cat", "", "a dog"]
