"""A device that computes on the CPU, but refuses what a GPU refuses: mixed devices, and `.numpy()`.

Importing this changes torch for the whole process, so only a process of its own may do so.
"""

import os

import torch
from accelerate import PartialState
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "pretend"
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
operations = 0


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, **layout, device=f"{NAME}:0")
        tensor.host = host
        return tensor

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return OnDevice(parts["host"])

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.host.tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def storage(self):  # Saving asks where a tensor lives, to find shared weights.
        return self.host.untyped_storage()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        global operations
        operations += 1
        kwargs = kwargs or {}
        checked = (args[0], *args[2:]) if function in _TAKE_HOST_INDICES else (args, kwargs)
        on_host = [x for x in tree_leaves(checked) if torch.is_tensor(x) and not isinstance(x, cls) and x.ndim]
        if on_host and function is not aten.copy_.default:
            raise RuntimeError(f"{function} was given tensors on both the CPU and {NAME}")
        host_args, host_kwargs = tree_map_only(cls, lambda x: x.host, (args, kwargs))
        device = host_kwargs.pop("device", None)
        result = function(*host_args, **host_kwargs)
        if (device and device.type != NAME) or (function is aten.copy_.default and not isinstance(args[0], cls)):
            return result
        wrapped = tree_map_only(torch.Tensor, cls, result)
        if "out" in kwargs:  # It may have been given another shape.
            return wrapped
        return wrapped if result is None else return_and_correct_aliasing(function, args, kwargs, wrapped)


def _made_on_the_host(function):
    def make(*args, **kwargs):
        return OnDevice(function(*args, **kwargs | {"device": torch.device("cpu"), "pin_memory": False}))

    return make


_setup_privateuseone_for_python_backend(NAME, Backend())
_kernels = torch.library.Library("aten", "IMPL")
for _factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    *(getattr(aten.arange, n) for n in ("default", "start", "start_step")),
):
    _kernels.impl(_factory, _made_on_the_host(_factory), "PrivateUse1")
_kernels.impl("_copy_from", lambda source, target, *_: (target.host.copy_(source), target)[1], "PrivateUse1")
torch._C._accelerator_isAllocatorInitialized = lambda: False  # A backend in Python has none.
torch.autograd.set_multithreading_enabled(False)
os.environ["ACCELERATE_TORCH_DEVICE"] = NAME
PartialState.default_device = torch.device(NAME)
