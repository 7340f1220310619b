"""The files beside the real data, in the shapes that people save and publish. Their READMEs give the right results."""

import json
import re

import pytest
import tiny
import transformers as tf
from harness import write_blocks
from tiny import TOOLS

from plainloop.errors import UserError

ANSWERS = ["NA", "null", "007", "1.50", None, "2024-03-01"]
WITH_TOOLS = {"model__chat_template": TOOLS.replace("tool.function.name", "tool.function | tojson")}


@pytest.fixture
def load(project, real_data, model_folder):
    """The task and the set, for one file as the evaluation set."""

    def load(name, task="causal_lm", source=None, **keys):
        path = next((real_data.parent / "inputs").rglob(name))
        kind = {"causal_lm": "llama", "seq2seq": "t5"}.get(task, "bert")
        keys = {"task": task, "model__name": model_folder(kind), "data__train": None} | keys
        task, _, sets = project.load(data__eval={"eval": {"path": str(path)} | (source or {})}, **keys)
        return task, sets["eval"]

    return load


def shown(task, data):
    return [task.show(example) for example in data]


def references(_, data):
    return [example.reference for example in data]


def notes(_, data):
    return " ".join(data.summary.notes)


@pytest.mark.parametrize(
    "name",
    "windows.jsonl plain.csv semicolons.csv title.csv alpaca.json sharegpt.jsonl parts.jsonl sheet.xlsx".split(),  # noqa: SIM905
)
def test_the_same_six_rows(load, name):
    assert shown(*load(name)) == shown(*load("clean.jsonl"))
    assert [None if "\n" in text else text for text in references(*load(name))] == ANSWERS


@pytest.mark.parametrize(("name", "encoding"), [("windows-1252.csv", "cp1252"), ("utf-16.tsv", "utf-16")])
def test_other_encodings(load, name, encoding):
    with pytest.raises(UserError, match=r"encoding is not utf-8.*data\.encoding"):
        load(name)
    assert shown(*load(name, data__encoding=encoding)) == shown(*load("clean.jsonl"))


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("cut-off.jsonl", "causal_lm", "cut-off.jsonl, line 6"),
        ("null-answer.jsonl", "causal_lm", "null-answer.jsonl, line 2: 'completion'"),
        ("other-columns.jsonl", "causal_lm", r"columns found are: \w+, \w+.*data.columns: \{prompt"),
        ("numbered-tags.jsonl", "token_classification", "entity_f1 needs the tags' names"),
        ("scores.jsonl", "classification", "regression"),
        ("no-header.tsv", "classification", r"no header line.*header: \["),
        ("spilt-row.csv", "classification", r"(?s)line 3: the row has.*data\.bad_rows"),
        ("preference.jsonl", "causal_lm", "line 1: the row is a preference pair.*dpo"),
        ("nested.json", "seq2seq", "`map`"),
    ],
)
def test_a_refusal_names_the_cause(load, name, task, message):
    with pytest.raises(UserError, match=message):
        load(name, task, **{"model__labels": ["ok", "ad"]} if name == "spilt-row.csv" else {})


def test_a_number_as_an_answer_and_a_long_row(load, model_folder):
    assert references(*load("mixed-types.jsonl"))[0] == "42"
    keys = {"model__name": model_folder("llama", max_position_embeddings=512), "model__max_length": 512}
    _, data = load("long-prompt.jsonl", data__too_long="drop", **keys)
    assert (len(data), data.summary.lost["dropped"]) == (6, 1)
    assert load("long-prompt.jsonl", data__too_long="truncate", **keys)[1].summary.lost["truncated"] == 1
    with pytest.raises(UserError, match="line 7"):
        load("long-prompt.jsonl", data__too_long="error", **keys)


def head(folder, base, labels):
    tf.AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(labels))).save_pretrained(
        folder
    )
    tiny.make_tokenizer().save_pretrained(folder)
    return {"model__name": str(folder)}


def test_class_names_are_matched_by_name(load, model_folder, tmp_path):
    task, data = load("class-names.parquet", "classification")
    wanted = [None if e.row["label"] == -1 else ["cold", "fine", "late"][e.row["label"]] for e in data]
    assert task.labels == ["cold", "fine", "late"] and references(task, data) == wanted and wanted.count(None) == 1
    keys = head(tmp_path / "a", model_folder("bert"), ["LATE", "COLD", "FINE"])
    assert references(*load("class-names.parquet", "classification", **keys)) == [n and n.upper() for n in wanted]
    keys = head(tmp_path / "b", model_folder("bert"), ["LABEL_0", "LABEL_1", "LABEL_2"])
    assert "0 = cold, 1 = fine" in notes(*load("class-names.parquet", "classification", **keys))


def test_numbers_without_names(load, model_folder, tmp_path):
    source, keys = {"header": ["id", "label", "mark", "text"]}, head(tmp_path, model_folder("bert"), ["bad", "good"])
    assert references(*load("no-header.tsv", "classification", source)) == ["1", "0", "1"]
    assert "0 = bad, 1 = good" in notes(*load("no-header.tsv", "classification", source, **keys))
    keys["model__labels"] = ["good", "bad"]
    assert references(*load("no-header.tsv", "classification", source, **keys)) == ["bad", "good", "bad"]


def test_tags(load):
    task, data = load("tag-names.parquet", "token_classification")
    assert task.labels == ["O", "B-LOC", "I-LOC"] and str(references(task, data)).count("B-LOC") == 1
    task, data = load("numbered-tags.jsonl", "token_classification", model__labels=task.labels)
    assert references(task, data) == [["O", "O", "B-LOC", "I-LOC"], ["O", "O"]]
    sentence = {"tokens": ["boats", "leave", "Northquay"], "tags": ["O", "O", "B-LOC"]}
    rows = [example.row for example in load("tags.conll", "token_classification")[1]]
    assert rows == [sentence, {"tokens": ["it", "rains"], "tags": ["O", "O"]}]
    task, data = load("pandas-lists.csv", "token_classification")
    assert shown(task, data) == shown(*load("tags.conll", "token_classification"))[:1]


def test_flags_for_each_class(load):
    task, data = load("multi-hot.jsonl", "classification")
    assert task.labels == ["0", "1", "2"] and references(task, data) == [["0"], ["0", "2"], ["1"]]


def test_tables(load):
    rows = [example.row for example in load("stray-quotes.tsv", "classification")[1]]
    assert (rows[0]["text"], rows[1]["text_pair"], len(rows)) == ('"Not today," said the keeper.', '" It stayed .', 2)
    assert references(*load("spaces.csv")) == ["Blue", "On the shelf, at the back"]
    _, data = load("spilt-row.csv", "classification", data__bad_rows="skip")
    assert (len(data), data.summary.lost["bad"]) == (2, 1)


def test_chats(load):
    [text] = shown(*load("alpaca-history.jsonl"))
    assert re.findall(r"\n(?:\[\[)?([^<\n]+)<", text) == [
        *("Be brief.", "What colour is the jar?", "Blue.", "And the lid?", "Green.")
    ]
    assert shown(*load("value-parts.jsonl"))[0].endswith(
        "Jar colour?<|im_end|>\n<|im_start|>assistant\n[[Blue.<|im_end|>]]"
    )
    assert not re.search("null|None", "".join(shown(*load("two-tools.parquet", **WITH_TOOLS))))


@pytest.mark.parametrize("name", ["function-call.jsonl", "sharegpt-call.jsonl"])
def test_older_calls_are_trained_as_tool_calls_are(load, project, name):
    task, data = load(name, **WITH_TOOLS)
    [row] = [example.row for example in data]
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "quay"}}}
    messages = [{"role": "user", "content": "Tide at the quay?"}, {"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": '{"metres": 2}'}, {"role": "assistant", "content": "Two metres."}]
    tools = [{"type": "function", "function": tool} for tool in row.get("functions") or json.loads(row["tools"])]
    today = {"messages": messages[: 2 if "functions" in row else 4], "tools": tools}
    assert shown(task, data) == shown(*project.load(data__train=project.write("today", [today]), **WITH_TOOLS)[:2])


def test_columns_that_go_unused(load):
    assert "'label' is not used. It is false" in notes(*load("preference.jsonl", data__bad_rows="skip"))
    assert re.search("'images' is not used.*multimodal", notes(*load("images-column.jsonl")))
    assert not notes(*load("clean.jsonl"))


def questions(article):
    for paragraph in article["paragraphs"]:
        for asked in paragraph["qas"]:
            yield {"source": f"{asked['question']} {paragraph['context']}", "target": asked["answers"][0]["text"]}


def test_nested_rows(load):
    columns = {"source": "translation.en", "target": "translation.de"}
    assert shown(*load("translation.jsonl", "seq2seq", {"columns": columns})) == [
        "The tide is low. -> <|endoftext|>[[Es ist Ebbe.]]"
    ]
    assert references(*load("nested.json", "seq2seq", {"map": "test_inputs.questions"})) == ["at six"]


@pytest.mark.soak
def test_the_map_in_the_docs(project, real_data):
    write_blocks("docs/data.md", project.folder)
    source = {"path": str(real_data.parent / "inputs/published/nested.json"), "map": "my_shapes.questions"}
    assert project.evaluate(data__eval={"eval": source}).predictions()[0]["reference"] == "at six"


def test_unknown_tokens(load):
    keys = {"model__name": "google/flan-t5-small"}
    assert "model.add_tokens" in notes(*load("unknown-tokens.jsonl", "seq2seq", **keys))
    assert not notes(*load("unknown-tokens.jsonl", "seq2seq", model__add_tokens=["{", "}"], **keys))
