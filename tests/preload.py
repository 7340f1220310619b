"""The slow imports and first calls, done once in the server that test processes are forked from."""

import gc
import importlib
from importlib.util import find_spec

import tiny

for name in (
    "harness",
    "faults",
    "pytest",
    "peft",
    "torch._dynamo",
    "rouge_score.rouge_scorer",
    "plainloop.tasks.causal_lm",
    "plainloop.tasks.classification",
    "gpus",
    "labelling",
):
    importlib.import_module(name)
for kind in (kind.replace("-", "_").removesuffix("_text") for kind in tiny.KINDS):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
importlib.import_module("plainloop.source_code").describe_code(["train", "predict", "plainloop.tasks.causal_lm"])
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
importlib.import_module("plainloop.arguments").parse_arguments(["--task=causal_lm"])
if find_spec("bitsandbytes"):
    importlib.import_module("peft.tuners.lora.bnb")
gc.freeze()
