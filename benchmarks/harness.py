"""lm-evaluation-harness on a file of questions with choices: the peer in the benchmark, and the tests' reference."""

import tempfile
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.measure import data_folder
from plainloop.storage.files import read_json_lines


def examples_file() -> Path:
    return data_folder("arc", "quiz") / "train.jsonl"


@cache
def _five_examples() -> str:
    rows = islice(read_json_lines(examples_file()), 5)
    return "".join(f"{row['prompt']} {row['choices'][row['label']]}\n\n" for row in rows)


def with_five_examples(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"prompt": _five_examples() + row["prompt"]}


def load_harness(model: Any, tokenizer: Any, batch: int, questions: Path, shots: int) -> Any:
    """A function that runs it, and returns its line for each question. It writes the worked examples itself."""
    import lm_eval.evaluator
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    files = {"train": str(examples_file().absolute()), "test": str(questions)}
    settings = {"task": "quiz", "dataset_path": "json", "output_type": "multiple_choice", "num_fewshot": shots}
    settings |= {"dataset_kwargs": {"data_files": files, "cache_dir": tempfile.mkdtemp()}}
    settings |= {"test_split": "test", "fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}}
    settings |= {"doc_to_text": "prompt", "doc_to_choice": "choices", "doc_to_target": "label"}
    task, wrapped = ConfigurableTask(config=settings), HFLM(model, tokenizer=tokenizer, batch_size=batch)

    def run() -> list[dict[str, Any]]:
        samples = lm_eval.evaluator.evaluate(wrapped, {"quiz": task}, bootstrap_iters=0)["samples"]["quiz"]
        return [
            {"log_likelihoods": [pair[0] for pair in s["filtered_resps"]], "acc": s["acc"], "acc_norm": s["acc_norm"]}
            for s in sorted(samples, key=lambda sample: sample["doc_id"])
        ]

    return run
