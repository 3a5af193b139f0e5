// The CUDA runtime and driver. A GPU's memory is the host's, and all work ends before its call does.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <utility>

#include "settings.h"

struct CUstream_st {};
struct CUevent_st {
  std::chrono::steady_clock::time_point recorded;
};

namespace {

constexpr int DRIVER_VERSION = 13000;
constexpr size_t ALIGNMENT = 512;

// How many operators this thread is in whose values a CPU twin supplies.
thread_local int operators_entered = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaDeviceProp properties_of(int device) {
  const bool is_t4 = setting("SIMULATED_MODEL", "H100") == "T4";
  cudaDeviceProp gpu{};
  // The first word is what keeps these results out of certificates.
  std::strcpy(gpu.name, is_t4 ? "Simulated Tesla T4" : "Simulated NVIDIA H100 80GB HBM3");
  gpu.major = is_t4 ? 7 : 9;
  gpu.minor = is_t4 ? 5 : 0;
  gpu.totalGlobalMem = size_t{is_t4 ? 15u : 80u} << 30;
  gpu.multiProcessorCount = is_t4 ? 40 : 132;
  gpu.maxThreadsPerMultiProcessor = is_t4 ? 1024 : 2048;
  gpu.maxBlocksPerMultiProcessor = is_t4 ? 16 : 32;
  gpu.sharedMemPerMultiprocessor = gpu.sharedMemPerBlockOptin = (is_t4 ? 64 : 227) << 10;
  gpu.l2CacheSize = (is_t4 ? 4 : 50) << 20;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 64 << 10;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxGridSize[0] = INT_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = 65535;
  gpu.pciBusID = gpu.uuid.bytes[0] = visible_gpus().at(device);
  return gpu;
}

bool is_taken_by_another_job() {
  static const auto taken = gpu_numbers(setting("SIMULATED_TAKEN", ""));
  return std::count(taken.begin(), taken.end(), current_gpu());
}

template <typename Target, typename Value>
cudaError_t answer(Target *target, Value value) {
  *target = value;
  return cudaSuccess;
}

cudaError_t allocate(void **memory, size_t bytes) {
  return posix_memalign(memory, ALIGNMENT, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t copy(void *to, const void *from, size_t bytes) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}

// No kernel computes anything. Without a twin its output would be garbage, so that is an error.
cudaError_t launch() {
  if (operators_entered) return cudaSuccess;
  std::fputs("simulator: a kernel was launched outside any operator that has a twin\n", stderr);
  return last_error = cudaErrorNotSupported;
}

}  // namespace

extern "C" {

void simulator_enter_operator() { ++operators_entered; }
void simulator_leave_operator() { --operators_entered; }

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
  if (const int error = std::stoi(setting("SIMULATED_START_ERROR", "0"))) return cudaError_t(error);
  *count = visible_gpus().size();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= visible_gpus().size()) return cudaErrorInvalidDevice;
  return answer(&current_device, device);
}

cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, DRIVER_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int one, int other) { return answer(can, one != other); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  return answer(properties, properties_of(device));
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
  const auto gpu = properties_of(device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, gpu.minor);
    case cudaDevAttrMultiProcessorCount: return answer(value, gpu.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, gpu.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX: return answer(value, gpu.maxGridSize[0]);
    case cudaDevAttrWarpSize: return answer(value, gpu.warpSize);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, gpu.sharedMemPerBlockOptin);
    default: return answer(value, 0);
  }
}

CUresult cuDriverGetVersion(int *version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuCtxGetCurrent(CUcontext *context) { return CUresult(answer(context, CUcontext(&current_device))); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *active) {
  *flags = 0;
  return CUresult(answer(active, 1));
}

// Memory

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  return is_taken_by_another_job() ? cudaErrorDevicesUnavailable : allocate(memory, bytes);
}

cudaError_t cudaFree(void *memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) { return allocate(memory, bytes); }
cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  return answer(free, *total = properties_of(current_device).totalGlobalMem);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *) {
  return answer(attributes, cudaPointerAttributes{});
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes, cudaStream_t) {
  return copy(to, from, bytes);
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  return answer(stream, new CUstream_st);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return answer(event, new CUevent_st); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return answer(&event->recorded, std::chrono::steady_clock::now());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const std::chrono::duration<float, std::milli> elapsed = end->recorded - start->recorded;
  return answer(milliseconds, elapsed.count());
}

// Kernels

cudaError_t __cudaLaunchKernel() { return launch(); }
cudaError_t cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t) { return launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *, const void *, void **) { return launch(); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *kernel, const void *) {
  const auto gpu = properties_of(current_device);
  *kernel = {};
  kernel->ptxVersion = kernel->binaryVersion = 10 * gpu.major + gpu.minor;
  return answer(&kernel->maxThreadsPerBlock, gpu.maxThreadsPerBlock);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}

}  // extern "C"
