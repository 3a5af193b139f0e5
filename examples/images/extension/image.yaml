description: A torch extension in C++ and CUDA, compiled against the base's own torch
parent: pytorch
steps:
  - pip: ./kiln_ops
    build:
      isolation: false
      requires: [ninja]
      env: {MAX_JOBS: 2}
    except: cuda
  # NGC has nvcc, and the built-in base does not. Its `cuda-toolkit` picks the matching wheels.
  - pip: ./kiln_ops
    build:
      isolation: false
      requires: [ninja, "cuda-toolkit[nvcc,crt,nvvm,cccl]"]
      env: {MAX_JOBS: 2}
    only: cuda
