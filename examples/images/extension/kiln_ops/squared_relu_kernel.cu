// This file includes nothing of torch, because nvcc reads it once for each architecture.
#include <cstdint>

constexpr int THREADS = 256;

__global__ void squared_relu_kernel(const float* input, float* output, int64_t size) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < size) {
    const float value = input[index];
    output[index] = value < 0 ? 0 : value * value;
  }
}

void launch_squared_relu(const float* input, float* output, int64_t size, cudaStream_t stream) {
  const auto blocks = static_cast<unsigned>((size + THREADS - 1) / THREADS);
  squared_relu_kernel<<<blocks, THREADS, 0, stream>>>(input, output, size);
}
