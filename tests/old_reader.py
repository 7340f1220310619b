"""Run under transformers 4.57: for each folder, say whether it gives the logits and token ids in its expected.pt."""

import json
import sys
import warnings
from pathlib import Path

import torch

sys.modules["kernels"] = None  # The installed one needs a newer huggingface_hub.
import transformers  # noqa: E402


def read(folder):
    expected = torch.load(Path(folder, "expected.pt"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if [tokenizer(text)["input_ids"] for text in expected["texts"]] != expected["ids"]:
        return "other token ids"
    chat = expected.get("chat")
    if chat and tokenizer.apply_chat_template(chat, add_generation_prompt=True) != expected["prompt"]:
        return "another prompt"
    if "logits" not in expected:
        return "same"
    if not hasattr(transformers, expected["class"]):
        return "unknown"
    model, loading = getattr(transformers, expected["class"]).from_pretrained(folder, output_loading_info=True)
    if loading["missing_keys"]:
        return f"lacks {loading['missing_keys'][0]}"
    logits = model.eval()(**expected["inputs"]).logits
    error = ((logits - expected["logits"]).norm() / expected["logits"].norm()).item()
    defaults = model.config.to_diff_dict().keys() - json.loads(Path(folder, "config.json").read_text()).keys()
    return "same" if error < 1e-4 else f"logits differ by {error:.1e}, with defaults for {sorted(defaults)}"


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    results = []
    for folder in sys.argv[1:]:
        try:
            results.append(read(folder))
        except Exception as error:
            results.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    print(json.dumps(results))
