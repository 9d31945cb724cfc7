"""A GPU's rules on a CPU: it refuses operations on mixed devices, and counts waits for the device.

Memory that the code asks to put on `cuda` is tagged, and its tensors then report that device. It says nothing
about speed, CUDA graphs or the GPU's own kernels.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CUDA, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
MEMORY = 8 * 2**30
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value to go on, or to know the result's shape.
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
DRIVER = {
    "is_available": True,
    "current_device": 0,
    "device_count": 1,
    "get_device_capability": (9, 0),
    "get_device_name": "a fake GPU",
    "get_arch_list": ["sm_90"],
    "get_device_properties": SimpleNamespace(total_memory=MEMORY),
    "get_per_process_memory_fraction": 1.0,
    "is_bf16_supported": False,  # Triton's interpreter has none.
    "mem_get_info": (MEMORY, MEMORY),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
    "empty_cache": None,
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "set_rng_state": None,
}


def is_tagged(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def tagged(result):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().on_gpu = True
    return result


def tensors_in(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Operations(TorchDispatchMode):
    """`waits` counts reads by the host, and copies from main memory, which also wait for the stream."""

    def __init__(self):
        super().__init__()
        self.waits, self.is_copying = 0, False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, packet = options or {}, function.overloadpacket
        given = tensors_in(arguments, options)
        if not given and not self.is_copying and torch._C._current_graph_task_id() >= 0:
            return tagged(function(*arguments, **options))  # Autograd makes its zeros on the true device.
        if self.is_copying or not any(map(is_tagged, given)):
            return function(*arguments, **options)
        if packet in (aten.copy_, aten._foreach_copy_):
            self.waits += not all(map(is_tagged, given))
            return function(*arguments, **options)
        if packet in INDEXING and is_tagged(arguments[0]):  # Indices may come from main memory.
            indices = tensors_in(arguments[1])
            self.waits += any(index.dtype == torch.bool or not is_tagged(index) for index in indices)
            given = tensors_in(arguments[2:])
        if any(tensor.ndim and not is_tagged(tensor) for tensor in given):
            raise RuntimeError(f"{function} got tensors on both cuda and cpu")
        self.waits += packet in WAITING
        if packet in (aten.mm, aten.addmm) and "dtype" in function._overloadname:  # Only CUDA has these.
            return tagged(packet(*(tensor.float() for tensor in tensors_in(arguments)), **options))
        return tagged(function(*arguments, **options))


class Transfers(TorchFunctionMode):
    """Turns each request for `cuda` into tagged main memory."""

    def __init__(self, operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        on_gpu = bool(arguments) and isinstance(arguments[0], torch.Tensor) and is_tagged(arguments[0])
        if name == "backward":  # A mode is off inside what it intercepts, and a backward pass needs it.
            with self:
                return torch.overrides.redispatch_function(function, types, arguments, options)
        if name in ("to", "cpu"):
            return self._move(arguments[0], on_gpu, *(arguments[1:] if name == "to" else [CPU]), **options)
        if name in ("numpy", "__array__") and on_gpu:
            raise TypeError("can't convert a cuda tensor to numpy")
        self.operations.waits += name == "tolist" and on_gpu
        device = options.get("device") or (CUDA if name == "new_tensor" and on_gpu else None)
        if device is None or torch.device(device).type == "meta":
            return function(*arguments, **options)
        with self._copying():
            result = function(*arguments, **options | {"device": CPU})
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._move(result, is_tagged(result), device)
        return tagged(result) if torch.device(device).type == "cuda" else result

    def _move(self, tensor, on_gpu, *arguments, copy=False, **options):
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
        if arguments and isinstance(arguments[0], torch.Tensor) and is_tagged(arguments[0]):
            device = CUDA
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        if device is None or (device.type == "cuda") == on_gpu:
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self.operations.waits += 1
        with self._copying():
            result = tensor.to(dtype or tensor.dtype, copy=True)
        return result if on_gpu else tagged(result)

    @contextmanager
    def _copying(self):
        self.operations.is_copying = True
        try:
            yield
        finally:
            self.operations.is_copying = False


@contextmanager
def fake_gpu(monkeypatch):
    """Gives the `Operations`. Only this package sees the card: other libraries would call its driver."""
    from triton.runtime.interpreter import GridExecutor

    def ours(answer, real):
        return lambda *given, **options: answer if is_our_call() else real(*given, **options)

    for name, answer in DRIVER.items():
        monkeypatch.setattr(torch.cuda, name, ours(answer, getattr(torch.cuda, name)))
    for name, answer in {"device": CUDA, "is_cuda": True, "is_cpu": False}.items():
        real = getattr(torch._C.TensorBase, name)

        def get(self, answer=answer, real=real):
            return answer if is_tagged(self) and torch._C._len_torch_function_stack() else real.__get__(self)

        monkeypatch.setattr(torch.Tensor, name, property(get), raising=False)

    def launch(self, *given, real=GridExecutor.__call__, **options):
        if not all(map(is_tagged, tensors_in(given))):
            raise RuntimeError(f"{self.fn.__name__} got a tensor on cpu")
        with _disable_current_modes(), torch.overrides._pop_mode_temporarily():
            return real(self, *given, **options)

    monkeypatch.setattr(GridExecutor, "__call__", launch)
    with Operations() as operations, Transfers(operations):
        yield operations


def is_our_call():
    return sys._getframe(2).f_globals["__name__"].startswith("rlhf.")
