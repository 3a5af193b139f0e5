// Importing the module `kiln_ops` registers torch.ops.kiln_ops.squared_relu.
#include <Python.h>

#include <ATen/ops/empty_like.h>
#include <ATen/ops/relu.h>
#include <torch/library.h>

static at::Tensor on_cpu(const at::Tensor& input) { return at::relu(input).square(); }

TORCH_LIBRARY(kiln_ops, library) { library.def("squared_relu(Tensor input) -> Tensor"); }

TORCH_LIBRARY_IMPL(kiln_ops, CPU, library) { library.impl("squared_relu", &on_cpu); }

#ifdef WITH_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

void launch_squared_relu(const float* input, float* output, int64_t size, cudaStream_t stream);

static at::Tensor on_gpu(const at::Tensor& strided) {
  const c10::cuda::CUDAGuard guard(strided.device());
  const at::Tensor input = strided.contiguous();
  at::Tensor output = at::empty_like(input);
  if (input.numel() > 0) {
    launch_squared_relu(input.data_ptr<float>(), output.data_ptr<float>(), input.numel(),
                        c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
  return output;
}

TORCH_LIBRARY_IMPL(kiln_ops, CUDA, library) { library.impl("squared_relu", &on_gpu); }
#endif

PyMODINIT_FUNC PyInit_kiln_ops() {
  static PyModuleDef module = {PyModuleDef_HEAD_INIT, "kiln_ops", nullptr, -1, nullptr};
  return PyModule_Create(&module);
}
