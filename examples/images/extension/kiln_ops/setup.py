import os

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

# A build sees no GPU, so torch.cuda.is_available() cannot decide this.
if os.environ.get("FORCE_CUDA") == "1":
    sources = ["squared_relu.cpp", "squared_relu_kernel.cu"]
    extension = CUDAExtension("kiln_ops", sources, define_macros=[("WITH_CUDA", None)])
else:
    extension = CppExtension("kiln_ops", ["squared_relu.cpp"])

setup(
    name="kiln-ops",
    version="1.0",
    install_requires=["torch"],
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
)
