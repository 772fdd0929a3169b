// The primitives of the kernels that lib/ir/emit.ts writes. lib/ir/expr.ts says what each
// means.
#pragma once

#include "gpu/apply.cuh"
#include "gpu/report.cuh"

namespace ft::gpu::expression {

// As in lib/ir/emit.ts.
inline constexpr int kThreads = 256;

template <int kRank>
struct Space {
  int64_t count, sizes[kRank];

  // Gives the coordinates of this thread's point, or false where it has none, once the kernel may
  // touch memory.
  FT_DEVICE bool find(int32_t (&at)[kRank]) const {
    admit_next_kernel();
    const int64_t point = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    count <= INT32_MAX ? split(uint32_t(point), at) : split(uint64_t(point), at);
    await_last_kernel();
    return point < count;
  }

  // Division in 32 bits is several times cheaper.
  template <class Word>
  FT_DEVICE void split(Word point, int32_t (&at)[kRank]) const {
#pragma unroll
    for (int dim = kRank - 1; dim > 0; --dim) {
      at[dim] = int32_t(point % Word(sizes[dim]));
      point /= Word(sizes[dim]);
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

  template <class T>
  FT_DEVICE T load(const Index& index) const {
    return holds(index) ? convert<T>(element(index)) : T();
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

FT_DEVICE int32_t check(int32_t index, int32_t limit, Fault* record) {
  if (index < 0 || index >= limit) report(record, {Fault::Index, index, limit});
  return index;
}

template <ScalarFunction kFunction>
FT_DEVICE int32_t apply_reporting(Fault* record, int32_t a, int32_t b = 0) {
  report(record, fault_of<kFunction>(a, b));
  return apply_one<kFunction, int32_t>(a, b);
}

}  // namespace ft::gpu::expression
