#pragma once

#include "gpu/library.h"

namespace ft::gpu {

// Where AMD's libraries get installed.
inline const std::vector<std::string> kLibraryFolders = {"$ROCM_PATH/lib", "/opt/rocm/lib",
                                                         "$CONDA_PREFIX/lib"};

// Of the runtime that was loaded, which may be newer than the headers.
struct Release {
  int major, minor;
};
Release runtime_release();

}  // namespace ft::gpu
