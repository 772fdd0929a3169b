// Computes the steps of an expression that touch no tensor, a line of values at a time. Op bodies,
// fused kernels and mods differ only in where their lines lie, and in how they read and write.
#pragma once

#include "common/step.h"
#include "cpu/kernels/pointwise.h"

namespace ft::cpu::FT_ISA {

inline constexpr int kLongestLine = 1024;

// The values of a step's operands. Those past its own are not read.
struct StepOperands {
  const void* lines[3];

  template <class T>
  const T* at(int operand) const {
    return static_cast<const T*>(lines[operand]);
  }

  StepOperands from(int first) const {
    return {{at<Word>(0) + first, at<Word>(1) + first, at<Word>(2) + first}};
  }
};

// By the conversions that an op's own kernel would store and load the values with.
template <class To, class From>
void round_line(DType dtype, To* to, const From* from, int count) {
  alignas(64) float stored[kLongestLine];
  const Matrix line{{stored, dtype}, 0, 1};
  write_block<From>(line, {const_cast<From*>(from), 0}, 1, count);
  read_block<To>({to, 0}, line, 1, count);
}

// `steps` are all of the expression's. Returns the fault of any value.
template <class T>
Fault::Kind compute_line(const Step* steps, const Step& step, T* out, const StepOperands& operands,
                         int count) {
  switch (step.kind) {
    case StepKind::Apply:
      return loop_of<T>(step.function)(out, operands.at<T>(0), operands.at<T>(1), operands.at<T>(2),
                                       count);
    case StepKind::Convert:
      convert_line(out, operands.at<Conditional<kIsFloating<T>, int32_t, float>>(0), count);
      break;
    case StepKind::Round:
      steps[step.operands[0]].exact ? round_line(step.dtype, out, operands.at<int32_t>(0), count)
                                    : round_line(step.dtype, out, operands.at<float>(0), count);
      break;
    default:
      fill(out, count, bit_cast<T>(step.value));
  }
  return Fault::None;
}

}  // namespace ft::cpu::FT_ISA
