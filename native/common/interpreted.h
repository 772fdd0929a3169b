// The kernel that only the CPU has.
#pragma once

#include "common/kernels.h"
#include "common/step.h"

namespace ft {

// A kernel that lib/ir describes, which a GPU compiles from source instead.
//
// Runs `steps` once for each point of `sizes`. Every index is tested against its tensor as it is
// used, so no list of steps can reach other memory: a load outside gives 0, and a write outside is
// dropped.
struct Interpreted {
  static constexpr int kMaxSteps = 1 << 14;
  static_assert(Step::kMaxOperands == 1 + kMaxRank, "a store takes a value and its indices");

  struct Tensor : Strided<kMaxRank> {
    int32_t rank;
    int64_t sizes[kMaxRank];
    bool is_dense;
  };

  bool ordered;  // Points may write one element, and so write in row-major order.
  int32_t rank;  // At least 1.
  int64_t sizes[kMaxRank], count;
  const Step* steps;
  int32_t step_count;
  const Tensor* tensors;
};

#define FT_CPU_KERNELS(X) X(Interpreted)

}  // namespace ft
