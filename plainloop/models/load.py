"""Load a model and its parts by name, and turn the hub's many errors into one."""

import copy
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    logging,
)

from plainloop.config import Model, RunConfig
from plainloop.errors import UserError, brief
from plainloop.models.embeddings import grow_adapted_embeddings, has_adapter_on_embeddings
from plainloop.models.lora import embedding_layers, load_adapter
from plainloop.models.origins import BASE_CONFIG, HUB_ARGUMENTS, base_of, described_by, find_file, location_of
from plainloop.models.quantize import quantizing, settle_quantized
from plainloop.models.settings import read_settings
from plainloop.models.weights import is_new, mark_as_new, restore
from plainloop.tensors import HALF_DTYPES

# transformers types `decode` and its kin as unions over all their uses, which no caller can narrow.
Tokenizer = Any

# An adapter's folder has a part of its own if it has one of these files. Otherwise the part is its base's.
_PART_FILES = {
    "AutoConfig": [BASE_CONFIG, "config.json"],
    "AutoTokenizer": ["tokenizer_config.json"],
    "GenerationConfig": ["generation_config.json"],
    "AutoFeatureExtractor": ["preprocessor_config.json", "processor_config.json"],
    "AutoImageProcessor": ["preprocessor_config.json", "processor_config.json"],
    "AutoProcessor": ["preprocessor_config.json", "processor_config.json"],
}
# Else transformers fetches code from the hub: on a GPU by default, and anywhere if a folder's config names some.
NO_HUB_KERNELS = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
# These say how the weights are loaded and run, or name the labels, which the task takes from the stored config.
_NOT_SETTINGS = (
    *("dtype", "torch_dtype", "quantization_config", "attn_implementation", "experts_implementation", "use_kernels"),
    *("num_labels", "id2label", "label2id"),
)


def load_part(auto_class: Any, options: Model, held: Any = None, **arguments: Any) -> Any:
    """`auto_class.from_pretrained`, with those of model.kwargs that say where the files are; or else `held`."""
    if held is not None:
        return _with_settings(held, auto_class, arguments)
    options = described_by(options)
    if (base := base_of(options)) and (names := _PART_FILES.get(auto_class.__name__)):
        if not (file := next(filter(None, (find_file(options, name) for name in names)), None)):
            options = base
        elif auto_class is AutoConfig:
            options = Model(str(file), kwargs=base.kwargs)
    return _from_pretrained(auto_class, options, **arguments)


def _with_settings(part: Any, auto_class: Any, arguments: dict[str, Any]) -> Any:
    if not arguments:
        return part
    with tempfile.TemporaryDirectory() as folder:
        part.save_pretrained(folder)
        return auto_class.from_pretrained(folder, **arguments)


def load_model_config(options: Model) -> PreTrainedConfig:
    """The config that the model will have: with model.kwargs, such as a longer context, applied."""
    if isinstance(options.kwargs.get("token"), str):
        raise UserError(
            "model.kwargs holds a token, which would reach only some downloads. Remove it, and set the environment "
            "variable HF_TOKEN, or run `hf auth login`."
        )
    settings = {key: value for key, value in options.kwargs.items() if key not in (*HUB_ARGUMENTS, *_NOT_SETTINGS)}
    config = load_part(AutoConfig, options, **copy.deepcopy(settings))
    config._attn_implementation = config._experts_implementation = (
        None  # Even a model with no weights would fetch them.
    )
    return config


def _from_pretrained(auto_class: Any, options: Model, **arguments: Any) -> Any:
    try:
        return auto_class.from_pretrained(options.name, **location_of(options) | arguments)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise UserError(
            f"Cannot load the model '{options.name}': {brief(error)}\nCheck model.name, model.kwargs and the task. "
            "A gated or private model needs `hf auth login`; a first download needs the network."
        ) from None


def load_tokenizer(options: Model, held: Tokenizer | None = None, **arguments: Any) -> Tokenizer:
    if held is None and (own_eos := read_settings(options).get("eos_token")):  # The files name the end of turn.
        arguments = {"eos_token": own_eos} | arguments
    tokenizer = load_part(AutoTokenizer, options, held, **arguments)
    tokenizer.add_tokens(options.add_tokens)
    if template := options.chat_template:
        try:
            tokenizer.chat_template = template if "{" in template else Path(template).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"model.chat_template: cannot read it as a UTF-8 file ({brief(error)}).") from None
    return tokenizer


def load_generation_config(config: RunConfig) -> GenerationConfig:
    return load_part(GenerationConfig, config.model, getattr(config.given.model, "generation_config", None))


def listed_stops(config: RunConfig, model_config: PreTrainedConfig) -> list[int]:
    """The tokens that the model's generation config, or else its config, ends on."""
    try:
        found = load_generation_config(config).eos_token_id
    except UserError:
        found = getattr(model_config.get_text_config(), "eos_token_id", None)
    if found is None:
        return []
    return found if isinstance(found, list) else [found]


def position_limit(model_config: Any, tokenizer: Tokenizer) -> int:
    """The most tokens that the model takes."""
    text = model_config.get_text_config()
    positions = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None) or 0
    positions = positions if positions > 0 else 10**9
    # RoBERTa's family has two positions more than it can use; its tokenizer knows.
    return tokenizer.model_max_length if 0 < positions - tokenizer.model_max_length <= 2 else positions


def load_weights(auto_class: Any, options: Model, task_type: str | None = None, **arguments: Any) -> Any:
    """The model that `options` names, with its adapter if it is one."""
    described, base = described_by(options), base_of(options)
    arguments = NO_HUB_KERNELS | arguments
    if base and (file := find_file(described, BASE_CONFIG) or find_file(described, "config.json")):
        kernels = {key: arguments[key] for key in NO_HUB_KERNELS}
        config, arguments = AutoConfig.from_pretrained(file, return_unused_kwargs=True, **arguments)
        arguments = arguments | kernels | {"config": config, "dtype": config.dtype, "ignore_mismatched_sizes": True}
    if base:
        arguments = {key: value for key, value in arguments.items() if key not in ("revision", "subfolder")}
    arguments |= quantizing(options, arguments.get("dtype"))
    with quietly(bool(base)):  # What the base lacks comes from the adapter, and is checked there.
        model, found = _from_pretrained(auto_class, base or described, output_loading_info=True, **arguments)
    settle_quantized(model, arguments.get("dtype"))
    made_here = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    mark_as_new(tensor for name, tensor in model.named_parameters() if name in made_here)
    if base:
        if model.main_input_name != "pixel_values":
            grow_embeddings(model, len(load_part(AutoTokenizer, options)))
        if model.can_generate() and find_file(described, "generation_config.json"):
            model.generation_config = load_part(GenerationConfig, options)
        model = load_adapter(model, options, task_type)
    elif described is not options:
        restore(model, Path(options.name, "model.safetensors"))
    return model


def grow_embeddings(model: PreTrainedModel, tokens: int) -> None:
    with suppress(NotImplementedError, AttributeError):  # Not every model has a table of tokens.
        if tokens > len(embedding_layers(model)[0].weight):
            if has_adapter_on_embeddings(model):
                grow_adapted_embeddings(model, tokens)
            else:
                model.resize_token_embeddings(tokens)
            mark_as_new(parameter for layer in embedding_layers(model) for parameter in layer.parameters())


@contextmanager
def quietly(wanted: bool = True) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR if wanted else level)
    try:
        yield
    finally:
        logging.set_verbosity(level)


def frozen_copy(model: PreTrainedModel) -> Any:
    """The model as it is now, to compare with later. Frozen weights are shared, so under LoRA it takes no room."""
    shared = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    frozen = copy.deepcopy(model, shared).requires_grad_(False).eval()
    if hasattr(frozen, "disable_input_require_grads"):  # Gradient checkpointing asks for them.
        frozen.disable_input_require_grads()
    return frozen


def load_as_stored(load: Callable[[Any], PreTrainedModel], run_dtype: torch.dtype) -> PreTrainedModel:
    """For a model that is to be sharded. Its weights stay mapped from their files, and a rank reads only its share."""
    rng_state = torch.get_rng_state()
    model = load("auto")
    made_here = [*model.buffers(), *filter(is_new, model.parameters())]
    if run_dtype == torch.float32 and any(tensor.dtype in HALF_DTYPES for tensor in made_here):
        torch.set_rng_state(rng_state)
        return load(torch.float32)  # They were rounded, and would not be those of an unsharded run.
    for part in [model.config, *(getattr(model.config, key) for key in model.config.sub_configs)]:
        if part is not None:
            part.dtype = torch.float32  # As its saved weights will be.
    return model
