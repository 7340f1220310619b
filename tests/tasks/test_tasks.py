"""The other tasks, each against transformers on one row at a time."""

import random

import numpy as np
import plain
import pytest
import soundfile
import tiny
import torch
import transformers as tf
from harness import ROOT
from seqeval.metrics import f1_score as seqeval_f1
from sklearn.metrics import f1_score
from task_rows import use_for_both, write_clip

from plainloop.data.audio import read_clip


def run_on_one_and_three(project):
    one, three = project.run("one"), project.run("three", 3, train__max_batch_tokens=1, eval__max_batch_tokens=1)
    assert one.losses() == pytest.approx(three.losses(), abs=1e-4) and one.texts() == three.texts()
    assert one.scores()["loss"] == pytest.approx(three.scores()["loss"], abs=1e-4)
    assert one.scores()["loss"] < one.lines("eval")[0]["loss"]
    return one


def mean_loss(outputs_and_counts):
    pairs = list(outputs_and_counts)
    return pytest.approx(sum(out.loss.item() * n for out, n in pairs) / sum(n for _, n in pairs), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.in_ci("2-t5")
def test_seq2seq(project, model_folder, kind, beams):
    rows = [{"source": row["prompt"], "target": row["completion"]} for row in project.eval_rows]
    use_for_both(project, rows, task="seq2seq", model__name=model_folder(kind), eval__metrics=["rouge"])
    project.keys |= {"eval__generate__max_new_tokens": 6, "eval__generate__num_beams": beams}
    run = run_on_one_and_three(project)
    assert "does not reproduce" not in run.output
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForSeq2SeqLM)
    inputs = [tokenizer(row["source"], text_target=row["target"], return_tensors="pt") for row in rows]
    assert run.scores()["loss"] == mean_loss((model(**row), row["labels"].numel()) for row in inputs)
    outputs = [model.generate(row["input_ids"], max_new_tokens=6, num_beams=beams)[0] for row in inputs]
    assert run.texts() == tokenizer.batch_decode(outputs, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "labels"), [("bert", ["no", "yes", "NA"]), ("bert", [10, 2, 0]), ("llama", "ab")])
@pytest.mark.in_ci("bert-labels1")
def test_classification_of_pairs(project, model_folder, kind, labels):
    rows = [
        {"text": row["prompt"], "text_pair": row["completion"], "label": labels[n % len(labels)]}
        for n, row in enumerate(project.train_rows)
    ]
    use_for_both(project, rows, task="classification", model__name=model_folder(kind), train__epochs=4)
    run = run_on_one_and_three(project)
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForSequenceClassification)
    assert list(model.config.id2label.values()) == list(map(str, sorted(labels)))
    true = [model.config.label2id[str(row["label"])] for row in rows]
    outputs = [
        model(**tokenizer(row["text"], row["text_pair"], return_tensors="pt"), labels=torch.tensor([label]))
        for row, label in zip(rows, true, strict=True)
    ]
    assert run.scores()["loss"] == mean_loss((output, 1) for output in outputs)
    predicted = [output.logits.argmax().item() for output in outputs]
    assert run.scores()["f1"] == pytest.approx(f1_score(true, predicted, average="macro"))


def test_a_model_with_a_head_keeps_its_label_order(project, model_folder):
    use_for_both(project, project.train_rows, task="classification", data__columns={"text": "prompt", "label": "kind"})
    first = project.run(model__name=model_folder("bert"), model__labels=["c", "a", "b"])
    again = project.evaluate("again", model__name=str(first.path / "final"))
    assert again.scores()["loss"] == pytest.approx(first.scores()["loss"])
    project.write("eval", [{"prompt": "a cat", "kind": "d"}])
    message = project.refusal("new", model__name=str(first.path / "final"))
    assert "eval.jsonl, line 1: the label 'd' is not one of c, a, b" in message


def test_stray_spaces_and_decomposed_accents_make_no_new_label_or_group(project, model_folder):
    rows = [{"text": "a cat", "label": label} for label in ("caf\u00e9", " caf\u00e9 ", "cafe\u0301", "tea")]
    use_for_both(project, rows, task="classification", model__name=model_folder("bert"), eval__group_by=["label"])
    run = project.run(eval__metrics=["accuracy"], eval__metrics_for={"label=cafe\u0301": ["f1"]})
    assert tf.AutoConfig.from_pretrained(run.path / "final").id2label == {0: "caf\u00e9", 1: "tea"}
    group = run.scores(label="caf\u00e9")
    assert group["examples"] == 3 and "f1" in group and "f1" not in run.scores(label="tea")


def test_multi_label_classification(project, model_folder):
    names = ["cat", "dog", "red"]
    rows = [{"text": r["prompt"], "label": [n for n in names if n in r["prompt"]]} for r in project.train_rows]
    use_for_both(project, rows, task="classification", model__name=model_folder("bert"), train__epochs=4)
    run = run_on_one_and_three(project)
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForSequenceClassification)
    true = torch.tensor([[float(name in row["label"]) for name in names] for row in rows])
    outputs = [model(**tokenizer(r["text"], return_tensors="pt"), labels=true[n, None]) for n, r in enumerate(rows)]
    assert run.scores()["loss"] == mean_loss((output, 1) for output in outputs)
    predicted = torch.cat([output.logits > 0 for output in outputs])
    assert run.scores()["f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    assert "train.label_smoothing is for one label" in project.refusal("smooth", train__label_smoothing=0.1)


def test_token_classification_tags_first_sub_words(project, model_folder):
    generator, tags = random.Random(0), {"cats": "B-PET", "dogs": "I-PET", "homes": "B-LOC", "ran": "O"}
    rows = [{"tokens": generator.choices(list(tags), k=generator.randint(1, 7))} for _ in range(14)]
    rows = [row | {"tags": [tags[word] for word in row["tokens"]]} for row in rows]
    use_for_both(project, rows, task="token_classification", model__name=model_folder("bert"))
    run = run_on_one_and_three(project)
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForTokenClassification)
    predicted = []
    for row in rows:
        inputs = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        chosen = model(**inputs).logits[0].argmax(-1).tolist()
        predicted.append([model.config.id2label[chosen[inputs.word_ids().index(n)]] for n in range(len(row["tags"]))])
    assert run.texts() == predicted and run.scores()["tokens"] == sum(map(len, predicted))
    assert run.scores()["entity_f1"] == pytest.approx(seqeval_f1([row["tags"] for row in rows], predicted))


@pytest.fixture
def speech(project, model_folder):
    clips = [write_clip(project.folder / f"{n}.wav", 0.3 + n / 5, 200 * n + 200) for n in range(7)]
    rows = [{"audio": clip, "text": row["completion"]} for clip, row in zip(clips, project.eval_rows, strict=False)]
    use_for_both(project, rows, task="speech", model__name=model_folder("whisper"), eval__generate__max_new_tokens=5)
    return rows


def test_speech(project, speech):
    run = run_on_one_and_three(project)
    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForSpeechSeq2Seq)
    extractor, losses, texts = tf.AutoFeatureExtractor.from_pretrained(run.path / "final"), [], []
    for row in speech:
        inputs = extractor(soundfile.read(project.folder / row["audio"])[0], sampling_rate=16000, return_tensors="pt")
        ids = [1, 3, *tokenizer(" " + row["text"])["input_ids"], 0]
        output = model(**inputs, decoder_input_ids=torch.tensor([ids[:-1]]), labels=torch.tensor([[-100, *ids[2:]]]))
        losses.append((output, len(ids) - 2))
        ids = ids[:2]
        while len(ids) < 7 and ids[-1] != 0:
            ids.append(model(**inputs, decoder_input_ids=torch.tensor([ids])).logits[0, -1].argmax().item())
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    assert run.scores()["loss"] == mean_loss(losses) and run.texts() == texts


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 44100, 2), ("a.mp3", 48000, 2)])
def test_any_format_and_rate_gives_the_same_sound(tmp_path, name, rate, channels):
    samples = read_clip(str(tmp_path / write_clip(tmp_path / name, 1, 440, rate, channels)), 16000)
    assert len(samples) == 16000 and np.abs(np.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(0.3 / 2**0.5, rel=0.05)


def test_a_long_clip_follows_too_long(project, speech):
    write_clip(project.folder / "0.wav", 3)
    assert project.evaluate("drop", data__too_long="drop").scores()["dropped"] == 1
    assert project.evaluate("cut", data__too_long="truncate").scores()["truncated"] == 1
    assert "line 1: 3.0 s of audio" in project.refusal(data__too_long="error")


def test_missing_and_unreadable_clips_are_listed_together(project, speech):
    project.load()  # The cache must not hide them.
    (project.folder / "1.wav").unlink()
    (project.folder / "4.wav").write_text("not audio")
    message = project.refusal()
    assert "line 2: the audio file" in message and "line 5: cannot read the audio file" in message


@pytest.mark.slow
@pytest.mark.parametrize("clips", [1, 4])
@pytest.mark.in_ci("4")
def test_audio_and_text_rows_in_one_model(project, clips):
    """With one clip, ranks get no audio in most steps, or get it only in their first micro-batch."""
    rows = project.eval_rows
    for n in range(clips):
        rows[2 * n]["audio"] = write_clip(project.folder / f"{n}.wav", 3.5 - n, 300 * n + 200)
    rows[1]["audios"] = [f"{n}.wav" for n in range(1, clips)][-2:]
    use_for_both(project, rows, task="multimodal", model__name=str(ROOT / "samples/tiny-audio-chat"))
    project.keys |= {"eval__metrics_for": {"modality=audio": ["wer"], "modality=text": ["rougeL"]}}
    project.keys |= {"eval__generate__max_new_tokens": 4, "train__epochs": 2}
    run = run_on_one_and_three(project)
    audio, text = run.scores(modality="audio"), run.scores(modality="text")
    assert {"wer", "loss"} <= audio.keys() and {"rougeL", "loss"} <= text.keys()
    assert "rougeL" not in audio and "wer" not in text

    model, tokenizer = plain.load(run.path / "final", tf.AutoModelForMultimodalLM)
    processor, losses, texts = tf.AutoProcessor.from_pretrained(run.path / "final"), [], []
    for row in rows:
        files = [row["audio"]] if "audio" in row else row.get("audios", [])
        sound = [soundfile.read(project.folder / file)[0] for file in files] or None
        parts = [{"type": "audio", "audio": "clip"}] * len(files) + [{"type": "text", "text": row["prompt"]}]
        prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
        start, whole = (
            processor(text=prompt + tail, audio=sound, sampling_rate=16000, return_tensors="pt")
            for tail in ("", row["completion"] + "<|im_end|>")
        )
        labels, length = whole["input_ids"].clone(), start["input_ids"].shape[1]
        labels[:, :length] = -100
        losses.append((model(**whole, labels=labels), labels.shape[1] - length))
        texts.append(tokenizer.decode(model.generate(**start, max_new_tokens=4)[0, length:], skip_special_tokens=True))
    assert run.scores()["loss"] == mean_loss(losses) and run.texts() == texts


@pytest.mark.slow
@pytest.mark.parametrize("task", ["seq2seq", "classification", "speech"])
@pytest.mark.in_ci("speech")
def test_lora_and_rows_without_a_target(project, model_folder, speech, task):
    kind, target = {"seq2seq": ("t5", "target"), "classification": ("bert", "label"), "speech": ("whisper", "text")}[
        task
    ]
    inputs = [{"audio": r["audio"]} if task == "speech" else {"source": r["text"], "text": r["text"]} for r in speech]
    use_for_both(project, [row | {target: tiny.WORDS[n % 2]} for n, row in enumerate(inputs)], task=task)
    project.write("eval", inputs)
    run = project.run(processes=2, model__name=model_folder(kind), model__lora={"r": 2, "merge": True})
    merged = project.evaluate("merged", model__name=str(run.path / "merged"))
    assert len(run.texts()) == 7 and None not in run.texts() and run.texts() == merged.texts()
    assert "loss" not in run.scores()
