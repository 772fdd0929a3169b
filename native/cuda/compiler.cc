// The run-time compiler, NVRTC. It needs no GPU, and may be called from several threads at once.
#include "common/compiler.h"

#include <nvrtc.h>

#include <memory>

#include "common/error.h"
#include "cuda/libraries.h"

namespace ft {
namespace {

const std::string kRemedy =
    "Fusion, mods, many ops and kernels from source need it: " + gpu::kToolkitRemedy;

struct Api {
  gpu::Library library{{"NVRTC", "FLASHTRACE_NVRTC", gpu::usable_files("libnvrtc"),
                        gpu::kLibraryFolders, kRemedy, "nvrtcVersion"}};

#define FT_IMPORT(name) \
  decltype(nvrtc##name)* name = library.find<decltype(nvrtc##name)>("nvrtc" #name)
  FT_IMPORT(CompileProgram);
  FT_IMPORT(CreateProgram);
  FT_IMPORT(DestroyProgram);
  FT_IMPORT(GetCUBIN);
  FT_IMPORT(GetCUBINSize);
  FT_IMPORT(GetErrorString);
  FT_IMPORT(GetProgramLog);
  FT_IMPORT(GetProgramLogSize);
  FT_IMPORT(Version);
#undef FT_IMPORT

  Api() {
    const auto [major, minor] = version();
    // It makes machine code, which any driver of the same major version loads, and no older one.
    if (major > gpu::newest_usable_cuda()) {
      throw Error("MISSING_LIBRARY", "the driver supports CUDA ", gpu::newest_usable_cuda(),
                  ", and cannot load the code of NVRTC ", major, ".", minor, ". ", kRemedy,
                  ", and unset FLASHTRACE_NVRTC");
    }
    // NVRTC asks for this by its bare name, and its own folder need not be on the loader's path.
    library.open_neighbour("libnvrtc-builtins.so." + std::to_string(major) + "." +
                           std::to_string(minor));
  }

  void check(nvrtcResult status) const {
    if (status == NVRTC_SUCCESS) return;
    throw Error(status == NVRTC_ERROR_OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "INVALID_ARGUMENT",
                "NVRTC failed: ", GetErrorString(status));
  }

  std::pair<int, int> version() const {
    int major, minor;
    check(Version(&major, &minor));
    return {major, minor};
  }

  template <class Measure, class Read>
  std::string bytes(nvrtcProgram program, Measure measure, Read read) const {
    size_t size;
    check(measure(program, &size));
    std::string result(size, '\0');
    if (size > 0) check(read(program, result.data()));
    return result;
  }
};

const Api& api() {
  static const Api found;
  return found;
}

}  // namespace

std::string compiler_version() {
  const auto [major, minor] = api().version();
  return "NVRTC " + std::to_string(major) + "." + std::to_string(minor);
}

std::string compile_code(const std::vector<SourceFile>& files, const std::string& architecture) {
  const Api& nvrtc = api();
  std::vector<const char*> names, texts;
  for (const auto& [name, text] : files) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  nvrtcProgram program;
  nvrtc.check(nvrtc.CreateProgram(&program, texts[0], names[0], int(files.size()) - 1,
                                  texts.data() + 1, names.data() + 1));
  const std::shared_ptr<void> cleanup(nullptr, [&](void*) { nvrtc.DestroyProgram(&program); });

  // wgmma exists only in sm_90a.
  const std::string target = "-arch=" + architecture + (architecture == "sm_90" ? "a" : "");
  std::vector<const char*> options = {target.c_str(), "-std=c++17", "-default-device"};
  // It leaves out textures and the device's runtime, whose declarations are slow to read.
  if (nvrtc.version() >= std::pair(12, 4)) options.push_back("-minimal");
  const nvrtcResult status = nvrtc.CompileProgram(program, int(options.size()), options.data());
  if (status == NVRTC_SUCCESS) return nvrtc.bytes(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN);

  const std::string log =
      nvrtc.bytes(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog).c_str();
  if (status == NVRTC_ERROR_COMPILATION)
    throw Error("BAD_SOURCE", names[0], " did not compile:\n", log);
  // It is older than the chip, or lacks its library of built-ins.
  throw Error("MISSING_LIBRARY", compiler_version(), " cannot compile for ", architecture, ". ",
              kRemedy, ".\n", log);
}

}  // namespace ft
