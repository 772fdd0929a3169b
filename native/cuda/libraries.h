#pragma once

#include "gpu/library.h"

namespace ft::gpu {

// Where NVIDIA's libraries get installed: by the command below, the toolkit, conda and pip.
inline const std::vector<std::string> kLibraryFolders = {
    "$HOME/.local/share/flashtrace/nvidia/*/lib",
    "$HOME/.local/share/flashtrace/lib",
    "$CUDA_HOME/lib64",
    "/usr/local/cuda/lib64",
    "$CONDA_PREFIX/lib",
    "$CONDA_PREFIX/lib/python3*/site-packages/nvidia/*/lib",
    "$VIRTUAL_ENV/lib/python3*/site-packages/nvidia/*/lib",
    "$HOME/.local/lib/python3*/site-packages/nvidia/*/lib",
    "/usr/local/lib/python3*/*-packages/nvidia/*/lib"};

// CUDA 12's wheels run on every driver that the addon does. With --target, pip needs neither root
// nor a virtual environment.
inline const std::string kToolkitRemedy =
    "install the CUDA toolkit, or run \"pip install --target ~/.local/share/flashtrace "
    "nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12\"";

// The newest major version of CUDA whose libraries and code the driver runs. With no driver, any.
int newest_usable_cuda();

// The names that a library of the toolkit has in each usable version, newest first. The addon's
// own version does not matter, since each library has a runtime of its own.
std::vector<std::string> usable_files(const std::string& library);

}  // namespace ft::gpu
