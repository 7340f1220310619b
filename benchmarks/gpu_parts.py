"""One part of gpu_check.py: python -m benchmarks.gpu_parts PART SCRATCH RESULTS [--small]

It builds a random model and rows. It measures plainloop with each fast path on and off, and each peer that is
installed, and then profiles plainloop.
"""

import gc
import json
import os
import random
import sys
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import torch
import transformers

from benchmarks import ours, peers
from benchmarks.compare import COMPILED, OURS, name
from benchmarks.measure import ROOT
from plainloop.errors import brief
from plainloop.runners import causal
from plainloop.training.meter import peak_rate

sys.path.append(str(ROOT / "tests"))
import seeing
import tiny

_HEADS = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
SHAPES: dict[str, dict[str, Any]] = {  # Those of Qwen3.
    "0.6B": _HEADS
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": _HEADS
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "small": tiny.DECODER | {"vocab_size": 512, "max_position_embeddings": 2048},
}
ROWS = {"eval": 1000, "train": 64, "generate": 256, "choices": 1000, "lora": 32, "grpo": 16}  # For training, in a step.
# These have no peer. For each: its flags, then the name and the flags of another way of ours to the same losses.
FEATURES = {
    "shard": (["--train.shard=true"], "unsharded", ["--train.shard=false"]),
    "layers": (["--eval.shard=true"], "whole weights", ["--eval.shard=false", "--train.shard=true"]),
    "qlora": (["--model.lora={}", "--model.quantize=nf4"], "plain LoRA", ["--model.quantize=null"]),
    "pictures": (["--task=multimodal"], "a row at a time", ["--train.max_batch_tokens=1"]),
}
ROWS = dict.fromkeys(FEATURES, 16) | ROWS | {"layers": 256}
TRAINS = ("train", "lora", "grpo", "shard", "qlora", "pictures")


def build_model(scratch: Path, shape: str) -> Path:
    if not (folder := scratch / shape).exists():
        config = transformers.Qwen3Config(**SHAPES[shape], tie_word_embeddings=shape != "8B")
        config.eos_token_id = 0
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(partial_folder := scratch / "partial")
        tiny.make_tokenizer().save_pretrained(partial_folder)
        partial_folder.rename(folder)
    return folder


def make_rows(part: str, count: int) -> list[dict[str, Any]]:
    """A word is a token. Lengths have a long tail, as in instruction data."""
    generator = random.Random(0)

    def text(median: int, spread: float) -> str:
        length = min(median * generator.lognormvariate(0, spread), 500)
        return " ".join(generator.choices(tiny.WORDS, k=1 + int(length)))

    if part == "choices":
        return [{"prompt": text(30, 0.5), "choices": [text(5, 0.6) for _ in "abcd"], "label": 0} for _ in range(count)]
    return [{"prompt": text(60, 1.0), "completion": text(120, 0.8)} for _ in range(count)]


def work_flags(part: str, scratch: Path, small: bool) -> list[str]:
    model, rows = (
        build_model(scratch, "small" if small else "8B" if part == "lora" else "0.6B"),
        8 if small else ROWS[part],
    )
    steps = {"train": 4, "grpo": 1}.get(part, 2 if part in TRAINS else 1)
    data = make_rows(part, rows * steps)
    if part == "pictures":  # A tiny tower, on four layers of the usual width.
        sizes = {} if small else SHAPES["0.6B"] | {"num_hidden_layers": 4, "initializer_range": 0.02}
        model = seeing.save_model(scratch / "llava", "llava", **sizes | {"max_position_embeddings": 2048})
        data = [shape | row for shape, row in zip(seeing.shape_rows(scratch, len(data), 0), data, strict=True)]
    file = tiny.write_rows(scratch / f"{part}.jsonl", data)
    flags = [f"--model.name={model}", "--model.max_length=2048"]
    if part == "lora":
        flags.append("--model.lora={}")
    flags += FEATURES[part][0] if part in FEATURES else []
    if part == "grpo":
        options = {"reward": "benchmarks.rewards.by_chance", "max_new_tokens": 4 if small else 64}
        flags += ["--task=recipes.grpo.GRPO", f"--task_options={json.dumps(options)}"]
    if part in TRAINS:
        return [*flags, f"--data.train={file}", f"--train.batch_size={rows}", f"--train.max_steps={steps}"]
    generation = {"always": part in ("generate", "layers"), "max_new_tokens": 4 if small else 96}
    return [*flags, f"--data.eval={json.dumps({'eval': {'path': file}})}", f"--eval.generate={json.dumps(generation)}"]


def peer_settings(part: str, small: bool) -> list[dict[str, Any]]:
    """The likeliest to win come first, in case time runs out."""
    trl = {"peer": "TRL", "tuned": True}
    each: dict[str, list[dict[str, Any]]] = {
        "eval": [{"batch": 32}, trl | {"batch": 32}, {"batch": 16}, trl | {"batch": 64}, {"batch": 16, "flat": True}],
        "train": [
            trl | {"batch": 16},
            {"batch": 16},
            trl | {"batch": 32},
            {"batch": 8},
            trl | {"batch": 16, "flat": True},
        ],
        "generate": [{"batch": 32, "generate_batch": size} for size in (256, 128)],
        "choices": [{"peer": "harness", "batch": size} for size in (256, 64)],
        "grpo": [trl | {"batch": 32}, trl | {"batch": 16}],
        "lora": [trl | {"batch": 4}, {"batch": 4}, trl | {"batch": 8}],
    }
    needs = {"TRL": "trl", "harness": "lm_eval"}
    found = [setting for setting in each.get(part, []) if find_spec(needs.get(setting.get("peer", ""), "transformers"))]
    found = [setting | {"sort": not setting.get("flat"), "cudnn": False} for setting in found]
    if small:
        return list({setting.get("peer"): setting | {"batch": 4} for setting in reversed(found)}.values())
    return found + [setting | {"cudnn": True} for setting in found[:1] if part != "lora"]


def main(part: str, scratch: Path, results: Path, small: bool) -> int:
    if not (small or torch.cuda.is_available()):
        sys.exit("There is no GPU. To try the command on a CPU: make gpu-check ARGS=--small")
    if part == "qlora" and not find_spec("bitsandbytes"):
        print("Nothing was measured, as bitsandbytes is not installed.")
        return 0
    work = "train" if part in TRAINS and part != "grpo" else part
    flags = work_flags(part, scratch, small)
    own: dict[str, Any] = {}
    run_ours = partial(ours.run, work, with_rate=False)

    def measure(side: str, run: Callable[[], dict[str, Any]], warm_up: bool) -> dict[str, Any]:
        """A first run loads kernels and fills the allocator, so it is not counted."""
        try:
            for _ in range(1 + (warm_up and not small)):
                gc.collect()
                result = run()
            if own:
                pairs = zip(own["losses"], result["losses"], strict=True)
                result["loss_gap"] = max((abs(a - b) / max(abs(a), 1) for a, b in pairs), default=0)
                if result["loss_gap"] > 0.03 or own.get("targets") != result.get("targets"):
                    raise RuntimeError(f"It did other work than plainloop: losses differ by {result['loss_gap']:.1%}.")
        except Exception as error:
            traceback.print_exc()
            result = {"error": brief(error), "out_of_memory": isinstance(error, torch.OutOfMemoryError)}
        peak = torch.cuda.is_available() and peak_rate(torch.cuda.get_device_name())
        if peak and "seconds" in result and (operations := (own or result).get("operations")):
            result["mfu"] = operations / result["seconds"] / peak
        figures = {key: value for key, value in result.items() if key not in ("losses", "texts", "matmul_rate")}
        with results.open("a") as file:
            print(json.dumps({"part": part, "side": side} | figures), file=file)
        return result

    first = measure(OURS, partial(run_ours, flags), warm_up=True)
    own |= {} if "error" in first else first

    def measure_peer(setting: dict[str, Any]) -> dict[str, Any]:
        run = partial(peers.run, work, peers.Setting(**setting), flags)
        return measure(name(json.dumps(setting)), run, warm_up=setting is settings[0])

    settings = peer_settings(part, small)
    others = list(map(measure_peer, settings[:2]))  # What matters most comes first, in case time runs out.
    without_graphs = partial(run_ours, [*flags, "--train.compile=false"])
    if part in ("generate", "grpo"):
        others.append(measure(f"{OURS}, attention kernel alone", without_graphs, warm_up=False))
    if part not in FEATURES:
        with patch.object(causal, "has_varlen_kernel", lambda weight: False):
            others.append(measure(f"{OURS}, plain paths", without_graphs, warm_up=False))
    if part not in (*FEATURES, "choices") and (torch.cuda.is_available() or not small):
        others.append(measure(COMPILED, partial(run_ours, [*flags, "--train.compile=true"]), warm_up=True))
    others += map(measure_peer, settings[2:])
    if part in FEATURES:
        others.append(measure(FEATURES[part][1], partial(run_ours, flags + FEATURES[part][2]), warm_up=False))
    os.environ["PLAINLOOP_PROFILE"] = "1"
    shorter = ["--train.max_steps=1", "--eval.generate.max_new_tokens=4"]  # A profile of it all would be slow to sum.
    print(run_ours(flags + shorter)["profile"])
    return int(not own or any("error" in result and not result["out_of_memory"] for result in others))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), "--small" in sys.argv))
