"""export.py, and saved folders as other programs read them."""

import json
import os
import re
import signal
from functools import partial

import plain
import programs
import pytest
import tiny
import torch
import transformers as tf
from cases import CASES, use_case
from harness import ROOT, Job, run_script
from task_rows import rows_for

from plainloop.config import Model
from plainloop.exporting import output
from plainloop.models import lora
from plainloop.models.load import load_tokenizer
from plainloop.models.other_readers import write_older_keys

LORA = {"model__lora": {"r": 2}}


def export(project, source, *flags, before=None, code=0, out="out"):
    job = Job(project.folder, 1, run_script, [str(ROOT / "export.py"), str(source), out, *flags], before).wait()
    assert job.code == code, job.output
    return job.output


@pytest.mark.parametrize(
    ("kind", "keys", "name"),
    [
        ("qwen3", LORA | {"model__add_tokens": ["the cat"]}, "best"),
        ("llama", LORA | {"model__quantize": "nf4"}, "best"),
        ("llama", LORA, "checkpoints/step-000002"),
        ("llama", {}, "checkpoints/step-000002"),
        ("bert", LORA | {"task": "classification"}, "checkpoints/step-000002"),
        ("t5", LORA | {"task": "seq2seq"}, "best"),
    ],
    ids=["tokens", "qlora", "lora-checkpoint", "checkpoint", "classes", "seq2seq"],
)
@pytest.mark.in_ci("tokens", "qlora")
def test_an_export_is_a_plain_model_with_the_logged_score(project, model_folder, kind, keys, name):
    rows = project.write("rows", rows_for(keys.get("task", "causal_lm"), project))
    project.keys |= {"data__train": rows, "data__eval": rows, "task": keys.get("task", "causal_lm")}
    run = project.run(model__name=model_folder(kind), eval__every=2, checkpoint__every=2, **keys)
    step = json.loads((run.path / "run.json").read_text())["best_step"] if name == "best" else 2
    assert step and "Loaded again" in export(project, run.path / name)
    assert not [*project.folder.glob("out/adapter*"), *project.folder.glob("out/quantization*")]
    [logged] = [line["loss"] for line in run.lines("eval") if line["step"] == step]
    assert project.evaluate("again", model__name="out").scores()["loss"] == pytest.approx(logged, abs=1e-4)


@pytest.mark.soak
@pytest.mark.parametrize("case", CASES)
def test_every_configs_model_exports(project, model_folder, case):
    use_case(project, model_folder, case)
    final = project.run(train__max_steps=1).path / "final"
    assert "Loaded again" in export(project, final)


def die_before_the_proof(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def change(owner, name, value):
    setattr(output if owner == "output" else lora, name, value)


def test_the_output_is_whole_or_absent_and_never_replaced_unasked(project):
    source, out = project.keys["model__name"], project.folder / "out"
    export(project, source, before=partial(change, "output", "write_modelfile", die_before_the_proof), code=-9)
    assert not out.exists() and list(project.folder.glob(".out.*"))
    assert "3 of 3 greedy answers" in export(project, source, "--checkpoint.dtype=null")
    assert not list(project.folder.glob(".out.*"))

    size = (out / "model.safetensors").stat().st_size
    assert "add --overwrite" in export(project, source, code=1)
    assert "made from" in export(project, out, "--overwrite", code=1)
    assert "no model that plainloop wrote" in export(project, source, "--overwrite", out="train.jsonl", code=1)
    export(project, source, "--overwrite", "--checkpoint.dtype=bf16")
    assert (out / "model.safetensors").stat().st_size < 0.6 * size


def drop_the_adapter(model):
    return model.unload()


def test_a_wrong_export_is_not_written(project):
    run = project.run(data__eval={}, **LORA)
    before = partial(change, "lora", "merge_adapter", drop_the_adapter)
    assert "logits differ" in export(project, run.path / "final", before=before, code=1)
    assert not list(project.folder.glob("*out*"))


def test_all_files_agree_on_the_stops_and_the_template_keeps_its_settings(project):
    template = "{{ mood }}{{ eos_token }}" + tiny.CHATML
    project.write("eval", [*project.eval_rows, {"text": "the cat sat"}])
    run = project.run(train__max_steps=1, model__chat_template=template, model__chat_template_kwargs={"mood": "red"})
    again = project.run("again", model__name=str(run.path / "final"), train__max_steps=1)
    assert again.lines("eval")[0]["loss"] == pytest.approx(run.scores()["loss"], abs=1e-5)
    for folder in (run.path / "final", again.path / "final"):
        tokenizer = tf.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.eos_token == "<|im_end|>" and tokenizer.chat_template.count("set mood") == 1
        assert tf.AutoConfig.from_pretrained(folder).eos_token_id == [0, 2]
        assert tf.GenerationConfig.from_pretrained(folder).eos_token_id == [0, 2]
        assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == tokenizer.chat_template
        render = partial(tokenizer.apply_chat_template, programs.CHAT, tokenize=False)
        assert render().startswith("red<|endoftext|><|im_start|>") and render(mood="blue").startswith("blue")


def test_an_adapters_card_loads_a_model_that_stops(project, monkeypatch):
    run = project.run(train__max_steps=1, data__eval={}, **LORA)
    monkeypatch.chdir(run.path / "final")
    exec(re.search(r"(?s)```python\n(.*?)```", (run.path / "final/README.md").read_text())[1], names := {})
    model, tokenizer = names["model"], names["tokenizer"]
    ids = torch.tensor([plain.prompt_ids(tokenizer, project.eval_rows[0])])
    written = model.generate(input_ids=ids, max_new_tokens=9, sequence_bias=[[[2], 99.0]])
    assert written[0, ids.shape[1] :].tolist() == [2]


@pytest.mark.slow
@programs.needs_readers
def test_transformers_4_reads_a_saved_model_as_5_does(tmp_path):
    cases = [("causal", "llama"), ("causal", "gemma3_text"), ("causal", "gpt_neox"), ("classes", "modernbert")]
    folders = [programs.save_family(*case, tmp_path / case[1], "scaled") for case in cases]
    assert programs.read_with_transformers_4(folders) == ["same"] * len(cases)


@pytest.mark.soak
@programs.needs_readers
def test_transformers_4_reads_real_tokenizers_as_5_does(tmp_path, real_data):
    names = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct", "openai-community/gpt2"]
    names += ["google/flan-t5-small", "openai/whisper-tiny", "dslim/bert-base-NER", "FacebookAI/xlm-roberta-base"]
    names += ["FacebookAI/roberta-base"]
    for name in names:
        tokenizer, folder = load_tokenizer(Model(name, add_tokens=["Où"])), tmp_path / name
        tokenizer.save_pretrained(folder)
        (config := tf.AutoConfig.from_pretrained(name)).save_pretrained(folder)
        write_older_keys(folder, config, tokenizer, Model(name))
        programs.expect(folder, tokenizer)
    assert programs.read_with_transformers_4([tmp_path / name for name in names]) == ["same"] * len(names)
