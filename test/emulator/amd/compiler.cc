// hipRTC, by the host's compiler. An image is a shared library, after its length and a space.
#include <filesystem>
#include <fstream>
#include <map>
#include <regex>
#include <sstream>

#include "hip/hiprtc.h"

namespace fs = std::filesystem;

struct Program {
  std::map<std::string, std::string> files;
  std::string log, code;
};

namespace {

std::string read(const fs::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

std::string with_entries(const std::string& source) {
  static const std::regex kernel(R"(extern "C" __global__ void __launch_bounds__\(.*?\)\s+(\w+))");
  // Fused kernels and bodies are declared in these namespaces.
  std::string text = source + R"(
#include "amd/entry.h"
namespace ft::gpu::fused {}
namespace ft::gpu::expression {}
using namespace ft::gpu::fused;
using namespace ft::gpu::expression;
)";
  for (std::sregex_iterator at(source.begin(), source.end(), kernel), end; at != end; ++at)
    text += "EMULATOR_EXPORT(" + at->str(1) + ")\n";
  return text;
}

}  // namespace

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*,
                                 int header_count, const char** headers,
                                 const char** header_names) {
  *program = new Program{{{"source.cc", with_entries(source)}}, {}, {}};
  for (int i = 0; i < header_count; ++i) (*program)->files[header_names[i]] = headers[i];
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) {
  delete *program;
  return HIPRTC_SUCCESS;
}

hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int, const char**) {
  std::string name = fs::temp_directory_path() / "flashtrace-XXXXXX";
  const fs::path folder = mkdtemp(name.data());
  for (const auto& [file, text] : program->files) {
    fs::create_directories((folder / file).parent_path());
    std::ofstream(folder / file) << text;
  }
  const std::string command = "cd '" + name +
                              "' && env -u LD_PRELOAD " COMPILE_KERNELS
                              " -I. -shared source.cc -o image " LINK_EMULATOR " 2>log";
  const bool compiled = std::system(command.c_str()) == 0;
  program->log = read(folder / "log");
  // hipModuleLoadData is given no length.
  const std::string image = read(folder / "image");
  program->code = std::to_string(image.size()) + " " + image;
  fs::remove_all(folder);
  return compiled ? HIPRTC_SUCCESS : HIPRTC_ERROR_COMPILATION;
}

hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* bytes) {
  return *bytes = program->code.size(), HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) {
  return program->code.copy(code, std::string::npos), HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* bytes) {
  return *bytes = program->log.size(), HIPRTC_SUCCESS;
}

hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return program->log.copy(log, std::string::npos), HIPRTC_SUCCESS;
}

const char* hiprtcGetErrorString(hiprtcResult) { return "the source did not compile"; }
