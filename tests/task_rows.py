"""Rows and tiny models for each task."""

import numpy as np
import plain
import torch
from transformers import AutoModelForSequenceClassification


def use_for_both(project, rows, **keys):
    project.keys |= {"data__train": project.write("train", rows), "data__eval": project.write("eval", rows)} | keys


def write_clip(path, seconds, pitch=440, rate=16000, channels=1):
    import soundfile  # Here, as conftest.py imports this file where there is none.

    wave = 0.3 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)
    soundfile.write(path, np.stack([wave] * channels, axis=1), rate)
    return path.name


MODELS = {"causal_lm": "qwen3", "seq2seq": "t5", "classification": "deberta-v2", "token_classification": "bert"}
MODELS |= {"speech": "whisper", "multimodal": None}


def rows_for(task, project):
    rows = [row | {"prompt": f"the cat {row['prompt']}"} for row in project.eval_rows[:6]]
    clips = [write_clip(project.folder / f"{n}.wav", 0.3, 200 * n + 200) for n in range(6)]
    return {
        "causal_lm": rows,
        "multimodal": [row | {"audio": clips[0]} for row in rows[:2]] + rows[2:],
        "seq2seq": [{"source": row["prompt"], "target": row["completion"]} for row in rows],
        "speech": [{"audio": clip, "text": row["prompt"]} for clip, row in zip(clips, rows, strict=True)],
        "classification": [{"text": row["prompt"], "label": "abc"[n % 3]} for n, row in enumerate(rows)],
        "token_classification": [
            {"tokens": (words := row["prompt"].split()), "tags": [["O", "B-A", "B-B"][len(w) % 3] for w in words]}
            for row in rows
        ],
    }[task]


def use(project, rows, **keys):
    project.train_rows = rows
    project.keys |= {"data__train": project.write("train", rows), "data__eval": project.write("eval", rows[:11])} | keys


def classifier(project, model_folder, **settings):
    torch.manual_seed(0)
    _, tokenizer = plain.load(model_folder("llama"))
    model = AutoModelForSequenceClassification.from_pretrained(model_folder("bert"), **settings)
    for part in (model, tokenizer):
        part.save_pretrained(project.folder / "classifier")
    project.keys["model__name"] = str(project.folder / "classifier")
    return model, lambda rows: torch.cat([model(**tokenizer(r["text"], return_tensors="pt")).logits for r in rows])
