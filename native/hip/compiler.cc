// The run-time compiler, hipRTC. It needs no GPU, and may be called from several threads at once.
#include "common/compiler.h"

#include <hip/hiprtc.h>

#include <memory>

#include "common/error.h"
#include "hip/libraries.h"

namespace ft {
namespace {

constexpr const char* kRemedy =
    "Fusion, mods, many ops and kernels from source need it: install ROCm";

struct Api {
  gpu::Library library{{"hipRTC",
                        "FLASHTRACE_HIPRTC",
                        {"libhiprtc.so." + std::to_string(gpu::runtime_release().major)},
                        gpu::kLibraryFolders,
                        kRemedy}};

#define FT_IMPORT(name) \
  decltype(hiprtc##name)* name = library.find<decltype(hiprtc##name)>("hiprtc" #name)
  FT_IMPORT(CompileProgram);
  FT_IMPORT(CreateProgram);
  FT_IMPORT(DestroyProgram);
  FT_IMPORT(GetCode);
  FT_IMPORT(GetCodeSize);
  FT_IMPORT(GetErrorString);
  FT_IMPORT(GetProgramLog);
  FT_IMPORT(GetProgramLogSize);
#undef FT_IMPORT

  void check(hiprtcResult status) const {
    if (status == HIPRTC_SUCCESS) return;
    throw Error(status == HIPRTC_ERROR_OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "INVALID_ARGUMENT",
                "hipRTC failed: ", GetErrorString(status));
  }

  template <class Measure, class Read>
  std::string bytes(hiprtcProgram program, Measure measure, Read read) const {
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

// hiprtcVersion gives the version of an interface, which stays the same from release to release.
std::string compiler_version() {
  api();
  const auto [major, minor] = gpu::runtime_release();
  return "hipRTC " + std::to_string(major) + "." + std::to_string(minor);
}

std::string compile_code(const std::vector<SourceFile>& files, const std::string& architecture) {
  const Api& hiprtc = api();
  std::vector<const char*> headers, header_names;
  for (size_t i = 1; i < files.size(); ++i) {
    headers.push_back(files[i].text.c_str());
    header_names.push_back(files[i].name.c_str());
  }
  const SourceFile& source = files[0];
  hiprtcProgram program;
  hiprtc.check(hiprtc.CreateProgram(&program, source.text.c_str(), source.name.c_str(),
                                    int(headers.size()), headers.data(), header_names.data()));
  const std::shared_ptr<void> cleanup(nullptr, [&](void*) { hiprtc.DestroyProgram(&program); });

  // addon.cmake gives the reasons for the last two.
  const std::string target = "--offload-arch=" + architecture;
  const char* options[] = {target.c_str(),           "-std=c++17",       "-O3",
                           "-D__HIP_PLATFORM_AMD__", "-ffp-contract=on", "-munsafe-fp-atomics"};
  if (hiprtc.CompileProgram(program, std::size(options), options) == HIPRTC_SUCCESS)
    return hiprtc.bytes(program, hiprtc.GetCodeSize, hiprtc.GetCode);

  // Every failure has the same status. One that never reached the source leaves no log.
  const std::string log =
      hiprtc.bytes(program, hiprtc.GetProgramLogSize, hiprtc.GetProgramLog).c_str();
  if (!log.empty()) throw Error("BAD_SOURCE", source.name, " did not compile:\n", log);
  throw Error("MISSING_LIBRARY", compiler_version(), " cannot compile for ", architecture, ". ",
              kRemedy);
}

}  // namespace ft
