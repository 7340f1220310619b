"""predict.py gives evaluation's predictions, one row for each row, whatever the input holds."""

import csv
import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import plain
import pytest
import tiny
from cases import CONFIGS, use_case
from harness import ROOT, Launch, lines_of
from hypothesis import given
from hypothesis import strategies as st
from labelling import command, label

import predict
from plainloop.prediction.output import Output, as_cell

OTHERWISE = ("embedding", "masked_lm")  # They predict other things than evaluation does: see test_encoders.py.


def killed_in_the_second_window():
    """After its rows are written, and before that is noted."""
    predict.rows_at_once = lambda *_: 2
    append, calls = Output.append, []

    def append_and_die(self, questions, answers):
        if calls:
            self.partial.write_bytes(self.partial.read_bytes() + b'{"half a li')
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(append(self, questions, answers))

    Output.append = append_and_die


@pytest.mark.slow
@pytest.mark.parametrize("case", [name for name, config in CONFIGS.items() if name not in OTHERWISE])
@pytest.mark.in_ci("causal_lm", "token_classification")
def test_every_task_gives_evaluations_predictions(project, model_folder, case):
    use_case(project, model_folder, case)
    run = project.run(train__max_steps=1, eval__generate__always=True)
    [(name, source)] = CONFIGS[case].data.eval_sources.items()
    source, wanted = getattr(source, "path", source), [line["prediction"] for line in run.predictions(name)]
    if case == "dpo":  # A pair is no question.
        source = project.write("asked", [{"prompt": row["prompt"]} for row in lines_of(project.folder / source)])
    command(project, "run/final", source, "out.jsonl", code=-9, before=killed_in_the_second_window)
    assert not (project.folder / "out.jsonl").exists()
    lines, output = label(project, "run/final", source, processes=3)
    assert "Going on after row 2" in output and not list(project.folder.glob("*out.jsonl.*"))
    assert len(lines) == len(wanted) and "0 with an error" in output
    for line, expected in zip(lines, wanted, strict=True):
        is_numeric = case in ("regression", "reward_model")
        assert line["prediction"] == (pytest.approx(expected, abs=1e-5) if is_numeric else expected)
    if Path(project.folder, source).is_file():
        assert all(
            row.items() <= line.items() for row, line in zip(lines_of(project.folder / source), lines, strict=True)
        )


def test_each_row_gets_a_prediction_or_an_error(project):
    rows = [{"id": n, "prompt": "the cat", "completion": answer} for n, answer in enumerate(["", None, "a dog"])]
    rows += [{"id": 3, "prompt": "7" * 400}, {"id": 4, "prompt": None}, {"id": 5, "text": "the cat", "error": "mine"}]
    rows += [{"id": 6, "prompt": "a", "choices": ["cat", "dog"], "label": "no such"}]
    file = Path(project.write("rows", rows))
    file.write_text(file.read_text() + "{not json\n")
    lines, output = label(project, project.keys["model__name"], file, "--eval.generate.max_new_tokens=5")
    wanted = plain.generate(*plain.load(project.keys["model__name"]), {"prompt": "the cat"}, 5)
    assert [line.get("prediction") for line in lines[:6]] == [wanted] * 3 + [None, None, wanted]
    assert "over model.max_length" in lines[3]["error"] and "line 5: 'prompt' is null" in lines[4]["error"]
    assert (
        lines[5]["input_error"] == "mine" and lines[6]["prediction"] in ("cat", "dog") and "JSON" in lines[7]["error"]
    )
    assert [line.get("id") for line in lines] == [*range(7), None]
    assert "Task: causal_lm, by the model's architecture" in output and "8 rows to" in output and "3 with an" in output


CHAT = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "cat"), ("user", "the dog"))]


def answer_to(project, messages, new_tokens=5):
    model, tokenizer = plain.load(project.keys["model__name"])
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=[0, 2], pad_token_id=0)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_a_chat_that_ends_in_a_question_gets_an_answer_to_it(project):
    wanted = answer_to(project, CHAT)
    assert wanted != answer_to(project, CHAT[:1])
    [line], _ = label(project, project.keys["model__name"], [{"messages": CHAT}], "--eval.generate.max_new_tokens=5")
    keys = {"eval__generate__max_new_tokens": 5, "eval__metrics": ["exact_match"]}
    run = project.evaluate(data__eval=project.write("open", [{"messages": CHAT}]), **keys)
    assert line["prediction"] == run.texts()[0] == wanted and "exact_match" not in run.scores()


def test_an_answer_column_that_is_blank_in_every_row_gets_a_note(project):
    rows = [{"prompt": "a", "completion": ""}] * 2
    assert "the answer is blank" in project.evaluate(data__eval=project.write("blank", rows), extra=["--check"]).output
    some = project.write("some", [*rows, {"prompt": "a", "completion": "b"}])
    assert "the answer is blank" not in project.evaluate(data__eval=some, extra=["--check"]).output


def typing(text):
    sys.stdin = open("typed.txt", "w+")  # noqa: SIM115
    sys.stdin.write(text)
    sys.stdin.seek(0)


def test_what_is_typed_is_answered_as_a_conversation(project):
    flags = [project.keys["model__name"], "--eval.generate.max_new_tokens=4"]
    output = command(project, *flags, before=partial(typing, "a\nthe dog\n\nthe dog\n"))
    first = answer_to(project, CHAT[:1], 4)
    wanted = [first, answer_to(project, [CHAT[0], {"role": "assistant", "content": first}, CHAT[2]], 4)]
    wanted.append(answer_to(project, CHAT[2:], 4))
    from plainloop.prediction.typed import _as_text

    said = output.partition("Ctrl-D ends.\n")[2].replace(" [cut off at eval.generate.max_new_tokens]", "")
    assert said == "".join(_as_text({"prediction": text}) + "\n" for text in wanted) and wanted[1] != wanted[2]


@pytest.mark.slow
def test_a_classifier_knows_its_columns_and_gives_its_confidence_in_a_safe_table(project, model_folder):
    keys = {"task": "classification", "model__name": model_folder("bert"), "model__lora": {"r": 2}}
    run = project.run(**keys, data__columns={"text": "prompt", "label": "kind"}, train__max_steps=1)
    (project.folder / "rows.csv").write_text('prompt;=note\r\n=1+1;-5\r\n"caf\u00e9\ncat";@a\r\n', newline="")
    command(project, "run/final", "rows.csv", "out.csv")
    with (project.folder / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["prompt", "'=note", "prediction", "confidence", "error"]
    assert [row[:2] for row in rows] == [["'=1+1", "-5"], ["caf\u00e9\ncat", "'@a"]]
    lines, _ = label(project, "run/final", [{"text": row["prompt"]} for row in project.eval_rows])
    chances = [max(line["values"]["probabilities"].values()) for line in run.predictions()]
    assert [line["confidence"] for line in lines] == pytest.approx(chances, abs=1e-5)
    lines, _ = label(project, "run/final", [{"prompt": "a"}, {"prompt": " "}], name="blank.jsonl")
    assert "'prompt' is empty" in lines[1]["error"]
    assert "no column 'prompt'" in command(project, "run/final", project.write("odd", [{"a": 1}]), "x.csv", code=1)
    assert "no trained head" in command(
        project, keys["model__name"], "rows.csv", "x.csv", "--task=classification", code=1
    )


@given(st.text())
def test_no_text_becomes_a_formula(text):
    cell = as_cell(text)
    assert cell in (text, f"'{text}")
    if cell.lstrip().startswith(("=", "+", "-", "@", "\t")):
        float(cell)


def test_a_tagger_takes_raw_text(project, model_folder):
    text, words = (
        "  the cat, \u00e9t\u00e9 \u732b\u732b dog.",
        ["the", "cat", ",", "\u00e9t\u00e9", "\u732b", "\u732b", "dog", "."],
    )
    rows = project.write("tagged", [{"tokens": words, "tags": ["B-A", "I-A", "O", "B-B", "B-A", "B-B", "O", "O"]}])
    keys = {
        "task": "token_classification",
        "model__name": model_folder("bert"),
        "data__train": rows,
        "data__eval": rows,
    }
    assert project.run(**keys, train__max_steps=60, train__lr=0.01).scores()["entity_f1"] == 1
    (project.folder / "lines.txt").write_text(text + "\n")
    [line], _ = label(project, "run/final", "lines.txt")
    found = [(entity["type"], entity["text"], entity["start"], entity["end"]) for entity in line["prediction"]]
    assert found == [
        ("A", "the cat", 2, 9),
        ("B", "\u00e9t\u00e9", 11, 14),
        ("A", "\u732b", 15, 16),
        ("B", "\u732b", 16, 17),
    ]


@pytest.mark.slow
def test_a_file_is_never_overwritten_unasked(project):
    arguments = [project.keys["model__name"], "eval.jsonl", "out.jsonl", "--eval.generate.max_new_tokens=2"]
    command(project, *arguments, code=-9, before=killed_in_the_second_window)
    assert "from another input, model" in command(project, *arguments, "--seed=1", code=1)
    command(project, *arguments)
    assert "--overwrite" in command(project, *arguments, code=1)
    command(project, *arguments, "--overwrite")
    assert "is the input" in command(project, arguments[0], "eval.jsonl", "eval.jsonl", "--overwrite", code=1)
    assert ".jsonl or .csv" in command(project, arguments[0], "eval.jsonl", "out.xlsx", code=1)
    assert len(lines_of(project.folder / "out.jsonl")) == len(lines_of(project.folder / "eval.jsonl")) == 11


OWN = """
from plainloop.tasks.causal_lm import CausalLM
open("imported", "w").close()

class Mine(CausalLM):
    pass

def shout(row):
    return None if row["kind"] == "a" else row | {"prompt": row["prompt"] + " the dog"}
"""


def test_a_folder_never_makes_us_import_code(project):
    project.module("own", OWN)
    source = {"path": "eval.jsonl", "map": "own.shout"}
    keys = {"data__eval": {"eval": source}, "eval__generate": {"always": True, "max_new_tokens": 3}}
    run = project.run(task="own.Mine", train__max_steps=1, **keys)
    (project.folder / "imported").unlink()
    assert "--task own.Mine" in command(project, "run/final", "eval.jsonl", "out.jsonl", code=1)
    settings = run.path / "final/plainloop_config.json"
    hostile = {"task": "recipes.grpo.GRPO", "task_options": {"reward": "own.shout"}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | hostile))
    assert "map: own.shout" in label(project, "run/final", "eval.jsonl")[1]
    assert not (project.folder / "imported").exists()

    lines, _ = label(project, "run/final", json.dumps(source), "--task=own.Mine", name="mapped.jsonl")
    assert [line["prediction"] for line in lines if line["kind"] != "a"] == run.texts()
    assert all("gave 0 rows" in line["error"] for line in lines if line["kind"] == "a")
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in project.eval_rows]


@pytest.mark.slow
@pytest.mark.soak
def test_through_the_launcher_with_a_released_folder(project):
    shutil.copytree(ROOT / "tests/format-1/classes/final", project.folder / "old")
    rows = project.write("rows", [{"text": row["prompt"]} for row in tiny.chat_rows(5)])
    output = Launch([str(ROOT / "predict.py"), "old", rows, "out.jsonl"], 2, folder=project.folder).wait()
    assert "Task: classification" in output and len(lines_of(project.folder / "out.jsonl")) == 5


@pytest.mark.soak
def test_soak_a_real_tagger_finds_what_its_pipeline_does(project, real_data):
    import transformers

    texts = [" ".join(row["tokens"]) for row in lines_of(real_data / "ner/eval.jsonl")[:40]]
    lines, _ = label(project, "dslim/bert-base-NER", [{"text": text} for text in texts])
    theirs = transformers.pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="first")(texts)
    wanted = [[(entity["entity_group"], entity["start"], entity["end"]) for entity in row] for row in theirs]
    assert [[(e["type"], e["start"], e["end"]) for e in line["prediction"]] for line in lines] == wanted != [[]] * 40


def interrupt_in(owner, name):
    setattr(owner, name, lambda *arguments, **options: signal.raise_signal(signal.SIGINT))


@pytest.mark.parametrize("place", [(predict.Accelerator, "__init__"), (predict.Accelerator, "end_training")])
def test_an_interrupt_before_or_after_the_rows_prints_no_traceback(project, place):
    files = [project.keys["data__eval"], "out.jsonl", "--eval.generate.max_new_tokens=1"]
    assert "Stopped." in command(
        project, project.keys["model__name"], *files, code=130, before=partial(interrupt_in, *place)
    )
