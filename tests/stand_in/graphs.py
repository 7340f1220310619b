"""A CUDA graph's rules. A capture records operators and changes nothing. A replay runs no Python, and reads and writes
the very tensors of the capture."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, outputs in self.calls:
                for output, new in zip(tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True):
                    if torch.is_tensor(output) and new is not output:
                        output.copy_(new)


class _Recording(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.overwritten = graph, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, parameters = kwargs or {}, function._schema.arguments
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.overwritten.append((given[parameter.name], given[parameter.name].clone()))
        outputs = function(*args, **kwargs)
        self.graph.calls.append((function, args, kwargs, outputs))
        return outputs


@contextmanager
def capturing(gpu, graph, capture_error_mode="global"):
    recording, before = _Recording(graph), gpu.refuses_waits
    try:
        gpu.refuses_waits = True
        with recording:
            yield
    finally:
        gpu.refuses_waits = before
        with torch._C.DisableTorchFunction():
            for tensor, values in reversed(recording.overwritten):
                tensor.copy_(values)
