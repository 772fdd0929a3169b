#pragma once

#include "gpu/library.h"

namespace ft::gpu {

// Where NVIDIA's libraries get installed: the toolkit, conda and pip.
inline const std::vector<std::string> kLibraryFolders = {
    "$CUDA_HOME/lib64",
    "/usr/local/cuda/lib64",
    "$CONDA_PREFIX/lib",
    "$CONDA_PREFIX/lib/python3*/site-packages/nvidia/*/lib",
    "$VIRTUAL_ENV/lib/python3*/site-packages/nvidia/*/lib",
    "$HOME/.local/lib/python3*/site-packages/nvidia/*/lib",
    "/usr/local/lib/python3*/*-packages/nvidia/*/lib"};

}  // namespace ft::gpu
