"""Tiny random models, and rows for them."""

import json
import random
from functools import cache

import torch
import transformers
import transformers as tf
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from tokenizers.processors import TemplateProcessing

WORDS = "the a cat dog sat ran on under red blue mat tree and then quickly home".split()  # noqa: SIM905
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DECODER = {
    **{"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 256},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3},
}
BART = {
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3, "dropout": 0.0},
}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
KINDS = {
    "llama": (tf.AutoModelForCausalLM, DECODER),
    "qwen3": (tf.AutoModelForCausalLM, DECODER | {"tie_word_embeddings": True}),
    "gpt2": (tf.AutoModelForCausalLM, {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3} | NO_DROPOUT),
    "gemma2": (tf.AutoModelForCausalLM, DECODER | {"final_logit_softcapping": 3.0, "sliding_window": 8}),
    "gemma3_text": (
        tf.AutoModelForCausalLM,
        DECODER | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "granite": (tf.AutoModelForCausalLM, DECODER | {"logits_scaling": 4.0}),
    "mixtral": (tf.AutoModelForCausalLM, DECODER | {"num_local_experts": 4}),
    "mamba": (tf.AutoModelForCausalLM, {"hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}),
    "t5": (
        tf.AutoModelForSeq2SeqLM,
        {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        | {"decoder_start_token_id": 0},
    ),
    "bart": (tf.AutoModelForSeq2SeqLM, BART | {"decoder_start_token_id": 0, "forced_eos_token_id": None}),
    "whisper": (
        tf.AutoModelForSpeechSeq2Seq,
        BART | {"max_source_positions": 100, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
    "deberta-v2": (
        tf.AutoModel,
        ENCODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3},
    ),
    "distilbert": (
        tf.AutoModelForMaskedLM,
        {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "initializer_range": 0.3}
        | {"dropout": 0.0, "attention_dropout": 0.0, "qa_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "vit": (tf.AutoModel, ENCODER | {"image_size": 16, "patch_size": 8, "initializer_range": 0.3}),
    "bert": (tf.AutoModel, ENCODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}),
}


def sentence(generator, most=12):
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most)))


def chat_rows(count, seed=0):
    generator = random.Random(seed)
    return [
        {"prompt": sentence(generator, 20), "completion": sentence(generator), "kind": generator.choice("abc")}
        for _ in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@cache
def _vocabulary():
    generator, vocabulary = random.Random(0), ByteLevelBPETokenizer()
    texts = [sentence(generator) + " user assistant system" for _ in range(200)]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|notimestamps|>"]
    vocabulary.train_from_iterator(texts, 320, special_tokens=special, show_progress=False)
    return vocabulary._tokenizer


def make_tokenizer(template=CHATML, **special):
    """It has no pad token, and its end of turn is not its EOS: the awkward case is the usual one here."""
    special = {"eos_token": "<|endoftext|>"} | special
    return tf.PreTrainedTokenizerFast(tokenizer_object=_vocabulary(), chat_template=template, **special)


def with_closing_token(tokenizer):
    """A copy that ends every text with EOS, as an encoder-decoder's does."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = TemplateProcessing("$A <|endoftext|>", None, [("<|endoftext|>", 0)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")


def with_marks(tokenizer):
    """A copy that marks texts and pairs as BERT's does, and has a mask token."""
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    marks = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    pair = "<|im_start|> $A <|im_end|> $B <|im_end|>"
    backend.post_processor = TemplateProcessing("<|im_start|> $A <|im_end|>", pair, marks)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|endoftext|>", mask_token="<|notimestamps|>"
    )


def save_model(folder, kind, template=True, dtype="float32", **changes):
    tokenizer = make_tokenizer(CHATML if template else None)
    auto_class, sizes = KINDS[kind]
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0}
    ids["pad_token_id"] = None if auto_class is tf.AutoModelForCausalLM else 0
    torch.manual_seed(0)
    model = auto_class.from_config(tf.AutoConfig.for_model(kind, **sizes | ids | changes))
    if kind == "whisper":
        tf.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    if kind == "distilbert":
        tokenizer = with_marks(tokenizer)
    if kind == "vit":
        tokenizer = tf.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def shaped(layers=28, device="meta", **changes):
    """Qwen3-0.6B's shape."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**sizes | changes, num_hidden_layers=layers, tie_word_embeddings=True)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config)


TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
)
