// Calls that have nothing to do here. They ignore their arguments, so no header is included.

#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }
#define MAKES_A_HANDLE(name)           \
  extern "C" int name(void **handle) { \
    *handle = new char;                \
    return 0;                          \
  }

// No work is ever pending.
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)

SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(cudaDeviceEnablePeerAccess)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// cuBLAS. As with kernels, the values come from the twin of the operator that calls it.
MAKES_A_HANDLE(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasDgemm_v2)
SUCCEEDS(cublasDgemmStridedBatched)
SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)

MAKES_A_HANDLE(cublasLtCreate)
SUCCEEDS(cublasLtMatmul)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

extern "C" int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *,
                                              void *, int, void *, int *algorithms_found) {
  *algorithms_found = 1;
  return 0;
}

SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister)
