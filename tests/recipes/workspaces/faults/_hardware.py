"""Stand-ins for what simulated GPUs lack: NVIDIA's own libraries, and streams that overlap."""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from unittest.mock import patch

import torch
from kiln_recipes.training.precision import PRECISIONS


def on_cpu(precision):
    return patch.dict(PRECISIONS, {precision: replace(PRECISIONS[precision], gpu_only=False)})


@contextmanager
def library(name, **submodules):
    modules = {name: module_from_spec(ModuleSpec(name, None, is_package=True))}
    for part, members in submodules.items():
        modules[f"{name}.{part}"] = module = module_from_spec(ModuleSpec(f"{name}.{part}", None))
        vars(module).update(members)
        setattr(modules[name], part, module)
    sys.modules.update(modules)
    yield
    for key in modules:
        del sys.modules[key]


def apex(adam=torch.optim.AdamW, norm=torch.nn.LayerNorm):
    return library("apex", normalization={"FusedLayerNorm": norm}, optimizers={"FusedAdam": adam})


def transformer_engine(works=True):
    class Linear(torch.nn.Linear):
        in_fp8 = False

        def forward(self, x):
            if self.in_fp8:
                x = x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()
            return super().forward(x)

        def get_extra_state(self):
            return None

    def autocast(enabled):
        return patch.object(Linear, "in_fp8", enabled and works)

    return library("transformer_engine", pytorch={"Linear": Linear, "autocast": autocast})


def cuda_streams(*times):
    """Events report these milliseconds: the origin, then each stream's start and end."""
    clock = iter(2 * times)

    class Event:
        def __init__(self, enable_timing):
            self.time = next(clock)

        def record(self):
            pass

        def elapsed_time(self, later):
            return later.time - self.time

    return patch.multiple(torch.cuda, Event=Event, Stream=object, stream=nullcontext)
