// Adding tiles of the scores' gradient to `d_bias`.
#pragma once

#include "cpu/kernels/attention_tiles.h"

namespace ft::cpu::FT_ISA {

// Where `d_bias` broadcasts, tiles on different threads meet in it. A lock for a whole tile costs
// far less than an atomic addition for each element.
class BiasGradient {
 public:
  explicit BiasGradient(const ScoreTensor& d_bias) : d_bias_(d_bias) {}

  // `d_scores` is [key, query], and `spare` has room for its transpose.
  void add(const Head& head, Span queries, Span keys, Tile<float> d_scores, Tile<float> spare) {
    read_block(spare, d_scores.matrix().transposed(), queries.size(), keys.size());
    float* const corner =
        static_cast<float*>(d_bias_.data) + head.offset(d_bias_, queries.begin, keys.begin);
    SpinLock& lock = lock_of(head, queries);
    lock.acquire();
    for (int32_t query = 0; query < queries.size(); ++query) {
      add_line(corner + query * d_bias_.query_stride, spare[query], keys.size());
    }
    lock.release();
  }

 private:
  static constexpr int kLockBits = 6;

  // Panels that share any element share their first row. Its offset is often a multiple of a large
  // power of two, so it is hashed.
  SpinLock& lock_of(const Head& head, Span queries) {
    const uint64_t first_row = head.offset(d_bias_, queries.begin, -head.sequence.first_key);
    return locks_[first_row * 0x9E3779B97F4A7C15u >> (64 - kLockBits)];
  }

  void add_line(float* to, const float* from, int32_t count) const {
    const int64_t stride = d_bias_.key_stride;
    if (stride == 1) {
      FT_INDEPENDENT
      for (int32_t i = 0; i < count; ++i) to[i] += from[i];
    } else {
      for (int32_t i = 0; i < count; ++i) to[i * stride] += from[i];
    }
  }

  const ScoreTensor& d_bias_;
  SpinLock locks_[1 << kLockBits] = {};
};

}  // namespace ft::cpu::FT_ISA
