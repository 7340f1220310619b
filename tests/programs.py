"""Other programs that read a saved model. `make readers` installs them."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import families
import pytest
import torch
import transformers as tf
from accelerate import Accelerator
from harness import ROOT, free_port, load_prepared, save
from safetensors.torch import load_file, save_file

from plainloop.config import Config, Data, Model
from plainloop.tasks import load_task

OLD = ROOT / ".venv/transformers-4"
PROGRAMS = {"ollama": ROOT / ".venv/ollama/bin/ollama", "llama-server": ROOT / ".venv/llama.cpp/bin/llama-server"}
needs_readers = pytest.mark.skipif(
    not all(map(Path.exists, [OLD, *PROGRAMS.values()])), reason="Run `make readers` first."
)
TEXTS = ["the cat sat on the mat and then the red dog ran quickly home under a blue tree", " Où? 1234 |#7\n\n東京 "]
CHAT = [{"role": "user", "content": TEXTS[1]}]
SCALINGS = {"plain": {}, "scaled": {"rope_type": "linear", "factor": 2.0}}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0] * 4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 16
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OWN_SCALINGS = {(family, "scaled"): LLAMA3 for family in ("llama", "llama4", "llama4_text")}
OWN_SCALINGS |= {("phi3", "scaled"): LONG, ("qwen2", "scaled"): YARN, ("nemotron", "scaled"): {}}  # 4.57 had none.


def as_published(folder, family):
    """A model that transformers 5 makes from a config differs in a few ways from one on the hub."""
    stored, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    if (stored.get("vision_config") or {}).get("model_type", "").startswith(("clip", "siglip")):
        tower = r"_tower\.|^model\.vision_model\."
        weights = {re.sub(tower, r"\g<0>vision_model.", name, count=1): value for name, value in weights.items()}
    if family == "qwen3_vl_moe":
        weights = {name: value.mT.contiguous() if value.ndim == 3 else value for name, value in weights.items()}
    if family in ("t5", "mt5", "umt5"):  # As in version 1.1, with a head of its own.
        weights["lm_head.weight"] = weights["shared.weight"].roll(1, 0)
        stored |= {"tie_word_embeddings": False, "scale_decoder_outputs": False}
    if family == "gpt_neo":
        stored["attention_types"] = [[[kind], 1] for kind in stored["attention_layers"]]
    stored |= {"use_mamba_kernels": False} if "use_mamba_kernels" in stored else {}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return stored


def unusual_rope(values, scaling, family):
    """Settings that no reader has as its default."""
    for key, part in values.items():
        if isinstance(part, dict):
            unusual_rope(part, {} if key == "sliding_attention" and "modernbert" not in family else scaling, family)
    if "rope_theta" in values and values.get("rope_type") != "axial":
        values["rope_theta"] = 30 + values["rope_theta"] % 47
        values |= scaling if values.get("rope_type") == "default" and "mrope_section" not in values else {}


def save_family(kind, family, folder, scaling="plain"):
    """A tiny model of the family as we save it, with what transformers 5 gives for its source."""
    task_name, auto_class, _ = families.KINDS[kind]
    source, ids = folder / "source", torch.arange(5, 25)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    inputs |= {"decoder_input_ids": ids[:, :7]} if kind == "seq2seq" else {}
    try:
        _, tokenizer = families.build(kind, family, source)
        unusual_rope(
            stored := as_published(source, family), OWN_SCALINGS.get((family, scaling), SCALINGS[scaling]), family
        )
        (source / "config.json").write_text(json.dumps(stored))
        if kind == "classes":
            inputs = {"input_ids": torch.tensor([tokenizer(TEXTS[0])["input_ids"]])}
        own = auto_class.from_pretrained(source, use_kernels=False)
        logits = own(**inputs).logits.detach()
    except Exception as error:
        raise families.NotBuilt(f"{type(error).__name__}: {error}") from error

    with contextlib.redirect_stdout(io.StringIO()) as said:
        task = load_task(Config(task_name, Model(str(source), 128), Data("train.jsonl")))
        task.study([families.NoRows()])
        save(task, load_prepared(Accelerator(cpu=True), task), folder)
    assert "transformers 4 has no keys" not in said.getvalue()
    torch.testing.assert_close(auto_class.from_pretrained(folder, use_kernels=False)(**inputs).logits, logits)
    expect(folder, task.tokenizer, logits=logits, inputs=inputs, **{"class": type(own).__name__})
    return folder


def expect(folder, tokenizer, **more):
    """What a tokenizer gives under transformers 5. The folder's own must give that too."""

    def encoded(tokenizer):
        found = {"texts": TEXTS, "ids": [tokenizer(text)["input_ids"] for text in TEXTS]}
        if tokenizer.chat_template:
            found |= {
                "chat": CHAT,
                "prompt": tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"],
            }
        return found

    assert encoded(tf.AutoTokenizer.from_pretrained(folder)) == encoded(tokenizer)
    torch.save(encoded(tokenizer) | more, Path(folder, "expected.pt"))


def read_with_transformers_4(folders):
    command = [sys.executable, str(ROOT / "tests/old_reader.py"), *map(str, folders)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLD)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


class Server:
    """A program of our own on a free local port."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.environment = os.environ | {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{self.port}"}
        self.environment["OLLAMA_NO_CLOUD"] = "1"

    @contextlib.contextmanager
    def running(self, program, *arguments, ready="/"):
        with (log := self.folder / f"{program}.log").open("w") as file:
            process = subprocess.Popen([PROGRAMS[program], *arguments], env=self.environment, stdout=file, stderr=file)
        try:
            deadline = time.monotonic() + 60
            while not self._answers(ready):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
                time.sleep(0.1)
            yield self
        finally:
            process.terminate()
            process.wait()

    def _answers(self, path):
        with contextlib.suppress(OSError):
            return bool(self._open(path, None))
        return False

    def _open(self, path, data):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return response.read()

    def post(self, path, **values):
        return json.loads(self._open(path, json.dumps(values).encode()))

    def create(self, name, modelfile):
        command = [PROGRAMS["ollama"], "create", name, "--file", modelfile]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-1000:]

    def chat(self, name, messages, context=512, **more):
        options = {"num_predict": 16, "num_thread": 1, "num_ctx": context}
        return self.post("/api/chat", model=name, messages=messages, stream=False, options=options, **more)
