#include "cpu/instruction_set.h"

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ft::cpu {

// Each is one compilation of kernels.cc.
// clang-format off
namespace baseline { extern const KernelTable kKernels; }
namespace avx2 { extern const KernelTable kKernels; }
namespace avx512 { extern const KernelTable kKernels; }
// clang-format on

namespace {

// Narrowest first. The features tested here are those that binding.gyp turns on.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets{{"baseline", &baseline::kKernels}};
#ifdef __x86_64__
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2::kKernels});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512::kKernels});
  }
#endif
  return sets;
}

}  // namespace

InstructionSet choose_instruction_set() {
  const std::vector<InstructionSet> sets = supported_sets();
  const char* setting = std::getenv("FLASHTRACE_SIMD");
  if (!setting || !*setting) return sets.back();
  std::string choices;
  for (const InstructionSet& set : sets) {
    if (std::strcmp(set.name, setting) == 0) return set;
    choices.append(choices.empty() ? "" : ", ").append(set.name);
  }
  throw Error("INVALID_ARGUMENT", "FLASHTRACE_SIMD is \"", setting,
              "\": expected an instruction set that this processor has, one of ", choices);
}

}  // namespace ft::cpu
