"""A law: a model that has memorised its rows scores perfectly."""

import json

import pytest
import templates
import tiny
import torch
import transformers as tf
from harness import ROOT
from task_rows import write_clip

PERFECT = {"exact_match": 1, "wer": 0, "rougeL": 1, "cut_off": 0}


def memorise(project, rows, steps=80, **keys):
    keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows))
    keys |= {"train__max_steps": steps, "train__lr": 0.01, "eval__on_start": False, "eval__every": None}
    run = project.run(eval__metrics=["exact_match", "wer", "rougeL"], eval__generate__max_new_tokens=200, **keys)
    assert {key: run.scores()[key] for key in PERFECT} == PERFECT, run.predictions()
    return run


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "gemma4_v10"])
@pytest.mark.soak
def test_thoughts_and_calls(project, real_data, name):
    tokenizer = templates.tokenizer_for(name)
    sizes = tiny.DECODER | {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "initializer_range": 0.05}
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(tf.LlamaConfig(**sizes, eos_token_id=tokenizer.eos_token_id))
    for part in (model, tokenizer):
        part.save_pretrained(folder := project.folder / "model")
    lines = (real_data.parent / "inputs/published/thoughts-and-calls.jsonl").read_text().splitlines()
    keys = {"model__name": str(folder), "model__chat_template_kwargs": {"enable_thinking": True}}
    run = memorise(project, list(map(json.loads, lines)), 200, **keys)
    assert run.texts() == ["Blue.", "Four.", '[call] tide {"port": "quay"}']
    assert [line.get("thought") for line in run.predictions()] == [None, "Add them.", None]


@pytest.mark.parametrize("template", [True, False])
def test_answers_with_spaces_around_them(project, model_folder, template):
    rows = [{"prompt": "the cat ", "completion": "sat\n"}, {"prompt": "a do", "completion": " g ran"}]
    memorise(project, rows, model__name=model_folder("llama", template=template))


@pytest.mark.soak
def test_seq2seq(project, model_folder):
    folder = tiny.save_model(project.folder / "model", "bart") or project.folder / "model"
    tiny.with_closing_token(tiny.make_tokenizer()).save_pretrained(folder)
    rows = [{"source": "the cat", "target": "sat on a mat"}, {"source": "a red dog", "target": "ran home"}]
    memorise(project, rows, task="seq2seq", model__name=str(folder))


@pytest.mark.soak
@pytest.mark.parametrize("task", ["speech", "multimodal"])
def test_audio(project, model_folder, task):
    clips = [write_clip(project.folder / f"{n}.wav", 0.5 + n, 300 + 2000 * n) for n in range(2)]
    answer, folder = ("text", model_folder("whisper")) if task == "speech" else ("completion", "")
    rows = [
        {"audio": clip, "prompt": "a", answer: text} for clip, text in zip(clips, ["red cat", "a dog"], strict=True)
    ]
    memorise(project, rows, task=task, model__name=folder or str(ROOT / "samples/tiny-audio-chat"))
