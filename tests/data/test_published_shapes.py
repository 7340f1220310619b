"""Pairs, questions, sums and clips in the shapes that people publish them in."""

import json

import numpy as np
import pytest
import tiny
from PIL import Image
from task_rows import write_clip

from plainloop.data.audio import read_clip
from plainloop.data.pictures import read_picture
from plainloop.errors import UserError

DPO = {"task": "recipes.dpo.Preference"}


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
        (
            "recipes.embedding.Embedding",
            {"query": "prompt", "positive": "a"},
            "negative",
            "\n<|im_start|>0<|im_end|>",
        ),
        ("recipes.dpo.Preference", {"chosen": "a", "rejected": "b"}, "labels", "which answer won"),
    ],
)
def test_a_column_of_negatives_or_of_winners_is_not_passed_over(project, model_folder, task, columns, more, note):
    file = project.write("rows", [{"prompt": "the cat", "a": "sat", "b": "ran", more: "0"}])
    keys = {"task": task, "data__columns": columns, "data__train": file, "data__eval": file}
    keys |= {"model__name": model_folder("distilbert")} if "embedding" in task else {}
    assert note in project.run(extra=["--check"], **keys).output


@pytest.mark.soak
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


@pytest.mark.soak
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
