// One step of an expression, for op bodies, fused kernels and mods alike.
#pragma once

#include "common/enums.h"

namespace ft {

enum class ScalarFunction : int32_t;

// A float, or an int32, which also holds a bool.
union Word {
  float real;
  int32_t whole;
};

// Its value goes by its own number, and its operands are earlier steps. lib/ir/expr.ts says what
// each kind does, and which of these fields it has.
struct Step {
  static constexpr int kMaxOperands = 9;

  StepKind kind;
  bool exact;  // Whether the value is int32, or else float.
  ScalarFunction function;
  DType dtype;
  ModInput input;
  Word value;
  int32_t dim, tensor, count;
  int32_t end;            // Of a Loop: the number of its End.
  bool by_query, by_key;  // Of a mod's: what it varies with, within one head.
  int32_t operand_count, operands[kMaxOperands];
};

}  // namespace ft
