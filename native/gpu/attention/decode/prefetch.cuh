// Asking L2 for keys and values before a decoding block can copy them.
#pragma once

#include "gpu/attention/decode/task.cuh"

namespace ft::portable::decoding {

template <class T>
FT_DEVICE void prefetch_row(const T* row, int dims) {
#pragma unroll 1
  for (int dim = 0; dim < dims; dim += 64 / sizeof(T)) gpu::prefetch(row + dim);
}

// The key and the value at a position of a sequence's entry or pages, if that is `wanted()`. The
// page is looked up first, so that the two loads overlap.
template <class T, class Test>
FT_DEVICE void prefetch_key(const AttentionProblem& p, int32_t sequence, uint32_t position,
                            int32_t kv_head, Test wanted) {
  if (position >= uint32_t(p.keys)) return;
  uint32_t page = sequence;
  if (p.pages.table) {
    page = p.pages.table[int64_t(sequence) * p.pages.per_sequence + position / p.pages.size];
    position %= p.pages.size;
  }
  if (!(wanted() & (page < uint32_t(p.pages.table ? p.pages.count : p.batch)))) return;
  prefetch_row(static_cast<const T*>(p.k.data) + p.k.offset(page, position, kv_head), p.head_dim);
  prefetch_row(static_cast<const T*>(p.v.data) + p.v.offset(page, position, kv_head), p.value_dim);
}

// A key for each thread, while the kernel before is still running. With a short cache that is all
// of a block's share.
template <class Shape>
FT_DEVICE void prefetch_own_keys(const AttentionProblem& p, const Task<Shape>& task) {
  const int32_t key = task.keys.begin + threadIdx.x % (Shape::kThreads >> task.head_bits);
  prefetch_key<typename Shape::Cached>(p, task.sequence.index, task.sequence.first_key + key,
                                       task.own_kv_head(), [&] { return key < task.keys.end; });
}

// A block learns where its keys lie only after reading the lengths and then the block table, and
// the memory would stand idle until then. The first keys of a sequence can be found without its
// length, so meanwhile the blocks ask for those: 16 KiB each, since more would hold up their own
// lookups. `count` blocks read each key head.
template <class Shape>
FT_DEVICE void prefetch_first_keys(const AttentionProblem& p, uint32_t count, int head_bits) {
  constexpr uint32_t kKeys =
      lesser<int>(8192 / (Shape::kDim * sizeof(typename Shape::Cached)), Shape::kThreads);
  if (threadIdx.x >= kKeys) return;
  const uint32_t across = p.kv_heads >> head_bits, share = blockIdx.x / across;
  const int32_t index = share * p.sequences / count;
  const uint32_t row = (share - ceil_div(index * count, p.sequences)) * kKeys + threadIdx.x;
  const int32_t key = row >> head_bits;
  const int32_t kv_head = (blockIdx.x % across << head_bits) + (row - (key << head_bits));
  prefetch_key<typename Shape::Cached>(p, index, key, kv_head, [&] {
    const Sequence sequence = p.sequence(index);
    return sequence.band.keys_of({0, p.queries}).contains(key - sequence.first_key);
  });
}

}  // namespace ft::portable::decoding
