"""Muon for the matrices of the layers, and AdamW for the rest: embeddings, the head, norms and stacked experts."""

from dataclasses import dataclass

from torch.optim import Muon, Optimizer
from transformers import PreTrainedModel

from plainloop.config import limited
from plainloop.errors import UserError
from plainloop.models.layers import layers_of
from plainloop.tasks.causal_lm import CausalLM
from plainloop.training.optimizer import make_optimizer


class MuonTask(CausalLM):
    @dataclass
    class Options:
        lr: float | None = limited(None, above=0)  # Muon's peak rate. null: train.lr.

    def optimizers(self, model: PreTrainedModel) -> list[Optimizer]:
        train = self.config.train
        in_layers = dict.fromkeys(weight for layer in layers_of(model) for weight in layer.parameters())
        hidden = [weight for weight in in_layers if weight.requires_grad and weight.ndim == 2]
        if not hidden:
            raise UserError("Muon finds no matrix to train in this model's layers. Use task: causal_lm.")
        # Its updates are scaled to the size of AdamW's, so that one rate serves both.
        muon = Muon(hidden, self.options.lr or train.lr, train.weight_decay, adjust_lr_fn="match_rms_adamw")

        adamw, taken = make_optimizer(model, train), set(hidden)
        for group in adamw.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in taken]
        return [muon, adamw]
