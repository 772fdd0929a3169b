// The words in which each vendor states its tiles.
#pragma once

#include "common/portable.h"

namespace ft::mma {

template <int kCount>
struct Queries {
  static constexpr int kQueries = kCount;
};
template <int kCount>
struct Keys {
  static constexpr int kKeys = kCount;
};
template <int kCount>
struct Warps {
  static constexpr int kWarps = kCount;
};
template <int kCount>
struct Buffers {
  static constexpr int kBuffers = kCount;
};
template <int kCount>
struct Dim {
  static constexpr int kDim = kCount;
};

// See launch.cuh.
template <class... Sizes>
struct Shape : Sizes... {};

// A shape for each padded head dim, within a budget.
template <size_t kBytes, class Shape64, class Shape128, class Shape256>
struct Shapes {
  static constexpr size_t kBudget = kBytes;
  using Dim64 = Shape<Dim<64>, Shape64>;
  using Dim128 = Shape<Dim<128>, Shape128>;
  using Dim256 = Shape<Dim<256>, Shape256>;
};

}  // namespace ft::mma
