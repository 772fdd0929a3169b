#pragma once

#include "common/error.h"
#include "common/portable.h"

namespace ft {

// An index that lives in device memory is checked by the kernel that uses it. The kernel skips the
// access and leaves this record, which the host turns into an error.
struct alignas(16) Fault {
  enum Kind : int32_t { None, Index, Target };

  Kind kind;
  int32_t value;
  int64_t limit;

  [[noreturn]] void raise() const {
    throw Error("INDEX_OUT_OF_RANGE",
                kind == Index ? "embedding or at: index " : "crossEntropy: target ", value,
                " is out of range: expected at least 0 and less than ", limit);
  }
};

}  // namespace ft
