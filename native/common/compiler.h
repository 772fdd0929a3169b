// The run-time compiler, which each addon defines. Both throw MISSING_LIBRARY where it is absent.
#pragma once

#include <string>
#include <vector>

namespace ft {

struct SourceFile {
  std::string name, text;
};

std::string compiler_version();

// The first file is the source, and the rest are its headers. Gives an image for
// Device::load_kernels.
std::string compile_code(const std::vector<SourceFile>& files, const std::string& architecture);

}  // namespace ft
