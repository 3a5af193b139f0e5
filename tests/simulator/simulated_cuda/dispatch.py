"""Wraps every CUDA operator of torch.

torch's own host code runs first. It checks devices, types and shapes, allocates the outputs, and
launches kernels that do nothing. Then the operator's CPU twin fills the outputs.
"""

import ctypes
import threading
import warnings
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch

from .twins import TWIN_ONLY, TWINS

CPU = torch.device("cpu")
# These launch no kernel.
UNTOUCHED = {
    "_efficientzerotensor", "_fused_sdp_choice", "_local_scalar_dense", "_pin_memory", "empty",
    "empty_strided", "is_pinned", "is_set_to", "record_stream", "resize_", "set_",
}  # fmt: skip

runtime = ctypes.PyDLL("libcuda.so.1")
library = torch.library.Library("aten", "IMPL")
thread = threading.local()


def install():
    # copy_ has one kernel for all devices, which launches CUDA's directly.
    names = [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are replaced
        for name in names:
            namespace, _, rest = name.partition("::")
            if namespace == "aten" and rest.partition(".")[0] not in UNTOUCHED:
                library.impl(rest, Operator(name), "CUDA", with_keyset=True)


class Operator:
    def __init__(self, name):
        self.host_code = torch.library.get_kernel(name, "CUDA")
        self.name, _, self.overload = name.removeprefix("aten::").partition(".")

    @cached_property
    def op(self):
        return getattr(getattr(torch.ops.aten, self.name), self.overload or "default")

    def __call__(self, keys, *args, **kwargs):
        args = self._with_scalars_as_tensors(args)
        if self.name in TWIN_ONLY:
            return self._run_twin_only(args, kwargs)
        if self.op.is_view or getattr(thread, "in_host_code", False):
            return self.host_code.call_boxed(keys, *args, **kwargs)

        # The twin writes to copies, because host code may clear or overwrite the originals.
        twin_args, twin_kwargs = list(on_host(args)), on_host(kwargs)
        for place, key in self._written(twin_args, twin_kwargs):
            place[key] = each_tensor(torch.clone, place[key])
        with _in_host_code():
            outputs = self.host_code.call_boxed(keys, *args, **kwargs)
        values = self._run_twin(twin_args, twin_kwargs)

        if written := self._written(args, kwargs):
            copies = self._written(twin_args, twin_kwargs)
            _fill([place[key] for place, key in written], [place[key] for place, key in copies])
        else:
            _fill(outputs, values)
        return outputs

    def _run_twin(self, args, kwargs):
        is_random = torch.Tag.nondeterministic_seeded in self.op.tags
        with torch._C._DisableAutocast(), _gpu_randomness() if is_random else nullcontext():
            return TWINS.get(self.name, self.op)(*args, **kwargs)

    def _run_twin_only(self, args, kwargs):
        device = _one_device(self.name, args)
        values = self._run_twin(on_host(args), on_host(kwargs))
        if self._written(args, kwargs):
            return args[0]
        outputs = each_tensor(lambda value: torch.empty_like(value, device=device), values)
        _fill(outputs, values)
        return outputs

    def _written(self, args, kwargs):
        """Where the arguments are that the operator writes to, as (args or kwargs, key)."""
        return [
            (args, index) if index < len(args) else (kwargs, argument.name)
            for index, argument in enumerate(self.op._schema.arguments)
            if argument.is_write and (index < len(args) or argument.name in kwargs)
        ]

    def _with_scalars_as_tensors(self, args):
        """The 2 of `x * 2` is a tensor in C++, and reaches Python as a number."""
        return [
            torch.tensor(value, dtype=torch.result_type(_first_tensor(args), value))
            if isinstance(value, int | float) and isinstance(argument.type, torch.TensorType)
            else value
            for value, argument in zip(args, self.op._schema.arguments, strict=False)
        ]


def on_host(value):
    """The same memory, seen as the CPU's."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    memory = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(alias, *layout)


def each_tensor(change, value):
    if isinstance(value, list | tuple):
        return type(value)([each_tensor(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def _first_tensor(values):
    return next(value for value in values if isinstance(value, torch.Tensor))


def _fill(outputs, values):
    """A twin may leave out the last outputs, if only the backward operator would read them."""
    if isinstance(outputs, list | tuple):
        for output, value in zip(outputs, values, strict=False):
            _fill(output, value)
    elif isinstance(outputs, torch.Tensor) and values is not None and outputs.numel():
        on_host(outputs).detach().copy_(values.reshape(outputs.shape))


def _one_device(name, args):
    """The check that host code would make. Scalars and lists of indices may be on the CPU."""
    devices = {arg.device for arg in args if torch.is_tensor(arg) and (arg.is_cuda or arg.dim())}
    if len(devices) > 1 or CPU in devices:
        found = ", ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}: {found}")
    return devices.pop()


@contextmanager
def _in_host_code():
    thread.in_host_code = True
    runtime.simulator_enter_operator()
    try:
        yield
    finally:
        runtime.simulator_leave_operator()
        thread.in_host_code = False


@contextmanager
def _gpu_randomness():
    """Random values follow the GPU's generator, which host code advances, and leave the CPU's."""
    gpu = torch.cuda.default_generators[torch.cuda.current_device()]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((gpu.initial_seed(), gpu.get_offset())) % 2**32)
        yield
