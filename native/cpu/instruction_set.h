#pragma once

#include "cpu/context.h"

namespace ft::cpu {

struct InstructionSet {
  const char* name;
  const KernelTable* kernels;
};

// The one that FLASHTRACE_SIMD names, or else the widest that this processor runs.
InstructionSet choose_instruction_set();

}  // namespace ft::cpu
