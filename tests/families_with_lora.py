"""A causal family under default LoRA, with frozen weights in bf16, against plain peft. Call it on the stand-in."""

import contextlib
import io
import tempfile
from pathlib import Path

import families
import peft
import pytest
import torch
from accelerate import Accelerator
from gpus import HALF_BOUND
from harness import evaluating, load_prepared, reduce_batch, save

from plainloop.batch import Batch
from plainloop.config import Config, Data, Eval, Generate, Lora, Model
from plainloop.data.fields import Fields
from plainloop.data.rows import Row
from plainloop.errors import UserError
from plainloop.runners.fp32 import in_fp32
from plainloop.tasks import load_task

FAILS_BY_ITSELF = "refused, as it fails in bf16 in plain transformers too"
NOT_READ_BACK = ", but peft cannot load the adapter that it saves"


def load_in_bf16(kind, folder):
    return families.KINDS[kind][1].from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False)


def try_without_us(kind, folder, accelerator):
    """Whether transformers can generate with the model in bf16. None if it cannot even run it so."""
    model, ids = load_in_bf16(kind, folder).to(accelerator.device), torch.arange(5, 25)[None].cuda()
    generates = None
    with contextlib.suppress(Exception), accelerator.autocast():
        model(input_ids=ids, attention_mask=torch.ones_like(ids))
        generates = False
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, pad_token_id=0)
        generates = True
    return generates


def check(kind, family):
    """Returns the path that the family takes. Raises UserError if it is refused, and AssertionError if it is wrong."""
    accelerator, rows = Accelerator(mixed_precision="bf16"), families.rows_for(kind)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as said:
        _, tokenizer = families.build(kind, family, folder)
        generates = try_without_us(kind, folder, accelerator)
        options = Eval(generate=Generate(max_new_tokens=families.NEW_TOKENS))
        task = load_task(Config("causal_lm", Model(folder, 128, lora=Lora()), Data("train.jsonl"), eval=options))
        if generates is None:
            with pytest.raises(UserError, match="Check precision"):
                load_prepared(accelerator, task)
            return FAILS_BY_ITSELF
        model = load_prepared(accelerator, task)
        assert torch.bfloat16 in {parameter.dtype for parameter in model.parameters()}
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # At zero, an adapter that is skipped would not show.
                parameter.data.normal_(0, 0.02)
        save(task, model, adapter := Path(folder, "adapter"))
        own = peft.PeftModel.from_pretrained(load_in_bf16(kind, folder).float(), adapter, torch_device="cpu").eval()
        learnt = {name: value.cpu() for name, value in model.state_dict().items() if "lora_" in name}
        is_read_back = all(value.equal(own.get_parameter(name)) for name, value in learnt.items())
        own.load_state_dict(learnt, strict=False)
        wanted = torch.stack([families.plain_row(kind, own, tokenizer, row)[0] for row in rows]).detach()

        examples = [example for row in rows for example in task.encode(Fields(Row("", row), {}, False))]
        batch = Batch(examples, task.collate(examples)).to(accelerator.device)
        with evaluating(accelerator, model, task), in_fp32(model):
            torch.testing.assert_close(task.score(model, batch).loss.float().cpu(), wanted, rtol=1e-4, atol=1e-4)
        with accelerator.autocast():
            total = task.score(model.train(), batch).objective
        total.backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        assert gradient.isfinite().all() and gradient.any(), "No gradient."
        for example in examples:
            example.new_tokens = families.NEW_TOKENS * generates
        with evaluating(accelerator, model, task):
            results = reduce_batch(accelerator, model, task, batch)
        assert abs(sum(result["loss"] for result in results) / wanted.sum() - 1) < HALF_BOUND, "Another loss in bf16."
    return families.path_of(task, model, said.getvalue()) + ("" if is_read_back else NOT_READ_BACK)
