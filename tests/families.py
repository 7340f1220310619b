"""Any family of models that the installed transformers has, shrunk, and checked against itself one row at a time."""

import contextlib
import inspect
import io
import random
import tempfile
from pathlib import Path

import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from accelerate import Accelerator
from harness import evaluating, load_prepared, reduce_batch, save
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto as auto

from plainloop.batch import Batch
from plainloop.config import Config, Data, Eval, Generate, Model
from plainloop.data.fields import Fields
from plainloop.data.rows import Row
from plainloop.tasks import load_task

# For each kind: the task, the class that builds the model, and the families.
KINDS = {
    "causal": ("causal_lm", tf.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "tower": ("causal_lm", tf.AutoModelForMultimodalLM, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
    "seq2seq": ("seq2seq", tf.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "classes": (
        "classification",
        tf.AutoModelForSequenceClassification,
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "tags": (
        "token_classification",
        tf.AutoModelForTokenClassification,
        auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    ),
}
LAYERS, NEW_TOKENS, VOCABULARY = 4, 5, 384
# A config's value is replaced if its key ends so. Windows and chunks are shorter than the rows.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: """hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim hidden_dim intermediate_size
        ffn_dim d_ff d_inner n_inner dff intermediate_dim projection_dim word_embed_proj_dim lru_width pooler_fc_size
        intermediate_size_mlp output_dim dim""",
    4: """attention_heads num_heads n_head n_heads num_experts num_local_experts n_routed_experts linear_num_key_heads
        linear_num_value_heads num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers
        depth""",
    2: """num_key_value_heads num_kv_heads n_kv_heads num_experts_per_tok num_experts_per_token top_k moe_topk
        top_k_experts moe_k""",
    8: """head_dim d_kv d_head kv_channels rotary_dim lora_rank state_size d_state hidden_size_per_layer_input
        chunk_size head_size""",
    1: "n_group num_expert_group topk_group n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    12: "sliding_window attention_chunk_size attention_window_size index_topk window_size",
    256: "max_position_embeddings n_positions max_target_positions",
}
SIZES = sorted(((end, size) for size, ends in SIZES.items() for end in ends.split()), key=lambda pair: -len(pair[0]))
MIXED = ["linear_attention", "full_attention"] * 2
OWN_SIZES = {  # Where the general rule gives no working model.
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_no_repeat_ngram_size": 0},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 32}},
    "glm5_next": {"text_config": {"index_topk": 16}},
    "granitemoehybrid": {"layer_types": MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mistral4": {"head_dim": 16},
    "moshi": {"sliding_window": 256},  # As in the real one, no row is longer: only its cache has the window.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
}
UNSET = {"num_experts_per_tok": 2, "head_dim": 8, "n_routed_experts": 4, "num_key_value_heads": 4}
UNSET |= {"n_shared_experts": 1}


class NotBuilt(Exception):
    """The shrunk model does not run in plain transformers, so there is nothing to compare with."""


def shrink(config, own):
    values, changed = config.to_dict(), {}
    depth = next((values[key] for key in ("num_hidden_layers", "num_layers", "n_layer") if key in values), None)
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == depth}
    kinds = [str([value[layer] for value in lists.values()]) for layer in range(depth if lists else 0)]
    firsts = sorted({kinds.index(kind) for kind in kinds})  # So that each kind of layer stays.
    kept = [firsts[n % len(firsts)] for n in range(LAYERS)] if firsts else []
    for key, value in values.items():
        size = next((size for end, size in SIZES if key == end or key.endswith(f"_{end}")), None)
        if key == "per_layer_config":
            changed["global_head_dim"] = 8
        elif isinstance(vars(config).get(key), tf.PreTrainedConfig):
            changed[key] = {k: v for k, v in value.items() if k != "per_layer_config"} | shrink(
                getattr(config, key), own.get(key, {})
            )
        elif key in lists:
            changed[key] = [size if size and isinstance(value[n], int) else value[n] for n in kept]
        elif size is not None and type(value) is int and (value > size or size == 256):
            changed[key] = size
        elif isinstance(value, float) and any(part in key for part in ("drop", "jitter", "noise")):
            changed[key] = 0.0
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changed[key] = 0 if key.startswith(("pad", "bos", "eos", "decoder")) else VOCABULARY - 1 - len(changed) % 60
    if "qk_rope_head_dim" in values:  # Latent attention has no grouped heads.
        changed |= {"num_key_value_heads": 4} | ({"qk_head_dim": 16} if "qk_head_dim" in values else {})
    if "mamba_d_head" in values or "mamba_n_heads" in values:
        changed |= {"mamba_n_heads": 4, "mamba_d_head": 16} | ({"mamba_d_ssm": 64} if "mamba_d_ssm" in values else {})
    changed |= {key: size for key, size in UNSET.items() if values.get(key, 0) is None}
    for rope in [values.get("rope_parameters") or {}]:
        if "rope_theta" in rope and ("mrope_section" in rope or "mrope" in inspect.getsource(type(config))):
            changed["rope_parameters"] = rope | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    return changed | {
        key: value for key, value in own.items() if not isinstance(changed.get(key), dict) or "rope" in key
    }


def build(kind, family, folder, **changes):
    auto_class, tokenizer = KINDS[kind][1], tiny.make_tokenizer()
    config_class = tf.CONFIG_MAPPING[family]
    default = config_class()
    sizes = shrink(default, OWN_SIZES.get(family, {})) | changes
    if kind in ("classes", "tags"):
        sizes |= {"id2label": dict(enumerate("abc")), "pad_token_id": 0}
    if kind == "causal" and hasattr(default, "is_decoder"):
        sizes = {"is_decoder": True} | sizes
    if kind == "seq2seq":
        sizes |= {"decoder_start_token_id": 1}
    if kind == "classes" and default.is_encoder_decoder:  # These read the row's closing token.
        tokenizer = tiny.with_closing_token(tokenizer)
        sizes |= {"eos_token_id": 0, "pad_token_id": 3, "decoder_start_token_id": 1}
    config = config_class(**sizes)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > 60e6:
            raise ValueError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # Large enough for position to matter, and no gate stays shut.
        if parameter.is_floating_point():
            parameter.data += torch.randn_like(parameter) * (0.7 / max([32, *parameter.shape[-1:]]) ** 0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model, found = auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, use_kernels=False)
    assert not found["missing_keys"], "It does not load what it has saved."
    return model.eval(), tokenizer


def rows_for(kind):
    generator = random.Random(0)
    texts = [" ".join(generator.choices(tiny.WORDS, k=count)) for count in (17, 2, 8, 3, 5, 4)]
    pairs = list(zip([texts[0], texts[1], texts[0][:20] + texts[2]], texts[3:], strict=True))
    if kind == "classes":
        return [{"text": text, "label": label} for (text, _), label in zip(pairs, "abc", strict=True)]
    if kind == "tags":
        return [{"tokens": text.split(), "tags": generator.choices("abc", k=len(text.split()))} for text, _ in pairs]
    return [dict(zip(("source", "target") if kind == "seq2seq" else ("prompt", "completion"), p)) for p in pairs]  # noqa: B905


def plain_row(kind, model, tokenizer, row):
    """The row's summed loss, and a function that gives its prediction."""

    def inputs(ids):
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}

    def generate(ids, start, stops):
        options = {
            "max_new_tokens": NEW_TOKENS,
            "do_sample": False,
            "eos_token_id": stops,
            "pad_token_id": 0,
            "num_beams": 1,
        }
        return tokenizer.decode(model.generate(**inputs(ids), **options)[0, start:], skip_special_tokens=True)

    if kind == "classes":
        logits = model(**inputs(tokenizer(row["text"])["input_ids"])).logits
        return F.cross_entropy(logits, torch.tensor(["abc".index(row["label"])])), lambda: "abc"[logits.argmax()]
    if kind == "tags":
        encoded = tokenizer(row["tokens"], is_split_into_words=True)
        firsts = [encoded.word_ids().index(word) for word in range(len(row["tags"]))]
        logits = model(**inputs(encoded["input_ids"])).logits[0, firsts]
        loss = F.cross_entropy(logits, torch.tensor(list(map("abc".index, row["tags"]))), reduction="sum")
        return loss, lambda: ["abc"[label] for label in logits.argmax(-1)]
    if kind == "seq2seq":
        source, target = (tokenizer(row[key])["input_ids"] for key in ("source", "target"))
        logits = model(**inputs(source), decoder_input_ids=torch.tensor([[1, *target[:-1]]]), use_cache=False).logits[0]
        return F.cross_entropy(logits, torch.tensor(target), reduction="sum"), lambda: generate(source, 1, [0])
    turn = [{"role": "user", "content": row["prompt"]}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
    answer = tokenizer(row["completion"] + "<|im_end|>")["input_ids"]
    logits = model(**inputs(prompt + answer)).logits[0, -len(answer) - 1 : -1]
    return F.cross_entropy(logits, torch.tensor(answer), reduction="sum"), lambda: generate(prompt, len(prompt), [0, 2])


def gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


class NoRows(list):
    parts = None


def check(kind, family, **changes):
    """Returns the path that the family takes. Raises UserError if it is refused, and AssertionError if it is wrong."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as said:
        rows = rows_for(kind)
        try:
            own, tokenizer = build(kind, family, folder, **changes)
            losses, predict = zip(*(plain_row(kind, own, tokenizer, row) for row in rows), strict=True)
            sum(losses).backward()
            assert gradient(own).isfinite().all(), "Its own gradient is not finite."
        except Exception as error:
            raise NotBuilt(f"{type(error).__name__}: {error}") from error
        try:
            predictions = [function() for function in predict]
        except Exception:
            predictions = None  # It has a loss, but transformers cannot generate with it.

        generate = Generate(max_new_tokens=NEW_TOKENS)
        config = Config(KINDS[kind][0], Model(folder, 128), Data("train.jsonl"), eval=Eval(generate=generate))
        accelerator, task = Accelerator(cpu=True), load_task(config)
        task.study([NoRows()])
        model = load_prepared(accelerator, task)
        examples = [example for row in rows for example in task.encode(Fields(Row("", row), {}, False))]
        for example in examples:
            example.new_tokens = NEW_TOKENS if example.prompt and predictions else 0
        with evaluating(accelerator, model, task):
            results = reduce_batch(accelerator, model, task, Batch(examples, task.collate(examples)))
        wanted = torch.stack(losses).detach()
        torch.testing.assert_close(torch.tensor([result["loss"] for result in results]), wanted, rtol=1e-4, atol=1e-4)
        assert not predictions or [result["prediction"] for result in results] == predictions, "Other predictions."

        for example in examples:
            example.new_tokens = 0
        # In evaluation mode, as some families draw random numbers in training whatever their config says.
        task.score(model.eval(), Batch(examples, task.collate(examples))).objective.backward()
        if type(model) is type(own):
            assert (gradient(model) - gradient(own)).norm() <= 1e-3 * gradient(own).norm(), "Another gradient."
        task.score(model.train(), Batch(examples, task.collate(examples))).objective.backward()
        save(task, model, Path(folder, "saved"))
        before, after = (load_file(Path(folder, name, "model.safetensors")) for name in ("", "saved"))
        assert sum(map(torch.numel, before.values())) <= sum(map(torch.numel, after.values())), "Not saved whole."
    return path_of(task, model, said.getvalue()) + ("" if predictions else ", loss only")


def path_of(task, model, said):
    path = (
        "packed"
        if getattr(task.runner_for(model), "packed", False)
        else "row by row"
        if "run one at a time" in said
        else "padded"
    )
    path = "unpadded" if getattr(task.runner_for(model), "skips_padding", False) else path
    path += ", first token" * bool(getattr(task.runner_for(model), "first_token_linears", None))
    path += ", generating row by row" * ("generates one row" in said)
    return path + ", whole logits" * ("chunked head does not" in said)
