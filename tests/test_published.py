"""Pairs, questions, sums and clips in the shapes that people publish them in."""

import json
import runpy
import sys
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce

import numpy as np
import pytest
import tiny
import yaml
from harness import write_blocks
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from test_predict import lines_of
from test_tasks import write_clip

from metrics import Record
from metrics.lookup import find_metrics
from metrics.normalizers import number
from plainloop.arguments import load_config, parse_arguments
from plainloop.config import Config, Eval, RunConfig
from plainloop.data.audio import read_clip
from plainloop.data.pictures import read_picture
from plainloop.errors import UserError
from plainloop.validation import build, type_of_key
from plainloop.yaml_files import Dumper

ECHO = """
from plainloop.runners.decoding import Generated
from plainloop.tasks.causal_lm import CausalLM

class Echo(CausalLM):
    def generate(self, model, batch, scores):
        return [Generated(example.row["said"], False) for example in batch.examples]
"""
DPO = {"task": "recipes.dpo.Preference"}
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


@given(*[st.decimals(-(10**7), 10**7, places=3)] * 2, st.sampled_from(["{:,}", "{:f}0", "${:,}", "{:f}.", " {:012f} "]))
def test_numbers_are_equal_if_their_values_are(one, other, form):
    assert number(form.format(one)) == number(f"{one.normalize():f}")
    assert (number(f"{one:f}") == number(f"{other:f}")) == (one == other)
    assert Decimal(number(f"{one:,}")) == one and number("1,5") != number("15")


@pytest.fixture
def reported(real_data):
    return real_data.parent / "inputs/reported"


def judged(project, file, name="run", **keys):
    """The model's text is the row's `said`."""
    project.module("echo", ECHO)
    return project.evaluate(name, task="echo.Echo", data__eval=str(file), eval__metrics=["exact_match"], **keys)


def hits(run, name="eval"):
    return [line["counts"]["exact_match"]["sum"] for line in run.predictions(name)]


def test_right_answers_count_as_right(project, reported):
    pattern = r"#### (-?[\d,.]+)"
    run = judged(project, reported / "hash-pattern.jsonl", eval__answer_pattern=pattern)
    assert hits(run) == [1] and load_config(run.path / "config.yaml").eval.answer_pattern == pattern
    columns = {"completion": "answer", "references": "answer_aliases"}
    assert hits(judged(project, reported / "aliases.jsonl", "aliases", data__columns=columns)) == [1]
    keys = {"eval__answer_pattern": pattern, "eval__normalizer": "number"}
    assert hits(judged(project, reported / "number-forms.jsonl", "numbers", **keys)) == [1, 1, 1, 1, 0, 0]
    keys = {"eval__answer_pattern": r"\\boxed\{(.*?)\}"}
    first = judged(project, reported / "last-answer.jsonl", "first", **keys)
    last = judged(project, reported / "last-answer.jsonl", "last", **keys, eval__answer_match="last")
    assert hits(first) + hits(last) == [0, 1] and "eval.answer_match" in first.output and "Note" not in last.output


def test_number_accepts_each_chosen_solution_and_no_rejected_one(real_data):
    answers = {row["question"]: row["answer"] for row in lines_of(real_data / "gsm8k/eval.jsonl")}
    pairs = [row for split in ("train", "eval") for row in lines_of(real_data / f"pairs/{split}.jsonl")]
    pairs = [row for row in pairs if row["prompt"] in answers]
    config = RunConfig(eval=Eval(normalizer="number", answer_pattern=r"(?:####|A:) (.+)", answer_match="last"))
    count = find_metrics(["exact_match"], config)["exact_match"].count
    for role, wanted in (("chosen", 219), ("rejected", 0)):
        assert (
            sum(count(Record(prediction=row[role], reference=answers[row["prompt"]]))["sum"] for row in pairs) == wanted
        )


def test_the_gsm8k_and_latex_examples_in_the_docs_give_known_scores(project):
    write_blocks("docs/evaluation.md", project.folder)
    said = {"1,250": "#### 1250", "27": "#### 3, no: #### 27.0", "-5": "#### 5", "2.5": "#### 25", "8": "It is 8"}
    rows = [{"question": "a", "answer": f"So.\n#### {answer}", "said": text} for answer, text in said.items()]
    run = judged(project, project.write("sums", rows), config="gsm8k.yaml")
    assert hits(run) == [1, 1, 0, 0, 0] and run.scores()["exact_match"] == 0.4
    said = [r"So \boxed{0.5}", r"So \boxed{\frac{2}{4}}", r"So \boxed{\frac{1}{3}}"]
    rows = project.write("latex", [{"prompt": "a", "completion": r"$\frac{1}{2}$", "said": text} for text in said])
    run = project.evaluate("latex", task="echo.Echo", data__eval=rows, eval__metrics=["latex.same_maths"])
    assert [line["counts"]["same_maths"]["sum"] for line in run.predictions()] == [1, 1, 0]


def shown(project, file, training=True, **keys):
    """Each example as --check shows it, and the set's notes."""
    sets = {"data__train": file, "data__eval": {}} if training else {"data__train": None, "data__eval": {"eval": file}}
    task, data, evaluated = project.load(**json.loads(json.dumps(sets, default=str)), **keys)
    data = data or evaluated["eval"]
    return [task.show(example) for example in data], " ".join(data.summary.notes), list(data)


def test_the_right_turn_is_the_target(project, reported):
    [text], *_ = shown(project, reported / "open-chat.jsonl", data__columns={"completion": "answer"})
    assert text.count("[[") == 1 and "cold<|im_end|>" in text and text.endswith("[[short<|im_end|>]]")
    [text], _, [asked] = shown(project, reported / "open-chat.jsonl", False, data__columns={"references": "accepted"})
    assert asked.references == ["short", "small"] and "And of tall?" in tiny.make_tokenizer().decode(asked.prompt)
    template = "### {% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    assert shown(project, reported / "hash-pattern.jsonl", model__chat_template=template)[0][0].startswith("### Eggs")
    _, notes, _ = shown(project, reported / "templated.jsonl", **DPO)
    assert "is templated again" in notes and "ends its turn there" in notes


def pair(prompt, chosen, rejected):
    turns = [f"<|im_start|>{('user', 'assistant')[n % 2]}\n{text}<|im_end|>\n" for n, text in enumerate(prompt)]
    return "\n\n".join(f"{''.join(turns)}<|im_start|>assistant\n[[{text}<|im_end|>]]" for text in (chosen, rejected))


POTATO = ["I want to bake a potato.", "Use a hot oven.", "How long for?"]
SNOW = "Snow is[[ cold.<|endoftext|>]]\n\nSnow is[[ warm.<|endoftext|>]]"


@pytest.mark.parametrize(
    ("name", "columns", "wanted"),
    [
        ("pairs-from-pandas.csv", {}, [pair(["Name a bird"], "A wren.", "A newt.")]),
        ("pair-full-messages.jsonl", {}, [pair(["A prime over 10?"], "13", "15")]),
        ("pair-last-question.jsonl", {"messages": "history_chat"}, [pair(POTATO, "About an hour.", "A minute.")]),
        ("transcripts.jsonl", {}, [pair(["Which way does a screw tighten?"], "Clockwise.", "Upwards."), SNOW]),
        ("alpaca-pairs.json", {}, [pair(["Put it in the past tense.\n\nShe sings."], "She sang.", "She singed.")]),
    ],
)
def test_pairs_as_published(project, reported, name, columns, wanted):
    assert shown(project, reported / name, data__columns=columns, **DPO)[0] == wanted


def test_pairs_that_teach_nothing_get_a_note(project, reported):
    _, notes, _ = shown(project, reported / "pairs-degenerate.jsonl", **DPO)
    assert "are equal" in notes and "different prompts" in notes


def test_a_table_that_datasets_wrote_holds_messages_too(project):
    import datasets

    chats = {
        role: [{"role": "user", "content": "a"}, {"role": "assistant", "content": role}]
        for role in ("chosen", "rejected")
    }
    datasets.Dataset.from_list([chats]).to_csv(file := project.folder / "pairs.csv")
    assert shown(project, file, **DPO)[0] == [pair(["a"], "chosen", "rejected")]


def test_questions_as_published(project, reported):
    assert shown(project, reported / "choice-own-numbers.jsonl", False)[2][0].reference == "gills"
    columns = {"prompt": "question.stem", "choices": "question.choices", "label": "answerKey"}
    assert shown(project, reported / "choice-objects.jsonl", False, data__columns=columns)[2][0].reference == "honey"
    for keys in ({}, {"data__bad_rows": "skip"}, {"data__bad_rows": "skip", "data__streaming": True}):
        with pytest.raises(UserError, match="seem to count from 1") as error:
            shown(project, reported / "choice-from-one.jsonl", False, **keys)
        assert "skip" not in str(error.value)


def test_one_bad_label_among_those_from_0_can_still_be_skipped(project, model_folder):
    rows = project.write("rows", [{"prompt": "a", "choices": ["cat", "dog"], "label": n} for n in (2, 1, 0)])
    assert [example.reference for example in shown(project, rows, False, data__bad_rows="skip")[2]] == ["dog", "cat"]
    rows = project.write("classes", [{"text": "a", "label": n} for n in (1, 2)])
    with pytest.raises(UserError, match="seem to count from 1"):
        shown(project, rows, task="classification", model__name=model_folder("bert"), model__labels=["x", "y"])


def test_a_label_may_mark_each_choice_and_a_question_in_training_is_noticed(project):
    rows = [{"prompt": f"the cat {n}", "choices": ["sat", "ran", "a"], "label": [0, 1, 0]} for n in range(3)]
    files = {"data__train": project.write("some", rows[:2]), "data__eval": project.write("all", rows)}
    run = project.run(**files)
    assert [line["reference"] for line in run.predictions()] == ["ran"] * 3
    assert json.loads((run.path / "run.json").read_text())["rows_in_train"] == {"eval": 2}
    project.write("all", [rows[0] | {"label": [1, 1, 0]}])
    assert "a 1 for the one right choice" in project.refusal("two", **files)


@pytest.mark.parametrize(
    ("task", "columns", "more", "note"),
    [
        ("recipes.embedding.Embedding", {"query": "prompt", "positive": "a"}, "negative", "{negatives: negative}"),
        ("recipes.dpo.Preference", {"chosen": "a", "rejected": "b"}, "labels", "which answer won"),
    ],
)
def test_a_column_of_negatives_or_of_winners_is_not_passed_over(project, model_folder, task, columns, more, note):
    file = project.write("rows", [{"prompt": "the cat", "a": "sat", "b": "ran", more: "0"}])
    keys = {"task": task, "data__columns": columns, "data__train": file, "data__eval": file}
    keys |= {"model__name": model_folder("distilbert")} if "embedding" in task else {}
    assert note in project.run(extra=["--check"], **keys).output


def test_clips_as_published(project, reported):
    project.keys |= {"task": "speech", "model__name": "openai/whisper-tiny"}
    texts, *_ = shown(project, reported / "speech/languages.jsonl")
    assert "<|de|>" in texts[0] and "<|it|>" in texts[1]
    *_, examples = shown(project, reported / "speech/segments.jsonl", data__columns={"audio": "audio_filepath"})
    whole, parts = (
        read_clip(str(reported / "speech/two.flac"), 8000),
        [read_clip(e.inputs["audio"], 8000) for e in examples],
    )
    assert [len(part) for part in parts] == pytest.approx([1.445 * 8000, 1.609 * 8000], abs=8)
    assert np.array_equal(np.concatenate(parts)[:24_000], whole[:24_000])
    [text], notes, [stamped] = shown(project, reported / "speech/timestamps.jsonl", False)
    assert "timestamps are removed" in notes and stamped.reference == "My fan is broken."
    assert text.endswith("[[ My fan is broken.<|endoftext|>]]") and max(stamped.inputs["decoder_ids"]) < 50364
    with pytest.raises(UserError, match="over the model's 30 s") as error:
        shown(project, reported / "speech/long.jsonl")
    assert "max_length" not in str(error.value)


def test_each_row_is_decoded_in_its_own_language(project, reported):
    keys = {"task": "speech", "model__name": "openai/whisper-tiny", "eval__generate__max_new_tokens": 6, "threads": 2}
    run = project.evaluate(data__eval=str(reported / "speech/languages.jsonl"), **keys)
    alone = {"eval": {"path": project.write("one", [{"audio": "one.flac"}]), "media": str(reported / "speech")}}
    wanted = [
        project.evaluate(code, data__eval=alone, model__language=code, **keys).texts()[0] for code in ("de", "it")
    ]
    assert run.texts() == wanted and wanted[0] != wanted[1]


def test_a_duration_that_only_describes_its_file_cuts_nothing(project, model_folder):
    clip = write_clip(project.folder / "a.wav", 1.004, 200)
    rows = project.write("rows", [{"audio": clip, "text": "a", "duration": d} for d in (1.0, 1004, 0.5)])
    *_, examples = shown(project, rows, task="speech", model__name=model_folder("whisper"))
    assert [len(read_clip(example.inputs["audio"], 1000)) for example in examples] == [1004, 1004, 500]


def test_pictures_as_published(project, reported, model_folder):
    [text], notes, [captioned] = shown(
        project, reported / "imagefolder", task="multimodal", model__name=model_folder("llava")
    )
    assert captioned.inputs["image"].endswith("0001.png") and "[[a plain orange square" in text
    assert "'file_name' is not used" in shown(project, reported / "imagefolder")[1] and "file_name" not in notes
    assert np.asarray(read_picture(str(reported / "scan/ramp12.png"))).max() > 240


def test_a_16_bit_picture_keeps_its_range(tmp_path):
    for top in (255, 4095, 65535):
        Image.fromarray(np.array([[0, top // 2, top]], np.uint16)).save(file := tmp_path / "a.png")
        assert np.asarray(read_picture(str(file)))[0, :, 0].tolist() == [0, 127, 255]


def test_the_reported_adapter_and_teacher_load(project, reported, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", project.keys["model__name"], str(project.folder / "made")])
    runpy.run_path(str(reported / "make_models.py"))
    adapter, whole = (project.evaluate(name, model__name=f"made/{name}").scores() for name in ("adapter", "teacher"))
    assert adapter["loss"] == pytest.approx(whole["loss"], abs=1e-5)
    distilled = project.evaluate(task="recipes.distill.Distill", task_options={"teacher": "made/teacher"})
    assert distilled.scores()["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", [{"use_dora": True}, {"use_rslora": True}, {"modules_to_save": ["lm_head", "norm"]}])
def test_pefts_other_settings_are_passed_on_and_saved(project, kwargs):
    project.keys |= {"model__lora": {"r": 2, "merge": True, "kwargs": kwargs}, "train__max_steps": 2}
    run, sharded = project.run(), project.run("sharded", 2, train__shard=True)
    assert sharded.losses() == pytest.approx(run.losses(), abs=1e-4)
    assert kwargs.items() <= json.loads((run.path / "final/adapter_config.json").read_text()).items()
    for name in ("final", "merged", "checkpoints/step-000002"):
        again = project.evaluate(name[:5], model__name=str(run.path / name), model__lora=None)
        assert again.scores()["loss"] == pytest.approx(run.scores()["loss"], abs=1e-4)
    assert "Did you mean 'use_dora'" in project.refusal("odd", model__lora={"kwargs": {"use_dorra": True}})
