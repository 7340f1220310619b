"""The tiny model on a GPU, against the same run on the CPU. Without a GPU, the stand-in serves."""

import gpus
import plain
import pytest
import seeing
import torch
from gpus import GPUS

MOST = min(GPUS, 2) or 2  # Processes.


def on_gpus(project, processes, **keys):
    return gpus.run(project, "gpu", processes, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "processes", [1, pytest.param(2, marks=pytest.mark.skipif(MOST < 2, reason="Needs two GPUs."))]
)
@pytest.mark.in_ci("2")
def test_fp32_gives_the_run_and_the_texts_of_the_cpu(project, processes):
    project.keys |= {"eval__metrics": ["token_accuracy", "rouge"], "eval__generate__max_new_tokens": 8}
    gpu, cpu = on_gpus(project, processes, precision="fp32"), project.run()
    assert gpu.losses() == pytest.approx(cpu.losses(), abs=1e-4)
    assert gpu.scores()["loss"] == pytest.approx(cpu.scores()["loss"], abs=1e-4) and gpu.texts() == cpu.texts()


@pytest.mark.soak
@pytest.mark.parametrize("keys", [{}, {"precision": "fp16"}, {"model__lora": {"r": 2}}], ids=["auto", "fp16", "lora"])
def test_half_precision_stays_near_fp32_and_trains_fp32_weights(project, keys):
    project.keys |= {"train__lr": 1e-4, "eval__generate__always": True, "eval__generate__max_new_tokens": 4}
    gpu, cpu = on_gpus(project, MOST, **keys), project.run(**keys | {"precision": "fp32"})
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=0.02)
    assert {weight.dtype for weight in gpu.weights().values()} == {torch.float32}


@pytest.mark.skipif(not GPUS, reason="Tests of the configs see to this on the stand-in.")
def test_no_fast_path_gives_way(project):
    project.keys |= {"eval__generate": {"always": True, "max_new_tokens": 12}, "train__max_steps": 1}
    assert "Note: " not in on_gpus(project, 1).output


def test_shared_starts_sampling_rules_and_experts(project, model_folder):
    rows = [row | {"system": "the cat " * 50} for row in project.train_rows]
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("system", rows))
    generate = {"always": True, "max_new_tokens": 6, "samples": 2, "temperature": 0.7, "repetition_penalty": 1.2}
    project.keys |= {"model__name": model_folder("mixtral"), "eval__generate": generate, "train__lr": 1e-4}
    gpu, cpu = on_gpus(project, 1), project.run()
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=0.03) and len(gpu.predictions()[0]["samples"]) == 2
    assert '"peak_memory_gb"' in (gpu.path / "metrics.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not GPUS, reason="The stand-in has no FSDP.")
def test_a_sharded_run_is_the_run_of_the_cpu_and_resumes_there(project):
    project.keys |= {"eval__generate__always": True, "eval__generate__max_new_tokens": 4, "precision": "fp32"}
    project.keys |= plain.CONSTANT | {"train__lr": 1e-3}
    on_gpus(project, MOST, train__shard=True)
    moved, cpu = project.run("gpu", train__epochs=2), project.run(train__epochs=2)
    assert moved.losses() == pytest.approx(cpu.losses(), abs=1e-4) and moved.texts() == cpu.texts()


@pytest.mark.slow
@pytest.mark.skipif(not GPUS, reason="The stand-in has no FSDP.")
def test_evaluating_a_layer_at_a_time_gives_the_scores_of_whole_weights(project):
    project.keys |= {"eval__generate__always": True, "eval__generate__max_new_tokens": 4, "train__lr": 1e-4}
    by_layer = gpus.run(project, "layers", MOST, eval__shard=True)
    whole = gpus.run(
        project, "whole", MOST, data__train=None, model__name=str(by_layer.path / "final"), train__shard=True
    )
    assert "a layer at a time" in by_layer.output and "Note: " not in by_layer.output
    assert by_layer.scores()["loss"] == pytest.approx(whole.scores()["loss"], rel=1e-3)
    assert by_layer.texts() == whole.texts()


def test_qlora_stays_near_the_cpu_and_merges(project):
    pytest.importorskip("bitsandbytes")
    project.keys |= {"model__quantize": "nf4", "model__lora": {"r": 2, "merge": True}, "train__lr": 1e-4}
    gpu, cpu = on_gpus(project, 1), project.run()
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=0.03)
    assert plain.loss(*plain.load(gpu.path / "merged"), project.eval_rows).item() == pytest.approx(
        gpu.scores()["loss"], rel=0.03
    )


def test_pictures_give_the_run_of_the_cpu(project, model_folder):
    rows = seeing.shape_rows(project.folder, 6, 0) + project.eval_rows[:4]
    project.keys |= dict.fromkeys(["data__train", "data__eval"], project.write("rows", rows))
    project.keys |= {"task": "multimodal", "model__name": model_folder("gemma3"), "precision": "fp32"}
    project.keys |= {"eval__generate__always": True, "eval__generate__max_new_tokens": 4, "train__lr": 1e-4}
    gpu, cpu = on_gpus(project, 1), project.run()
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=2e-3)  # cuDNN's convolutions round to TF32.


@pytest.mark.soak
@pytest.mark.skipif(MOST < 2, reason="Needs two GPUs.")
def test_under_fp16_the_same_steps_overflow_on_any_number_of_processes(project):
    project.write("train", [row | {"weight": 50} for row in project.train_rows])
    project.keys |= {"task": "recipes.row_weights.RowWeights", "data__eval": {}, "precision": "fp16"}
    project.keys |= {"train__max_steps": 10} | plain.CONSTANT
    gpus.run(project, "moved", 2, train__max_steps=1)
    runs = [gpus.run(project, name, processes) for name, processes in (("one", 1), ("two", 2), ("moved", 1))]
    one, two, moved = ([line["grad_norm"] is None for line in run.lines("train")] for run in runs)
    assert one == two == moved and one[0] and not all(one)
    assert runs[0].output.count("overflowed in fp16") == sum(one)
