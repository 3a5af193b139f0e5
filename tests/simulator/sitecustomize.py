"""With this folder on PYTHONPATH, the simulator's Python half starts when torch starts CUDA."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def start():
    from simulated_cuda import dispatch, sizes

    dispatch.install()
    sizes.shrink()


class TorchCudaLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        module._lazy_call(start)


class TorchCudaFinder:
    """Importing torch here would hide when, and in which process, the recipes import it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch.cuda":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = TorchCudaLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchCudaFinder)
