"""The obvious computations that results are checked against: one row at a time, with whole logits."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(folder, dtype=torch.float32).eval(), AutoTokenizer.from_pretrained(folder)


def prompt_ids(tokenizer, row):
    messages = [{"role": "user", "content": row["prompt"]}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def logits_and_targets(model, tokenizer, row):
    prompt = prompt_ids(tokenizer, row)
    answer = tokenizer(row["completion"] + "<|im_end|>", add_special_tokens=False)["input_ids"]
    return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1], torch.tensor(answer)


def all_logits_and_targets(model, tokenizer, rows):
    logits, targets = zip(*(logits_and_targets(model, tokenizer, row) for row in rows), strict=True)
    return torch.cat(logits), torch.cat(targets)


def loss(model, tokenizer, rows, smoothing=0.0):
    return F.cross_entropy(*all_logits_and_targets(model, tokenizer, rows), label_smoothing=smoothing)


def generate(model, tokenizer, row, new_tokens, **options):
    ids = torch.tensor([prompt_ids(tokenizer, row)])
    stops = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    options = {"do_sample": False, "eos_token_id": stops, "pad_token_id": stops[0]} | options
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)
    return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
