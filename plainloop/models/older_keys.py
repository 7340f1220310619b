"""A config.json with the keys of transformers 4 beside those of 5. vLLM and the GGUF converters read the older ones."""

import copy
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from plainloop.models.layers import BUILT_OTHERWISE

Values = dict[str, Any]

# For a family with a rotary base for each kind of layer: the older keys of the full and of the sliding layers.
_TWO_BASES = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}
# These refuse a rope_scaling with any other key.
_SCALING_KEYS = {
    "olmo": ("type", "factor"),
    "olmo2": ("type", "factor"),
    "phi3": ("type", "short_factor", "long_factor"),
    "phi4_multimodal": ("type", "short_factor", "long_factor"),
}
_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def with_older_keys(stored: Values, config: PreTrainedConfig) -> Values | None:
    """None if transformers 5 would then read another model, as where the older keys cannot say the same."""
    stored = _with_plain_floats(stored)
    both = _both_spellings(stored, config)
    try:
        found, wanted = (type(config).from_dict(copy.deepcopy(values)).to_dict() for values in (both, stored))
    except (StrictDataclassError, *BUILT_OTHERWISE):
        return None
    return both if _contains(found, wanted) else None


def _both_spellings(stored: Values, config: PreTrainedConfig) -> Values:
    both, family = dict(stored), config.model_type
    for key, part in vars(config).items():
        if isinstance(part, PreTrainedConfig) and isinstance(stored.get(key), dict):
            both[key] = _both_spellings(stored[key], part)
    both |= _older_rope(family, stored.get("rope_parameters") or {})
    renamed = {"torch_dtype": "dtype", "sliding_window_pattern": "_sliding_window_pattern"}
    if config.attribute_map.get("num_experts") == "num_local_experts":
        renamed["num_experts"] = "num_local_experts"
    both |= {older: stored[newer] for older, newer in renamed.items() if stored.get(newer)}

    if stored.get("tie_word_embeddings") and "text_config" in stored:  # It used to be read there alone.
        both["text_config"] = both["text_config"] | {"tie_word_embeddings": True}
    if family == "mt5" or stored.get("scale_decoder_outputs") is False:  # In T5's family, this key said both.
        both["tie_word_embeddings"] = False
    if family.startswith("modernbert"):  # Its first layer attends in full, and then every so many.
        both["global_attn_every_n_layers"] = [*stored["layer_types"], "full_attention"].index("full_attention", 1)
    if family == "granitemoehybrid":  # transformers 5 still reads the older names.
        both["layer_types"] = [_LAYER_TYPES.get(kind, kind) for kind in stored["layer_types"]]
    return both


def _older_rope(family: str, rope: Values) -> Values:
    if family in _TWO_BASES:
        full_key, sliding_key = _TWO_BASES[family]
        older = {sliding_key: rope["sliding_attention"]["rope_theta"], full_key: rope["full_attention"]["rope_theta"]}
        rope = rope["full_attention"]
    elif family.startswith("gpt_neox"):
        older = {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
    elif "rope_theta" in rope:
        older = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    else:
        return {}

    kind = rope.get("rope_type", "default")
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if kind != "default" or scaling.keys() - {"rope_type", "type"} or family == "mllama_text_model":  # It needs one.
        scaling = {"type": kind} | scaling
        older["rope_scaling"] = {key: scaling[key] for key in _SCALING_KEYS.get(family, scaling) if key in scaling}
    return older


def _with_plain_floats(value: Any) -> Any:
    """transformers 5 writes infinity as a mapping, and reads both forms."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:
        return float(value["__float__"])
    if isinstance(value, dict):
        return {key: _with_plain_floats(part) for key, part in value.items()}
    return list(map(_with_plain_floats, value)) if isinstance(value, list) else value


def _contains(found: Any, wanted: Any) -> bool:
    if not (isinstance(found, dict) and isinstance(wanted, dict)):
        return found == wanted
    found = {"partial_rotary_factor": 1.0} | found
    if found.get("tie_word_embeddings") and "text_config" in wanted:  # Now the whole model's key is the one read.
        wanted = wanted | {"text_config": wanted["text_config"] | {"tie_word_embeddings": True}}
    return all(key in found and _contains(found[key], value) for key, value in wanted.items())
