// The points and tensors of the kernels that lib/ir/emit-points.ts writes.
#pragma once

#include "gpu/values.cuh"

namespace ft::gpu::expression {

using namespace values;

// As in lib/ir/emit-points.ts.
inline constexpr int kThreads = 256;

template <int kRank>
struct Space {
  int64_t count;
  Divisor dims[kRank];

  // Gives the coordinates of this thread's point, or false where it has none, once the kernel may
  // touch memory.
  FT_DEVICE bool find(int32_t (&at)[kRank]) const {
    admit_next_kernel();
    const int64_t point = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    count <= INT32_MAX ? split(uint32_t(point), at) : split(uint64_t(point), at);
    await_last_kernel();
    return point < count;
  }

  template <class Word>
  FT_DEVICE void split(Word point, int32_t (&at)[kRank]) const {
#pragma unroll
    for (int dim = kRank - 1; dim > 0; --dim) {
      if constexpr (kIsSame<Word, uint32_t>) {
        at[dim] = dims[dim].take_digit(point);
      } else {
        at[dim] = int32_t(point % dims[dim].size);
        point /= dims[dim].size;
      }
    }
    at[0] = int32_t(point);
  }
};

// The rank is at least 1.
template <class Stored, int kRank>
struct Tensor {
  Stored* data;
  int64_t sizes[kRank], strides[kRank];

  using Index = int32_t[kRank];

  FT_DEVICE Computed<Stored> load(const Index& index) const {
    return holds(index) ? Computed<Stored>(element(index)) : 0;
  }

  template <class T>
  FT_DEVICE void store(const Index& index, T value) const {
    if (holds(index)) element(index) = convert<Stored>(value);
  }

  template <ScalarFunction kFunction>
  FT_DEVICE void update(const Index& index, Stored value, Fault* record) const {
    if (!holds(index)) return;
    const Stored before = exchange<kFunction>(element(index), value);
    if constexpr (kIsInteger<Stored>) report(record, fault_of<kFunction>(before, value));
  }

  // Atomic. Returns what was there.
  template <ScalarFunction kFunction>
  static FT_DEVICE Stored exchange(Stored& target, Stored value) {
    if constexpr (kFunction == ScalarFunction::add) {
      return atomicAdd(&target, value);
    } else {
      int32_t* const word = reinterpret_cast<int32_t*>(&target);
      for (int32_t seen = *word;;) {
        const Stored before = bit_cast<Stored>(seen);
        const int32_t wanted = bit_cast<int32_t>(apply_one<kFunction, Stored>(before, value));
        const int32_t found = atomicCAS(word, seen, wanted);
        if (found == seen) return before;
        seen = found;
      }
    }
  }

  FT_DEVICE bool holds(const Index& index) const {
    bool inside = true;
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) inside &= uint32_t(index[dim]) < uint32_t(sizes[dim]);
    return inside;
  }

  FT_DEVICE Stored& element(const Index& index) const {
    int64_t offset = 0;
#pragma unroll
    for (int dim = 0; dim < kRank; ++dim) offset += index[dim] * strides[dim];
    return data[offset];
  }
};

}  // namespace ft::gpu::expression
