import random
import re
from functools import partial

import pytest
import torch
from harness import Job

from plainloop.hardware import cpu_matmul
from plainloop.hardware.cpu_matmul import use_fastest_cpu_matmul


def largest_errors():
    """In a process of its own, as the kernels stay replaced. fp64 never takes the new path, so it is the reference."""
    if not use_fastest_cpu_matmul():
        return None
    torch.manual_seed(0)
    generator, errors = random.Random(0), []
    for _ in range(30):
        rows, inputs, outputs = (generator.choice(sizes) for sizes in ([0, 1, 7, 40, 300], [3, 640], [1, 513]))
        tensors = [torch.randn(rows, 2 * inputs)[:, ::2], torch.randn(outputs, inputs), torch.randn(outputs)]
        slope, with_bias = torch.randn(rows, outputs), generator.random() < 0.5
        results = []
        for dtype in (torch.float32, torch.float64):
            leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors[: 2 + with_bias]]
            output = torch.nn.functional.linear(*leaves)
            gradients = torch.autograd.grad((output * slope).sum() + output.sum(), leaves)
            scaled = torch.addmm(slope.to(dtype), leaves[0], leaves[1].T, beta=0.5, alpha=2)
            results.append(
                [output, scaled, *gradients, *torch.autograd.grad((leaves[0] @ leaves[1].T).sum(), leaves[1])]
            )
        errors += [float((a - b).detach().norm() / (1 + b.detach().norm())) for a, b in zip(*results, strict=True)]
    with torch.profiler.profile() as profile:
        torch.randn(40, 640) @ torch.randn(513, 640).T
    return max(errors), {event.key for event in profile.key_averages()}


def test_products_and_gradients_equal_those_in_double_precision(tmp_path):
    [result] = Job(tmp_path, 1, largest_errors).values
    if result is None:
        pytest.skip("Needs an x86 processor.")
    error, operations = result
    assert error < 1e-5 and "mkldnn::_linear_pointwise" in operations


def multiply_every_layout():
    torch.manual_seed(0)
    wide = torch.randint(-9, 10, (48, 96)).float()  # Small whole numbers, whose products are exact.
    layouts = [wide[:, :48].contiguous(), wide[:, :48], wide[:, ::2], wide[:1, :48].expand(48, 48)]
    layouts += [layout.T for layout in layouts]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        pairs = [(left, right) for left in layouts for right in [*layouts, wide[:, :1], wide.T[:48, :1]]]
        return [float((cpu_matmul._onednn(a, b) - a.double() @ b.double()).abs().max()) for a, b in pairs]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Needs oneDNN.")
def test_no_layout_falls_to_the_reference_kernel(tmp_path):
    job = Job(tmp_path, 1, multiply_every_layout)
    [errors] = job.values
    kernels = re.findall(r",exec,cpu,(?:inner_product|matmul),([^,]+)", job.output)
    assert max(errors) == 0 and len(kernels) == len(errors)
    assert not [kernel for kernel in kernels if kernel.startswith("ref")]


def pretend_amd(operator):
    torch.cpu.get_capabilities = lambda: {"sse4a": True}
    if operator != "as it is":
        cpu_matmul._onednn = (
            (lambda a, b, *_: a @ b + 1) if operator == "wrong" else lambda a, b: torch.ops.mkldnn.gone(a, b)
        )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="Needs oneDNN.")
def test_it_is_announced_can_be_turned_off_and_falls_back(project):
    def run(operator, **keys):
        return project.evaluate(f"{operator}{len(keys)}", before=partial(pretend_amd, operator), **keys).output

    assert "with oneDNN" in run("as it is") and "oneDNN" not in run("as it is", fast_cpu_matmul=False)
    for output in map(run, ("wrong", "missing")):
        assert "torch's own is used" in output and "with oneDNN" not in output
