"""The stand-in refuses what a GPU refuses, so that a run which passes under it means something."""

import gpus
import pytest
import torch
from accelerate import Accelerator
from harness import Job
from stand_in import stand_in

from plainloop.gather import distributed_concat

REFUSED = {
    "a sum": lambda gpu, host: gpu + host,
    "a product": lambda gpu, host: host @ gpu,
    "joining": lambda gpu, host: torch.stack([gpu[0], host[0]]),
    "an index from the GPU": lambda gpu, host: host[gpu.long()],
    "values from the host": lambda gpu, host: gpu.__setitem__(gpu > 0, host),
    "a tensor from NumPy": lambda gpu, host: gpu * torch.from_numpy(host.numpy().copy()),
    "a tensor from bytes": lambda gpu, host: gpu * torch.frombuffer(bytearray(8), dtype=torch.float32),
    "a factory with no device": lambda gpu, host: gpu * torch.arange(2),
    "a copy back": lambda gpu, host: gpu * gpu.cpu(),
    "NumPy": lambda gpu, host: gpu.numpy(),
}


@pytest.mark.parametrize("mistake", REFUSED)
def test_it_refuses(mistake):
    with stand_in(), pytest.raises((RuntimeError, TypeError), match="device"):
        REFUSED[mistake](torch.ones(2, device="cuda"), torch.ones(2))


def test_it_allows_what_a_gpu_allows():
    with stand_in():
        gpu, host = torch.ones(2).cuda(), torch.ones(2)
        results = [gpu * host[0], gpu[host.long()], host.to(gpu), host.type_as(gpu), gpu.new_zeros(1)]
        assert all(result.is_cuda for result in results) and not host.copy_(gpu).is_cuda


def test_autocast_follows_cudas_lists():
    with stand_in("t4"), torch.autocast("cuda", torch.float16):
        gpu, host = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
        results = [gpu @ gpu, gpu.half().softmax(-1), gpu.half() * 2, host @ host]
    assert [result.dtype for result in results] == [torch.float16, torch.float32, torch.float16, torch.float32]


def test_the_backward_pass_takes_its_gradient_and_is_watched():
    class Careless(torch.autograd.Function):
        forward = staticmethod(lambda ctx, values: values.clone())
        backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(2))

    with stand_in():
        weight = torch.ones(2, device="cuda", requires_grad=True)
        (3 * weight).backward(torch.tensor([1.0, 2.0], device="cuda"))
        assert weight.grad.is_cuda and weight.grad.tolist() == [3, 6]
        assert torch.autograd.grad((5 * weight).sum(), weight)[0].is_cuda
        with pytest.raises(RuntimeError, match="same device"):
            Careless.apply(weight).sum().backward()


def exchange():
    gpus.enter()
    accelerator = Accelerator()
    for collective in (accelerator.gather, accelerator.reduce, torch.distributed.all_reduce):
        with pytest.raises(RuntimeError, match="device type cpu"):
            collective(torch.ones(1))
    gathered = distributed_concat(accelerator, torch.arange(accelerator.process_index + 1))
    accelerator.end_training()
    return gathered.tolist()


def test_a_collective_takes_no_tensor_from_the_host(tmp_path):
    assert Job(tmp_path, 2, exchange).values == [[0, 0, 1]] * 2


def test_a_host_tensor_that_is_planted_in_a_task_fails_the_run(project):
    project.module(
        "careless",
        """
        import torch
        from plainloop.tasks.causal_lm import CausalLM

        class Careless(CausalLM):
            def score(self, model, batch):
                scores = super().score(model, batch)
                scores.loss = scores.loss * torch.ones(len(batch.examples))
                return scores
        """,
    )
    project.keys |= {"task": "careless.Careless", "train__max_steps": 1}
    project.run("cpu")
    assert "Expected all tensors to be on the same device" in project.run(code=1, before=gpus.enter).output
