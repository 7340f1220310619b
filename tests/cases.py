"""Every config in configs/, cut down to a tiny model and a few rows."""

import shutil
from pathlib import Path

import plain
import pytest
from harness import ROOT

from plainloop.arguments import load_config

LORA = {"model__lora": {"r": 2, "merge": True}}
GRPO = {"reward": "my_metrics.output_letters", "samples": 3, "max_new_tokens": 4, "beta": 0.1}
TOOLS = {"model__chat_template": "samples/tools/template.jinja", "eval__answer_pattern": None}
ROOMY = {"max_position_embeddings": 512}
# For each case: its config, the tiny model that takes the place of the config's, and other keys.
CASES = {
    "causal_lm": ("causal_lm", "llama", {}),
    "experts": ("causal_lm", "mixtral", {"model__kwargs": {"output_router_logits": True}}),
    "lora": ("lora_7b", "qwen3", LORA),
    "lora-experts": ("causal_lm", "mixtral", LORA),
    "qlora": ("lora_7b", "llama", LORA | {"model__quantize": "nf4"}),
    "choices": ("causal_lm", "gemma2", {"data__eval": "samples/quiz/eval.jsonl", "eval__metrics": ["accuracy"]}),
    "seq2seq": ("seq2seq", "bart", {}),
    "classification": ("classification", "bert", {}),
    "token_classification": ("token_classification", "bert", LORA),
    "speech": ("speech", "whisper", {"data__too_long": "truncate", "eval__normalizer": "basic"}),
    "multimodal": ("multimodal", None, {}),
    "pictures": ("pictures", "llava", {"model__processor_kwargs": {}}),
    "class_weights": ("class_weights", "bert", {}),
    "distill": ("distill", "gpt2", {}),
    "dpo": ("dpo", "llama", {}),
    "freeze": ("freeze", "llama", {"task_options": {"frozen": ["*.layers.0.*"], "rates": {"*.norm.*": 1e-3}}}),
    "grpo": ("grpo", "llama", {"task_options": GRPO, "model__max_length": 400}),
    "tools": ("tools", "llama", {"model__max_length": 400}),
    "tools_grpo": ("tools_grpo", "llama", TOOLS | {"task_options": GRPO | {"refill": True}}),
    "on_policy_distill": ("on_policy_distill", "gpt2", {"task_options__max_new_tokens": 4}),
    "embedding": ("embedding", "bert", {}),
    "reranker": ("reranker", "bert", {}),
    "muon": ("muon", "llama", {}),
    "reward_model": ("reward_model", "llama", {}),
    "masked_lm": ("masked_lm", "distilbert", {}),
    "question_answering": ("question_answering", "distilbert", {"model__max_length": 128}),
    "image_classification": ("image_classification", "vit", {}),
    "regression": ("regression", "bert", {}),
    "row_weights": ("row_weights", "llama", {}),
}


def shorten_samples(folder):
    """A copy of samples/ with a few rows in each file, which the configs' own paths then lead to."""
    for file in Path(shutil.copytree(ROOT / "samples", folder / "samples")).glob("*/*.jsonl"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(lines[:2] + lines[-2:] if file.stem == "eval" else lines[:40]))


def use_calmer_model(project, model_folder):
    """A pair's loss is of a difference of two scores. The usual tiny model's are so large that bf16 moves it by 5%."""
    project.keys["model__name"] = model_folder("llama", initializer_range=0.15)


def use_case(project, model_folder, case):
    config, kind, keys = CASES[case]
    if "model__quantize" in keys:
        pytest.importorskip("bitsandbytes")
    if case in ("speech", "multimodal"):
        pytest.importorskip("soundfile")
    shorten_samples(project.folder)
    project.keys = {"config": str(ROOT / f"configs/{config}.yaml"), "threads": 1, "report": False} | plain.CONSTANT
    project.keys |= {"train__batch_size": 3, "train__lr": 1e-4, "eval__generate__max_new_tokens": 3, "eval__every": 99}
    project.keys |= {"model__max_length": 256, "data__workers": None if case == "causal_lm" else 0} | keys
    project.keys |= (
        {"model__name": model_folder(kind, **ROOMY if "tools" in case or case == "grpo" else {})} if kind else {}
    )
    if case == "reward_model":
        use_calmer_model(project, model_folder)
    project.keys |= {"task_options__teacher": model_folder("llama")} if "distill" in case else {}
    project.keys |= {"eval__group_by": []} if case == "choices" else {}


CONFIGS = {name: load_config(ROOT / f"configs/{name}.yaml") for name, case in CASES.items() if name == case[0]}
