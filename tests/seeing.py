"""Tiny random models that see pictures, each with its family's own processor, and drawn shapes to show them."""

import copy
import random

import tiny
import torch
import transformers as tf
from PIL import Image, ImageDraw
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

SHAPES = ("circle", "square", "triangle")
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}


def draw(shape, generator, size=(32, 32)):
    picture = Image.new("RGB", size, "white")
    radius = min(size) * generator.uniform(0.36, 0.42)
    x, y = (side / 2 + generator.uniform(-1, 1) for side in size)
    pen, colour = ImageDraw.Draw(picture), tuple(generator.randrange(90) for _ in "rgb")
    if shape == "triangle":
        pen.polygon([(x, y - radius), (x - radius, y + radius), (x + radius, y + radius)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)([x - radius, y - radius, x + radius, y + radius], colour)
    return picture


def shape_rows(folder, count, seed):
    generator, rows = random.Random(seed), []
    for number in range(count):
        draw(shape := SHAPES[number % 3], generator).save(folder / (name := f"{seed}-{number}.png"))
        rows.append({"image": name, "prompt": "the", "completion": shape})
    return rows


def _template(image, start=""):
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}"
    return start + tiny.CHATML.replace("{{ m.content }}", parts)


def _tokenizer(added, **named):
    """It starts every text with BOS."""
    backend = Tokenizer.from_str(tiny.make_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(["<s>", *added])
    backend.post_processor = TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "extra_special_tokens": named}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def _llava(text):
    tokenizer, size = _tokenizer(["<image>"]), {"size": {"shortest_edge": 32}, "crop_size": 32}
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(**size), tokenizer, 8, "default", _template("<image>\n"), num_additional_image_tokens=1
    )
    ids = {"image_token_id": processor.image_token_id, "vision_feature_layer": -1}
    return processor, tf.LlavaConfig(vision_config=VISION, text_config=text | {"model_type": "llama"}, **ids)


def _llava_next(text):
    """A picture becomes a number of tiles that depends on its shape."""
    grids, size = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}, {"shortest_edge": 32}
    pictures = tf.LlavaNextImageProcessorPil(size=size, crop_size=32, **grids)
    processor = tf.LlavaNextProcessor(
        pictures, _tokenizer(["<image>"]), 8, "default", _template("<image>\n"), num_additional_image_tokens=1
    )
    ids = {"image_token_index": processor.image_token_id, "vision_feature_layer": -1}
    return processor, tf.LlavaNextConfig(vision_config=VISION, text_config=text, **ids, **grids)


def _mistral3(text):
    """A picture keeps its shape, and each line of its patches ends in a token."""
    pictures = tf.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
    processor = tf.PixtralProcessor(
        pictures, _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"]), 8, 2, _template("[IMG]")
    )
    vision = VISION | {"image_size": 64, "head_dim": 16}
    return processor, tf.Mistral3Config(
        vision_config=vision, text_config=text, image_token_index=processor.image_token_id
    )


def _gemma3(text):
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer, pictures = (
        _tokenizer(named.values(), **named),
        tf.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
    )
    processor = tf.Gemma3Processor(pictures, tokenizer, _template("<start_of_image>", "{{ bos_token }}"), 4)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()}
    text = text | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, tf.Gemma3Config(text_config=text, vision_config=VISION, mm_tokens_per_image=4, **ids)


def _qwen(text, kind):
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    marks |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer, family = _tokenizer(marks.values()), kind.title().replace("_Vl", "VL").replace("5VL", "5_VL")
    pictures = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 2048})
    videos = (tf.Qwen3VLVideoProcessor if kind == "qwen3_vl" else tf.Qwen2VLVideoProcessor)()
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = getattr(tf, f"{family}Processor")(pictures, tokenizer, videos, chat_template=template)
    vision = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
    vision |= {
        "qwen2_vl": {"embed_dim": 32},
        "qwen2_5_vl": {"out_hidden_size": 32, "intermediate_size": 32, "window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"out_hidden_size": 32, "intermediate_size": 32, "deepstack_visual_indexes": [0]},
    }[kind]
    text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    return processor, tf.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)


def save_model(folder, kind, **changes):
    ids = {"vocab_size": 330, "bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}
    text = copy.copy(tiny.DECODER) | ids | changes
    families = {"llava": _llava, "llava_next": _llava_next, "mistral3": _mistral3, "gemma3": _gemma3}
    processor, config = _qwen(text, kind) if "qwen" in kind else families[kind](text)
    torch.manual_seed(0)
    model = tf.AutoModelForMultimodalLM.from_config(config)
    with torch.no_grad():  # Else the picture would hardly matter to the answer.
        for name, parameter in model.named_parameters():
            if "projector" in name or "merger" in name:
                parameter.normal_(0, text["initializer_range"])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def own_results(folder, conversations, new_tokens, **options):
    """Each conversation's summed loss, its number of targets and its last answer, as the model alone gives them."""
    model = tf.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32).eval()
    processor, results = tf.AutoProcessor.from_pretrained(folder, **options), []
    arguments = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for messages in conversations:
        whole = processor.apply_chat_template(messages, **arguments)
        labels = torch.full_like(whole["input_ids"], -100)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = processor.apply_chat_template(messages[:turn], add_generation_prompt=True, **arguments)
            end = processor.apply_chat_template(messages[: turn + 1], **arguments)["input_ids"].shape[1] - 1
            start = prompt["input_ids"].shape[1]
            labels[:, start:end] = whole["input_ids"][:, start:end]  # All but the newline after the end of turn.
        with torch.no_grad():
            loss, count = model(**whole, labels=labels).loss.item(), int((labels >= 0).sum())
        ids = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False)[0, start:]
        results.append((loss * count, count, processor.decode(ids, skip_special_tokens=True)))
    return results


def turn(role, *parts):
    """A part is a text, or a picture."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}
