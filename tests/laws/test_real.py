"""Real models on real data. PLAINLOOP_PROCESSES=1,2,3 tries more process counts than the usual one."""

import os
from itertools import islice

import gpus
import jiwer
import plain
import pytest
import torch
import transformers as tf
from harness import ROOT
from rouge_score.rouge_scorer import RougeScorer

from plainloop.storage.files import read_json_lines
from samples.make_samples import tiny_audio_chat

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
each_process_count = pytest.mark.parametrize(
    "processes", list(map(int, os.environ.get("PLAINLOOP_PROCESSES", "3").split(",")))
)
ANSWERS = ["NA", "null", "007", "1.50"]


@pytest.fixture
def real(project, real_data):
    project.seconds = 900
    project.keys = {"model__name": CHAT, "model__max_length": 512, "data__too_long": "drop", "report": False}
    project.keys["threads"] = 1  # Other tests run beside these.
    return project


def first_rows(file, count):
    return list(islice(read_json_lines(file), count))


@each_process_count
@pytest.mark.soak
def test_dolly_scores(real, real_data, processes):
    file = real.write("eval", first_rows(real_data / "dolly/eval.jsonl", 100))
    scores = real.evaluate(processes=processes, data__eval=file, eval__max_batch_tokens=700 * processes).scores()
    assert (scores["examples"], scores["tokens"], scores["dropped"]) == (94, 6290, 6)
    assert scores["loss"] == pytest.approx(2.412511, abs=3e-5) and scores["token_accuracy"] == 3217 / 6290


@pytest.mark.soak
def test_fine_tuning_lowers_the_loss_and_plain_transformers_agrees(real, real_data):
    rows = [row for row in first_rows(real_data / "dolly/eval.jsonl", 20) if len(str(row)) < 800]
    real.keys |= {"data__train": str(real_data / "dolly/train.jsonl"), "data__eval": real.write("eval", rows)}
    run = real.run(processes=2, train__max_steps=3, train__batch_size=4, train__lr=5e-5)
    before, after = (line["loss"] for line in run.lines("eval"))
    with torch.no_grad():
        assert after == pytest.approx(plain.loss(*plain.load(run.path / "final"), rows).item(), abs=1e-4)
    assert after < before


@each_process_count
@pytest.mark.soak
def test_dolly_texts_and_categories_are_those_of_one_row_at_a_time(real, real_data, processes):
    rows = first_rows(real_data / "dolly/eval.jsonl", 32)
    real.keys |= {"data__eval": real.write("eval", rows), "eval__metrics": ["rouge"], "eval__group_by": ["category"]}
    run = real.evaluate(processes=processes, model__max_length=2048, eval__generate__max_new_tokens=16)
    model, tokenizer = plain.load(CHAT)
    texts = [plain.generate(model, tokenizer, row, 16) for row in rows]
    assert run.texts() == texts
    for category in sorted({row["category"] for row in rows})[::3]:
        own = [row for row in rows if row["category"] == category]
        alone = real.evaluate(
            category, data__eval=real.write(category, own), model__max_length=2048, eval__generate__max_new_tokens=16
        )
        for key in ("loss", "rouge1", "rouge2", "rougeL"):
            assert run.scores(category=category)[key] == pytest.approx(alone.scores()[key], abs=1e-5)


@each_process_count
@pytest.mark.soak
def test_whisper_word_error_rate_by_speaker(real, real_data, processes):
    real.keys |= {"task": "speech", "model__name": "openai/whisper-tiny", "model__max_length": None}
    real.keys |= {"eval__normalizer": "whisper_english", "eval__generate__max_new_tokens": 128}
    run = real.evaluate(
        processes=processes, data__eval=str(real_data / "speech/eval.jsonl"), eval__group_by=["speaker"]
    )
    assert run.scores()["wer"] == 99 / 763
    normalize, lines = tf.WhisperTokenizer.from_pretrained("openai/whisper-tiny").normalize, run.predictions()
    for speaker in {line["group"]["speaker"] for line in lines}:
        own = [line for line in lines if line["group"]["speaker"] == speaker]
        expected = jiwer.wer(*([normalize(line[key]) for line in own] for key in ("reference", "prediction")))
        assert run.scores(speaker=speaker)["wer"] == pytest.approx(expected)


@each_process_count
@pytest.mark.soak
def test_entity_f1(real, real_data, processes):
    real.keys |= {"task": "token_classification", "model__name": "dslim/bert-base-NER"}
    run = real.evaluate(processes=processes, data__eval=str(real_data / "ner/eval.jsonl"))
    assert run.scores()["entity_f1"] == pytest.approx(0.611961, abs=1e-6)


@each_process_count
def test_a_mixed_set_of_speech_and_text(real, real_data, processes):
    tiny_audio_chat(real.folder / "model", tf.AutoTokenizer.from_pretrained(CHAT), seconds=30)
    clips = [
        {"audio": str(real_data / "speech" / row["audio"]), "prompt": "Transcribe.", "completion": row["text"]}
        for row in first_rows(real_data / "speech/eval.jsonl", 7)
    ]
    real.keys |= {"task": "multimodal", "model__name": str(real.folder / "model"), "model__max_length": 2048}
    real.keys |= {"eval__metrics_for": {"modality=audio": ["wer"], "modality=text": ["rouge"]}}
    file = real.write("eval", clips + first_rows(real_data / "dolly/eval.jsonl", 7))
    run = real.evaluate(processes=processes, data__eval=file, eval__generate__max_new_tokens=8)
    audio, text, lines = run.scores(modality="audio"), run.scores(modality="text"), run.predictions()
    spoken = [[" ".join(line[key].split()) for line in lines[:7]] for key in ("reference", "prediction")]
    rouge = [RougeScorer(["rouge1"]).score(line["reference"], line["prediction"])["rouge1"] for line in lines[7:]]
    assert audio["wer"] == pytest.approx(jiwer.wer(*spoken)) and "rouge1" not in audio
    assert text["rouge1"] == pytest.approx(sum(score.fmeasure for score in rouge) / 7) and "wer" not in text
    total = sum(part["loss"] * part["tokens"] for part in (audio, text))
    assert run.scores()["loss"] == pytest.approx(total / run.scores()["tokens"])


@pytest.fixture
def inputs(project, real_data, model_folder):
    """The folder of awkward files beside the data, and a tiny model to read them with."""
    project.keys["model__name"] = model_folder("llama", max_position_embeddings=512)
    return lambda name: str(real_data.parent / "inputs" / name)


def test_every_way_of_saving_six_rows_gives_the_same_loss(project, inputs):
    files = "clean.jsonl windows.jsonl plain.csv semicolons.csv title.csv alpaca.json sharegpt.jsonl parts.jsonl"
    sets = {name: inputs(name) for name in [*files.split(), "mixed-types.jsonl"]}
    for name, encoding in (("windows-1252.csv", "cp1252"), ("utf-16.tsv", "utf-16")):
        assert "data.encoding" in project.refusal(data__eval=inputs(name))
        sets[name] = {"path": inputs(name), "encoding": encoding}
    run = project.evaluate(data__eval=sets)
    answers = {name: [line["reference"] for line in run.predictions(name)] for name in sets}
    losses = {line["set"]: line["loss"] for line in run.lines()}
    assert len(mixed := answers.pop("mixed-types.jsonl")) == 2 and mixed[0] == "42"
    assert answers["clean.jsonl"][:4] == ANSWERS and answers["clean.jsonl"][5:] == ["2024-03-01"]
    for name, found in answers.items():
        assert (found, losses[name]) == (answers["clean.jsonl"], losses["clean.jsonl"]), name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cut-off.jsonl", ["line 6"]),
        ("null-answer.jsonl", ["line 2", "completion"]),
        ("other-columns.jsonl", ["The columns found are", "data.columns"]),
        ("long-prompt.jsonl", ["line 7"]),
    ],
)
def test_a_bad_file_is_named(project, inputs, name, words):
    message = project.refusal(data__eval=inputs(name), data__too_long="error")
    assert all(word in message for word in [name, *words])


def test_a_long_prompt_is_counted(project, inputs):
    dropped, truncated = (
        project.evaluate(way, data__eval=inputs("long-prompt.jsonl"), data__too_long=way).scores()
        for way in ("drop", "truncate")
    )
    assert (dropped["examples"], dropped["dropped"]) == (6, 1)
    assert truncated["truncated"] == 1 and truncated["loss"] == pytest.approx(dropped["loss"])


@pytest.mark.soak
def test_the_demo_runs_to_its_report_on_the_stand_in_offline(real):
    real.keys = {"config": str(ROOT / "configs/causal_lm.yaml"), "train__max_steps": 2, "train__batch_size": 4}
    real.keys |= {"data__train": str(ROOT / "samples/tickets/train.jsonl")}
    real.keys |= {"data__eval": real.write("eval", first_rows(ROOT / "samples/tickets/eval.jsonl", 6)), "threads": 2}
    # In bf16 too, as that rounds away part of a pretrained model's first update. This run also caches the model.
    cpu = real.run("cpu", report=False, precision="bf16", data__eval={})
    gpu = real.run("gpu", before=gpus.enter)
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=gpus.HALF_BOUND)
    assert "Note: Llama" not in gpu.output and (gpu.path / "report.html").exists()
