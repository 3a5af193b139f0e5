#!/bin/sh
# Builds the library into the folder $1, inside an image on the `cuda` base.
set -eu
wheels=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# Its name is the driver's, so that whoever loads the driver gets it too. The runtime wheel's
# headers lack crt/, which Triton's wheel has.
g++ -std=c++20 -O1 -Wall -Werror -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$1/libcuda.so.1" \
    -isystem "$wheels/nvidia/cu13/include" -isystem "$wheels/nvidia/nccl/include" \
    -isystem "$wheels/torch/include" -idirafter "$wheels/triton/backends/nvidia/include" \
    "$(dirname "$0")"/*.cpp
