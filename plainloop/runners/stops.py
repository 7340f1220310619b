"""The tokens that end a model's text."""

from transformers import PreTrainedModel

from plainloop.console import say
from plainloop.models.load import Tokenizer
from plainloop.runners.base import RunnerOptions
from plainloop.runners.decoding import Decoder


def own_stops(model: PreTrainedModel) -> list[int]:
    stops = model.generation_config.eos_token_id
    return stops if isinstance(stops, list) else [stops]


def make_decoder(model: PreTrainedModel, options: RunnerOptions, end_of_turn_ids: list[int]) -> Decoder:
    """Its stops are written into the generation config, so that the saved model stops in plain transformers too."""
    found = [*own_stops(model), options.tokenizer.eos_token_id, *end_of_turn_ids]
    stop_ids = list(dict.fromkeys(token for token in found if token is not None))
    model.generation_config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids
    return Decoder(options.tokenizer, model.generation_config, options.generate, stop_ids, options.seed)


def note_frozen_end_of_turn(model: PreTrainedModel, tokenizer: Tokenizer, end_of_turn_ids: list[int]) -> None:
    """A base model's rows for its template's end of turn are often as they were initialized."""
    head = model.get_output_embeddings()
    if head is None or any(weight.requires_grad for weight in head.parameters()):
        return
    for token in end_of_turn_ids:
        norms = head.weight[[token, *range(100)]].float().norm(dim=1)
        if token not in own_stops(model) or norms[0] < 0.01 * norms.median():
            name = tokenizer.convert_ids_to_tokens(token)
            say(
                f"Note: the model may never learn to stop. It seems not to know {name} as an end, and that "
                f"token's weights are frozen. To train them, set model.add_tokens: ['{name}']."
            )
