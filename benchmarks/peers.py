"""One measurement of Trainer or TRL: python -m benchmarks.peers WORK SETTING FLAGS...

A peer is handed the token ids and targets that plainloop made, so all sides do the same work. SETTING is a JSON
object with the fields of `Setting`.
"""

import copy
import json
import os
import random
import sys
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import jiwer
import torch
import transformers as tf

from benchmarks.harness import load_harness
from benchmarks.measure import hand_back, measured, now
from benchmarks.ours import count_operations
from benchmarks.rewards import of_text
from metrics.normalizers import load_normalizer
from plainloop.arguments import parse_arguments
from plainloop.batch import Example, pad, pad_inputs
from plainloop.chunks import chunks
from plainloop.data.order import step_examples
from plainloop.data.sets import load_sets
from plainloop.episodes.tools import load_tools
from plainloop.hardware.cpu_matmul import use_fastest_cpu_matmul
from plainloop.models.lora import add_lora
from plainloop.tasks import load_task


def has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


# How TRL is to read a reply in samples/tools/template.jinja.
CALLS = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open": "<call>",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


@dataclass
class Setting:
    peer: str = "Trainer"  # Or TRL, whose loss is the fused, chunked one.
    batch: int = 8
    sort: bool = False  # By length; in training, within each step.
    flat: bool = False  # Padding-free batches.
    tuned: bool = False  # TRL without its default gradient checkpointing.
    generate_batch: int = 8
    our_matmul: bool = False  # Not a setting that a peer has. It shows how much of our lead is that one file's.
    precompute: bool = False  # DPO: the reference's log-probabilities are computed ahead, so no second model is held.
    cudnn: bool = True  # False: without cuDNN's attention, as plainloop runs.
    tokens: int | None = None  # For sentence-transformers, in place of `batch`.


def labelled(example: Example) -> dict[str, list[int]]:
    ids, spans = example.inputs["input_ids"], example.inputs["spans"]
    return {"input_ids": ids, "labels": [t if any(a <= n < b for a, b in spans) else -100 for n, t in enumerate(ids)]}


def trainer_options(setting: Setting) -> dict[str, Any]:
    options: dict[str, Any] = {
        "output_dir": tempfile.mkdtemp(),
        "bf16": has_bf16(),
        "report_to": [],
        "save_strategy": "no",
    }
    options |= {"per_device_train_batch_size": setting.batch, "per_device_eval_batch_size": setting.batch}
    return options | {"train_sampling_strategy": "sequential", "use_cpu": not torch.cuda.is_available()}


def make_trainer(setting: Setting, task: Any, model: Any, examples: list[Example], **options: Any) -> Any:
    rows = datasets.Dataset.from_list([labelled(example) for example in examples])
    options |= trainer_options(setting)
    task.tokenizer.pad_token = task.tokenizer.pad_token or task.tokenizer.eos_token
    data = {"train_dataset": rows, "eval_dataset": rows}
    if setting.peer == "TRL":
        import trl  # Not at the top: gpu_check.py also runs where it is missing.

        options |= {"gradient_checkpointing": False} if setting.tuned else {}
        options |= {"padding_free": setting.flat, "max_length": None}
        return trl.SFTTrainer(model, trl.SFTConfig(**options), processing_class=task.tokenizer, **data)

    def accuracy(outputs: Any) -> dict[str, float]:
        predictions, labels = outputs.predictions[:, :-1], outputs.label_ids[:, 1:]
        return {"accuracy": (predictions == labels)[labels != -100].mean()}

    return tf.Trainer(
        model,
        tf.TrainingArguments(**options),
        tf.DataCollatorWithFlattening() if setting.flat else tf.DataCollatorForSeq2Seq(task.tokenizer),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),  # The usual workaround.
        **data,
    )


def watch_losses(trainer: Any) -> list[tuple[float, int]]:
    """Trainer reports a mean of batch means. To check its work, note each batch's loss and target count."""
    seen, original = [], trainer.prediction_step

    def prediction_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        targets, outputs = (inputs["labels"] != -100).sum(), original(model, inputs, *arguments, **options)
        seen.append((outputs[0], targets))
        return outputs

    trainer.prediction_step = prediction_step
    return seen


def totals(seen: list[tuple[float, int]]) -> dict[str, Any]:
    targets = int(sum(count for _, count in seen))
    return {"losses": [float(sum(loss * count for loss, count in seen)) / targets], "targets": targets}


def in_order(setting: Setting, examples: list[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: -example.length) if setting.sort else examples


def train(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    options = task.config.train
    steps = islice(step_examples(task.config, data, 0), options.max_steps)
    schedule = {"max_steps": options.max_steps, "learning_rate": options.lr, "lr_scheduler_type": "constant"}
    schedule |= {"gradient_accumulation_steps": options.batch_size // setting.batch, "logging_steps": 1}
    trainer = make_trainer(setting, task, model, [e for step in steps for e in in_order(setting, step)], **schedule)
    with measured() as result:
        trainer.train()
    return result | {"losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]}


def preference_trainer(*arguments: Any, **options: Any) -> Any:
    import trl

    class Tokenized(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *arguments: Any) -> Any:
            return dataset

    return Tokenized(*arguments, **options)


def preference_rows(examples: list[Example]) -> list[dict[str, list[int]]]:
    rows = []
    for example in examples:
        chosen, [rejected] = example.inputs, example.inputs["others"]
        start = min(chosen["spans"][0][0], rejected["spans"][0][0])
        ids = chosen["input_ids"][:start], chosen["input_ids"][start:], rejected["input_ids"][start:]
        rows.append(dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True)))
    return rows


def dpo(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    import trl

    options = task.config.train
    steps = islice(step_examples(task.config, data, 0), options.max_steps)
    rows = datasets.Dataset.from_list(preference_rows([e for step in steps for e in in_order(setting, step)]))
    settings: Any = {"max_steps": options.max_steps, "learning_rate": options.lr, "lr_scheduler_type": "constant"}
    settings |= {"gradient_accumulation_steps": options.batch_size // setting.batch, "logging_steps": 1}
    settings |= {"precompute_ref_log_probs": setting.precompute, "max_length": None, "beta": task.options.beta}
    settings |= {"gradient_checkpointing": False} if setting.tuned else {}
    arguments = trl.DPOConfig(**settings | trainer_options(setting))
    reference = None if setting.precompute else copy.deepcopy(model)
    task.tokenizer.pad_token = task.tokenizer.pad_token or task.tokenizer.eos_token
    with measured() as result:  # Making the trainer is timed too, as that is where it precomputes.
        trainer = preference_trainer(model, reference, arguments, train_dataset=rows, processing_class=task.tokenizer)
        trainer.train()
    return result | {"losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]}


def grpo(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    """TRL draws its own samples, all of a step at once, so only their number of tokens can be compared."""
    import trl

    options, own = task.config.train, task.options
    prompts = [example for step in islice(step_examples(task.config, data, 0), options.max_steps) for example in step]
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": e.row["prompt"]}]} for e in prompts])
    settings: Any = {"max_steps": options.max_steps, "learning_rate": options.lr, "lr_scheduler_type": "constant"}
    settings |= {"gradient_accumulation_steps": options.batch_size * own.samples // setting.batch}
    settings |= {"num_generations": own.samples, "max_completion_length": own.max_new_tokens, "shuffle_dataset": False}
    settings |= {"gradient_checkpointing": False} if setting.tuned else {}
    sampled: list[int] = []
    tools = list(load_tools(task.config).values())
    if tools:  # Its limit is on all turns and results together.
        turns = task.config.eval.max_turns
        settings |= {"max_tool_calling_iterations": turns - 1, "max_completion_length": turns * own.max_new_tokens}
        task.tokenizer.response_template = CALLS

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.extend(map(len, completion_ids))
        if tools:
            return [random.random() for _ in completions]
        return [of_text(messages[0]["content"]) for messages in completions]

    task.tokenizer.pad_token = task.tokenizer.pad_token or task.tokenizer.eos_token
    arguments = trl.GRPOConfig(**settings | trainer_options(setting))
    trainer = trl.GRPOTrainer(model, reward, arguments, rows, processing_class=task.tokenizer, tools=tools or None)  # type: ignore[arg-type]
    with measured() as result:
        trainer.train()
    return result | {"losses": [], "sampled": sum(sampled)}


def embedding(setting: Setting, task: Any, data: Any) -> dict[str, Any]:
    """sentence-transformers' cached loss, without its Trainer around it. Tokenizing is outside the timing."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer(task.config.model.name, config_kwargs=task.config.model.kwargs).train()
    cached = CachedMultipleNegativesRankingLoss(
        model, mini_batch_size=setting.batch, mini_batch_num_tokens=setting.tokens
    )
    optimizer = torch.optim.AdamW(model.parameters(), task.config.train.lr, weight_decay=0, fused=True)
    steps, losses = [], []
    for examples in islice(step_examples(task.config, data, 0), task.config.train.max_steps):
        rows = [example.row for example in in_order(setting, examples)]
        features = [model.preprocess([row[column] for row in rows]) for column in ("query", "positive")]
        steps.append([{k: v.to(model.device) if torch.is_tensor(v) else v for k, v in f.items()} for f in features])
    with measured() as result:
        for features in steps:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=has_bf16()):
                loss = cached(features, None)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return result | {"losses": losses}


def evaluate(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    examples, texts = list(data), dict[int, str]()
    trainer = make_trainer(setting, task, model, in_order(setting, examples))
    seen, options = watch_losses(trainer), task.config.eval.generate
    stops = [task.tokenizer.eos_token_id, *task.chat.stop_ids()]
    prompts = sorted(examples, key=lambda example: -len(example.prompt)) if setting.sort else examples
    with measured() as result:
        trainer.evaluate()
        started = now()
        for batch in chunks(prompts if options.always else [], setting.generate_batch):
            inputs = tf.BatchEncoding(pad_inputs([e.prompt for e in batch], task.pad_id, left=True)).to(model.device)
            limits = {"max_new_tokens": options.max_new_tokens, "eos_token_id": stops, "pad_token_id": stops[0]}
            ids = model.generate(**inputs, **limits, do_sample=False, use_cache=True)[:, inputs.input_ids.shape[1] :]
            texts |= dict(
                zip([e.index for e in batch], task.tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
            )
        result["generate_seconds"] = now() - started
    return result | totals(seen) | {"texts": [texts[index] for index in sorted(texts)]}


def choose(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    source = task.config.data.eval["eval"]
    run = load_harness(model, task.tokenizer, setting.batch, Path(source.path), 5 if source.map else 0)
    with measured() as result:
        lines = run()
    each = [line["log_likelihoods"] for line in lines]
    texts = [example.row["choices"][own.index(max(own))] for example, own in zip(data, each, strict=True)]
    return result | {"losses": [value for own in each for value in own], "texts": texts}


def transcribe(setting: Setting, task: Any, model: Any, data: Any) -> dict[str, Any]:
    examples = sorted(data, key=lambda example: -example.targets) if setting.sort else list(data)
    normalize, texts = load_normalizer(task.config), list[str]()

    def collate(batch: list[Example]) -> dict[str, torch.Tensor]:
        rows, start = [example.inputs["decoder_ids"] for example in batch], len(task.start)
        labels = pad([[-100] * (start - 1) + row[start:] for row in rows], -100)
        features = {name: tensor.to(model.dtype) for name, tensor in task.encoder_inputs(batch).items()}
        return features | {"decoder_input_ids": pad([r[:-1] for r in rows], 0), "labels": labels}

    def wer(outputs: Any) -> dict[str, float]:
        texts.extend(task.tokenizer.decode(ids[ids >= 0], skip_special_tokens=True) for ids in outputs.predictions)
        return {"wer": jiwer.wer([normalize(e.reference) for e in examples], list(map(normalize, texts)))}

    options: Any = {"per_device_eval_batch_size": setting.batch, "predict_with_generate": True, "bf16": has_bf16()}
    arguments = tf.Seq2SeqTrainingArguments(tempfile.mkdtemp(), remove_unused_columns=False, report_to=[], **options)
    trainer = tf.Seq2SeqTrainer(model, arguments, collate, compute_metrics=wer)
    language: Any = {"language": task.language_code, "task": "transcribe"} if task.multilingual else {}
    seen = watch_losses(trainer)
    with measured() as result:
        trainer.evaluate(examples, max_new_tokens=task.config.eval.generate.max_new_tokens, **language)  # type: ignore[arg-type]
    by_index = sorted(zip([example.index for example in examples], texts, strict=True))
    return result | totals(seen) | {"texts": [text for _, text in by_index]}


def run(work: str, setting: Setting, flags: list[str]) -> dict[str, Any]:
    if setting.our_matmul:
        use_fastest_cpu_matmul()
    torch.backends.cuda.enable_cudnn_sdp(setting.cudnn)
    task: Any = load_task(parse_arguments(flags).config)
    train_set, eval_sets = load_sets(task)
    if work == "embedding":
        return embedding(setting, task, train_set)
    lora, device = task.config.model.lora, "cuda" if torch.cuda.is_available() else "cpu"
    dtype = (
        torch.bfloat16 if has_bf16() and (lora or not train_set) else torch.float32
    )  # Only trained weights need fp32.
    model = task.auto_class.from_pretrained(task.config.model.name, dtype=dtype, device_map=device, use_kernels=False)
    model.config.use_cache = work in (
        "speech",
        "grpo",
        "episodes",
    )  # Scoring needs no cache, and padding-free batches forbid one.
    with torch.no_grad():  # The same warm-up that plainloop's start-up checks give it.
        inputs = {name: tensor.to(device) for name, tensor in task.probe(model).items()}
        model(**{name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in inputs.items()})
    model = add_lora(model, lora, task.lora_task, train_embeddings=False) if lora else model
    measure = {"train": train, "dpo": dpo, "grpo": grpo, "episodes": grpo, "speech": transcribe}.get(
        work.removeprefix("system_"), evaluate
    )
    measure = choose if work.startswith("choices") else measure
    counts = count_operations(model, None) if setting.peer == "Trainer" and device == "cpu" else []
    result = measure(setting, task, model, train_set or eval_sets["eval"])
    return result | {"operations": sum(counts) * (3 if train_set else 1)}


def main(work: str, setting: Setting, flags: list[str]) -> None:
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # With several, Trainer would use DataParallel.
    hand_back(run(work, setting, flags))


if __name__ == "__main__":
    main(sys.argv[1], Setting(**json.loads(sys.argv[2])), sys.argv[3:])
