"""CPU tensors that follow a CUDA GPU's rules. Each storage has a place, the host or the GPU, and values are real."""

import re
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode

HOST, GPU = torch.device("cpu"), torch.device("cuda", 0)
HALF = (torch.float16, torch.bfloat16)
# These take tensors from both places on a real GPU too.
CROSSING = {"copy_", "__set__", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}
MOVING = {"to", "cpu", "cuda", "type_as"}
COLLECTIVES = {"all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "broadcast", "reduce"}
COLLECTIVES |= {"gather", "scatter", "reduce_scatter_tensor", "all_to_all", "send", "recv", "isend", "irecv"}
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "masked_select"}
PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}


@cache
def autocast_list(name):
    """The operators under one of CUDA's autocast rules, from the header that torch was built with."""
    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()
    macro = re.search(rf"#define AT_FORALL_{name}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
    return frozenset(re.findall(r"_\((\w+)", macro))


def autocast_type(name, options):
    """What CUDA's autocast casts a function's inputs to, if anything."""
    if not torch.is_autocast_enabled("cuda") or options.get("out") is not None:
        return None
    if name in autocast_list("LOWER_PRECISION_FP") or name in PRODUCTS or name == "multi_head_attention_forward":
        return torch.get_autocast_dtype("cuda")
    if name in autocast_list("FP32") or name in ("cross_entropy", "__pow__"):
        return torch.float32
    if name in autocast_list("FP32_SET_OPT_DTYPE") or name == "norm":
        return None if options.get("dtype") else torch.float32
    return None


def rounded_to_tf32(tensor):
    """Ten bits of mantissa. The gradient passes through."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = ((tensor.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return tensor + (rounded - tensor.detach())


def named(device):
    return f"cuda:{device}" if type(device) is int else device


def storage_of(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()  # Under vmap, a tensor wraps the real one.


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [] if value.is_meta else [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, list | tuple) else []


def mapped(function, args, options):
    def one(value):
        return function(value) if isinstance(value, torch.Tensor) else value

    args = [type(value)(map(one, value)) if type(value) in (list, tuple) else one(value) for value in args]
    return args, {key: one(value) for key, value in options.items()}


class Gpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.places = WeakKeyDictionary()
        self.default_place = HOST  # Of tensors that were made out of sight: by NumPy, from a file, or by autograd.
        self.refuses_waits = False  # As in the capture of a CUDA graph. Copies from the host are refused too.

    def place_of(self, tensor):
        return self.places.setdefault(storage_of(tensor), self.default_place)

    def put(self, result, place):
        """A storage that has a place keeps it, as after an operation in place."""
        for tensor in tensors_in(result):
            self.places.setdefault(storage_of(tensor), place)
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, options = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("_parse_to", "device"):
            return function(*map(named, args[:1]), *args[1:], **options)
        if name in ("backward", "grad"):
            return self.differentiate(function, args, options)
        tensors = tensors_in([args, options])
        place = GPU if GPU in [self.place_of(tensor) for tensor in tensors] else HOST
        if name in MOVING and tensors and tensors[0] is args[0]:
            return self.move(name, args, options)
        self.check(function, args, tensors, place)
        if (name in WAITING and place is GPU) or (name in ("tensor", "as_tensor") and options.get("device") == GPU):
            self.wait(name)

        if (asked := torch.device(named(options.get("device")) or "meta").type) != "meta":
            place, options["device"] = GPU if asked == "cuda" else HOST, HOST
        options.pop("pin_memory", None)
        if place is GPU:
            args, options = self.as_the_gpu_computes(name, args, options)
        result = args[0].clone() if name == "pin_memory" else function(*args, **options)
        if name == "as_tensor" and tensors and result is tensors[0] and self.place_of(result) is not place:
            result = result.clone()
        return self.put(result, place)

    def wait(self, name):
        if self.refuses_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation, in {name}")

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and not tensor.is_meta and self.place_of(tensor) is GPU:
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        value = getter(tensor)
        return self.put(value, self.place_of(tensor)) if name == "grad" and value is not None else value

    def check(self, function, args, tensors, place):
        name = function.__name__
        on_host = [tensor for tensor in tensors if self.place_of(tensor) is HOST]
        if name in COLLECTIVES and "distributed" in (getattr(function, "__module__", None) or ""):
            if on_host:
                raise RuntimeError(f"No backend type associated with device type cpu, in {name}")
        elif name in ("numpy", "__array__") and place is GPU:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("__getitem__", "__setitem__"):
            if self.place_of(args[0]) is HOST and any(self.place_of(i) is GPU and i.ndim for i in tensors_in(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            is_index_put = name == "__setitem__" and tensors_in(args[1])  # A plain slice is assigned by copying.
            if is_index_put and any(
                self.place_of(v) is not self.place_of(args[0]) and v.ndim for v in tensors_in(args[2])
            ):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        elif place is GPU and name not in CROSSING:
            joins = name in ("cat", "stack")  # Other functions take a scalar from the host.
            if any(tensor.ndim or joins for tensor in on_host):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def as_the_gpu_computes(self, name, args, options):
        if dtype := autocast_type(name, options):
            castable = (torch.float32, *HALF)
            args, options = mapped(
                lambda tensor: tensor.to(dtype) if tensor.dtype in castable else tensor, args, options
            )
        elif name in PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args, options = mapped(rounded_to_tf32, args, options)
        if wide := options.get("out_dtype") if name in PRODUCTS else None:  # Only a GPU has this argument.
            args, options = [tensor.to(wide) for tensor in args], {}
        if name == "histc":  # A GPU counts integers too.
            args = [args[0].float(), *args[1:]]
        if name in ("all_gather_into_tensor", "all_gather_single"):  # NCCL minds only the sizes, and gloo the shapes.
            args = [args[0].view(-1), args[1].view(-1), *args[2:]]
        return args, options

    def move(self, name, args, options):
        tensor, *rest = args
        if name in ("cpu", "cuda"):
            device, dtype = torch.device(name), None
        elif rest and isinstance(rest[0], torch.Tensor):
            device, dtype = rest[0].device if rest[0].is_meta else self.place_of(rest[0]), rest[0].dtype
        else:
            parsed = {key: named(value) for key, value in options.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*map(named, rest), **parsed)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        place = self.place_of(tensor) if device is None else GPU if device.type == "cuda" else HOST
        if place is not self.place_of(tensor):
            self.wait(name)
        copies = options.get("copy", False) or place is not self.place_of(tensor)
        layout = options.get("memory_format") or torch.preserve_format
        return self.put(torch.Tensor.to(tensor, dtype or tensor.dtype, copy=copies, memory_format=layout), place)

    def differentiate(self, function, args, options):
        """torch would run the backward pass outside this mode, and with it custom functions and recomputed layers."""
        run_backward, outer_place = torch.autograd._engine_run_backward, self.default_place

        def watched(*arguments, **more):
            torch.autograd._engine_run_backward = run_backward
            with self:
                return run_backward(*arguments, **more)

        self.default_place = self.place_of(tensors_in([args, options])[0])
        torch.autograd._engine_run_backward = watched
        try:
            return self.put(function(*args, **options), self.default_place)
        finally:
            torch.autograd._engine_run_backward, self.default_place = run_backward, outer_place
