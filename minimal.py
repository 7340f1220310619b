"""Chat fine-tuning in one file: accelerate launch minimal.py MODEL TRAIN.jsonl EVAL.jsonl OUTPUT

Each row has a prompt and a completion. The scores and the training are the same on any number of processes.
Of plainloop this needs plainloop/gather.py alone. train.py is the same loop, and adds:
- options: plainloop/config.py
- packing, and logits a chunk at a time: packing.py and head.py in plainloop/runners
- resuming: `checkpoints.resume` and `checkpoints.save` in its `run_steps`
"""

import json
import math
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from plainloop.gather import cut_by_cost, distributed_concat, reduce_rows

EPOCHS = 1
BATCH_SIZE = 32  # Rows in a step, over all processes together.
LEARNING_RATE = 2e-5
WARMUP = 0.03  # A share of all steps.
MAX_LENGTH = 4096
BATCH_TOKENS = 2048  # In one forward pass. It sets the memory, and changes no result.
SEED = 0
IGNORED = -100

Example = list[tuple[int, int]]  # For each position: its token, and the next token if that is a target.


def encode(tokenizer: Any, row: dict[str, str]) -> Example:
    """The targets are the answer and its end of turn."""
    if not (isinstance(row, dict) and isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str)):
        raise ValueError("a row needs the texts 'prompt' and 'completion'")
    question = [{"role": "user", "content": row["prompt"]}]
    answer = [{"role": "assistant", "content": row["completion"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(question + answer, tokenize=False).rstrip()
    if not whole.startswith(prompt):
        raise ValueError("this chat template rewrites the prompt once it is answered; train.py can take it")
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    answer_ids = tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
    targets = [IGNORED] * (len(prompt_ids) - 1) + answer_ids
    return list(zip(prompt_ids + answer_ids[:-1], targets, strict=True))


def read_examples(tokenizer: Any, file: str, max_length: int) -> list[Example]:
    examples = []
    for number, line in enumerate(Path(file).read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            examples.append(encode(tokenizer, json.loads(line)))
        except ValueError as error:
            sys.exit(f"{file}, line {number}: {error}")
        if len(examples[-1]) >= max_length:
            sys.exit(f"{file}, line {number}: the row has over {max_length} tokens")
    return examples or sys.exit(f"{file} has no rows")


def count_targets(examples: list[Example]) -> int:
    return sum(target != IGNORED for example in examples for _, target in example)


def score(model: Any, examples: list[Example], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each example, its summed loss and its number of right tokens. Sums, as means would depend on the batch."""
    padded = pad_sequence([torch.tensor(example) for example in examples], batch_first=True, padding_value=IGNORED)
    ids, targets = padded.to(device).unbind(-1)
    logits = model(input_ids=ids.clamp(min=0), attention_mask=ids != IGNORED, use_cache=False).logits.float()
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(targets).sum(1), (logits.argmax(-1) == targets).sum(1)


@torch.no_grad()
def evaluate(accelerator: Accelerator, model: Any, examples: list[Example]) -> dict[str, Any]:
    """Each batch is reduced to two numbers a row where it was computed. Only those are gathered, each row's once."""
    model = accelerator.unwrap_model(model).eval()  # DDP's wrapper would wait for ranks that have no batch.

    def reduce(batch: list[Example]) -> Any:
        losses, rights = score(model, batch, accelerator.device)
        return zip(losses.tolist(), rights.tolist(), strict=True)

    loss = right = 0
    for _, (row_loss, row_right) in reduce_rows(accelerator, examples, reduce, budget=BATCH_TOKENS):
        loss += row_loss
        right += row_right
    model.train()
    targets = count_targets(examples)
    return {"examples": len(examples), "tokens": targets, "loss": loss / targets, "token_accuracy": right / targets}


def train_step(accelerator: Accelerator, model: Any, optimizer: Any, examples: list[Example]) -> dict[str, float]:
    """One update on all ranks' examples."""
    mine = examples[accelerator.process_index :: accelerator.num_processes]
    weight = 1 if mine else 0  # A rank with no example must still join the sync, so it runs one for nothing.
    mine = mine or examples[:1]
    batches = cut_by_cost([len(example) for example in mine], BATCH_TOKENS)
    step_targets = count_targets(examples)
    my_loss = torch.zeros((), device=accelerator.device)
    for indices in batches:
        with nullcontext() if indices is batches[-1] else accelerator.no_sync(model):  # The ranks sync once a step.
            losses, _ = score(model, [mine[place] for place in indices], accelerator.device)
            loss = weight * losses.sum() / step_targets  # The whole step's count, so the split does not matter.
            accelerator.backward(loss * accelerator.num_processes)  # DDP divides by that again.
        my_loss += loss.detach()
    grad_norm = accelerator.clip_grad_norm_(model.parameters(), 1.0).item()
    if not math.isfinite(grad_norm):
        sys.exit("The gradient is not finite. Lower LEARNING_RATE.")
    optimizer.step()
    optimizer.zero_grad()
    return {"loss": distributed_concat(accelerator, my_loss).sum().item(), "grad_norm": grad_norm}


def learning_rate(step: int, total_steps: int) -> float:
    """Up, then down in a straight line. Steps count from 1."""
    warmup_steps = math.ceil(WARMUP * total_steps)
    if step <= warmup_steps:
        return LEARNING_RATE * step / warmup_steps
    return LEARNING_RATE * (total_steps - step + 1) / (total_steps - warmup_steps)


def main(name: str, train_file: str, eval_file: str, output: Path) -> None:
    if output.exists() and any(output.iterdir()):
        sys.exit(f"{output} is not empty. Choose another folder.")
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        mixed_precision="bf16" if has_bf16 else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    # Weights are fp32, as AdamW loses small updates in bf16.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).train()
    max_length = min(MAX_LENGTH, getattr(model.config, "max_position_embeddings", MAX_LENGTH))
    train_examples = read_examples(tokenizer, train_file, max_length)
    eval_examples = read_examples(tokenizer, eval_file, max_length)
    optimizer: Any = torch.optim.AdamW(model.parameters(), weight_decay=0)
    model, optimizer = accelerator.prepare(model, optimizer)
    set_seed(SEED, device_specific=True)  # For dropout.

    def log(line: dict[str, Any]) -> None:
        if accelerator.is_main_process:
            print(line, flush=True)
            output.mkdir(parents=True, exist_ok=True)
            with (output / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)

    steps = []  # Each is a set of rows, which depends on the seed alone.
    for epoch in range(EPOCHS):
        order = np.random.default_rng([SEED, epoch]).permutation(len(train_examples))
        steps += [order[start : start + BATCH_SIZE] for start in range(0, len(order), BATCH_SIZE)]

    evaluation = {"split": "eval", "set": "eval", "group": {}}
    log({"step": 0} | evaluation | evaluate(accelerator, model, eval_examples))
    for step, rows in enumerate(steps, 1):
        lr = optimizer.param_groups[0]["lr"] = learning_rate(step, len(steps))
        values = train_step(accelerator, model, optimizer, [train_examples[row] for row in rows])
        log({"step": step, "split": "train", "lr": lr} | values)
    log({"step": len(steps)} | evaluation | evaluate(accelerator, model, eval_examples))

    model = accelerator.unwrap_model(model)  # If DDP's wrapper outlived end_training, the exit could hang.
    if accelerator.is_main_process:
        model.save_pretrained(output)
        tokenizer.save_pretrained(output)
    accelerator.end_training()


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
