// A warpgroup's running sum of weights times values. `settle` is called once a step, with no
// product running.
#pragma once

#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {

template <int kDim>
struct PlainSum : Accumulator<kDim> {
  struct Room {};

  FT_DEVICE explicit PlainSum(Room&) {}
  FT_DEVICE void scale(RowPair factors) { scale_rows(*this, factors); }
  FT_DEVICE void settle(int) {}
  FT_DEVICE const Accumulator<kDim>& total() { return *this; }
};

// Tensor cores cut float8 products to 14 bits below the sum that they join, so a long row would
// lose its later terms. Every kEvery steps this sum's leading 8 bits move to shared memory, as
// bfloat16, and the exact remainder stays behind.
template <int kDim>
class TwoLevelSum : public Accumulator<kDim> {
 public:
  // Terms of one sign then lose 1.5%, which is under the rounding of a weight. Twice as often
  // halves that, and costs 4% to 8% of the speed.
  static constexpr int kEvery = 8;

  // Each thread reads only what it wrote.
  struct Room {
    uint4 words[kDim / 16][kWarpgroupThreads];
    RowPair factors[kWarpgroupThreads];  // What `words` count for.
  };

  FT_DEVICE explicit TwoLevelSum(Room& room) : room_(room) {
#pragma unroll
    for (auto& part : room_.words) own(part) = {};
    own(room_.factors) = {};
  }

  FT_DEVICE void scale(RowPair by) {
    scale_rows(*this, by);
    RowPair& factors = own(room_.factors);
    factors = {{factors.half[0] * by.half[0], factors.half[1] * by.half[1]}};
  }

  FT_DEVICE void settle(int step) {
    if (uint32_t(step) % kEvery != kEvery - 1) return;
    total();
#pragma unroll
    for (int part = 0; part < kDim / 16; ++part) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = this->values + 8 * part + 2 * i;
        words[i] = __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
        const float2 moved = meaning_of(words[i]);
        pair[0] -= moved.x, pair[1] -= moved.y;
      }
      own(room_.words[part]) = {words[0], words[1], words[2], words[3]};
    }
    own(room_.factors) = {{1.f, 1.f}};
  }

  FT_DEVICE const Accumulator<kDim>& total() {
    const RowPair factors = own(room_.factors);
#pragma unroll
    for (int part = 0; part < kDim / 16; ++part) {
      const uint4 stored = own(room_.words[part]);
      const uint32_t words[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* pair = this->values + 8 * part + 2 * i;
        const float factor = factors.half[i % 2];
        const float2 moved = meaning_of(words[i]);
        pair[0] += moved.x * factor, pair[1] += moved.y * factor;
      }
    }
    return *this;
  }

 private:
  // Any reading will do, since the remainder makes up for it, so the upper number is left unmasked.
  static FT_DEVICE float2 meaning_of(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word)};
  }

  template <class Element>
  static FT_DEVICE Element& own(Element (&of_threads)[kWarpgroupThreads]) {
    return of_threads[threadIdx.x % kWarpgroupThreads];
  }

  Room& room_;
};

}  // namespace ft::sm90
