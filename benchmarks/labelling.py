"""One measurement of labelling a file: python -m benchmarks.labelling SETTING MODEL INPUT FLAGS...

SETTING is `plainloop`, or JSON with the `batch` size of transformers' pipeline, and whether to `sort` its rows.
Both sides read the file, and write their answers.
"""

import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator

import predict
from benchmarks.measure import hand_back, measured
from plainloop.config import RunConfig
from plainloop.hardware.processes import accelerator_options, configure_process
from plainloop.prediction.answers import Questions, load_trained_task
from plainloop.prediction.output import Output
from plainloop.prediction.settings import config_for_predicting
from plainloop.storage.files import read_json_lines
from plainloop.tasks import load_task


def ours(config: RunConfig, path: Path) -> dict[str, Any]:
    accelerator = Accelerator(**accelerator_options(config.precision))
    configure_process(accelerator, config)
    task = load_trained_task(config)
    model, evaluator = predict.load_evaluator(accelerator, task)
    with measured() as result:
        questions = Questions(config)
        with closing(Output(path, task, questions, "predict", overwrite=False)) as output:
            predict.label_file(evaluator, model, questions, output)
    return result


def pipeline(task: Any, setting: dict[str, Any], source: str, output: Path) -> dict[str, Any]:
    is_chat = "text" in task.produces
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    kind: Any = "text-generation" if is_chat else "text-classification"
    run = transformers.pipeline(kind, task.config.model.name, dtype=dtype)
    options = {"do_sample": False, "max_new_tokens": task.config.eval.generate.max_new_tokens} if is_chat else {}
    with measured() as result:
        texts = [row["text"] for row in read_json_lines(Path(source))]
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]) if setting.get("sort") else 0)
        inputs = [[{"role": "user", "content": texts[index]}] if is_chat else texts[index] for index in order]
        found = dict(zip(order, run(inputs, batch_size=setting.get("batch", 1), **options), strict=True))
        answers = [
            found[n][0]["generated_text"][-1]["content"] if is_chat else found[n]["label"] for n in sorted(found)
        ]
        output.write_text("".join(json.dumps({"prediction": answer}) + "\n" for answer in answers))
    return result


def main(side: str, name: str, source: str, *flags: str) -> None:
    config, _ = config_for_predicting(name, source, list(flags))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output.jsonl")
        if side == "plainloop":
            result = ours(config, output)
        else:
            result = pipeline(load_task(config), json.loads(side), source, output)
        texts = [line["prediction"] for line in read_json_lines(output)]
    hand_back(result | {"losses": [], "texts": texts, "matmul_rate": 1, "operations": 0})


if __name__ == "__main__":
    main(*sys.argv[1:])
