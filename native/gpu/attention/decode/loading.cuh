// How a decoding block's queries, keys and values reach shared memory.
#pragma once

#include "gpu/attention/decode/shape.cuh"
#include "gpu/attention/decode/task.cuh"

namespace ft::portable::decoding {

// Starts to copy rows that lie anywhere. `find(row)` gives each, or null for one of zeros.
template <int kThreads, class Mma, int kRows, int kDim, class Finder>
FT_DEVICE void gather(SharedTile<Mma, kRows, kDim>& tile, int dims, Finder find) {
  constexpr int kChunk = SharedTile<Mma, kRows, kDim>::kChunk;
  // Finding a row is dear, so it is shared by only as many threads as cover a cache line.
  constexpr int kAlong = 128 / kChunkBytes;
#pragma unroll 2
  for (int first = 0; first < kRows; first += kThreads / kAlong) {
    const int row = first + threadIdx.x / kAlong;
    if (row >= kRows) break;
    const auto* const from = find(row);
    unrolled<kDim / kChunk / kAlong>([&](int line) {
      const int column = (line * kAlong + threadIdx.x % kAlong) * kChunk;
      Mma::copy(tile.view().at(row, column), from + column, from && column < dims);
    });
  }
}

template <class Shape, class Tile>
FT_DEVICE void load_queries(Tile& tile, const AttentionProblem& p, const Task<Shape>& task) {
  const auto* const q = static_cast<const typename Shape::T*>(p.q.data);
  gather<Shape::kThreads>(tile, p.head_dim, [&](int index) {
    const Row row = task.row(index);
    return row.exists ? q + p.q.offset(task.sequence.entry, row.query, row.head) : nullptr;
  });
}

// Streams a task's tiles, keys and values in turn, through one ring of slots. All but the slot in
// use are being filled, which keeps more bytes in flight than stages that pair the two would.
template <class Shape>
class TileRing {
 public:
  using T = typename Shape::T;
  using Mma = typename Shape::Mma;
  using Slot = SharedTile<Mma, Shape::kKeys, Shape::kDim>;
  static constexpr int kSlots = Shape::kSlots;

  FT_DEVICE TileRing(Slot* slots, const AttentionProblem& p, const Task<Shape>& task, Fault* fault)
      : slots_(slots), p_(p), task_(task), fault_(fault) {
#pragma unroll 1
    for (int slot = 1; slot < kSlots; ++slot) fetch();
  }

  // The next tile. The block calls this together, and thereby gives up the tile before.
  FT_DEVICE SharedView<T> next() {
    if constexpr (kSlots == 1) {
      __syncthreads();
      fetch();
      await_tiles<Mma>();
    } else {
      Mma::template await_copies<kSlots - 2>();
      __syncthreads();
      fetch();
    }
    return slots_[fetched_ % kSlots].view();
  }

 private:
  // Past the last tile it closes an empty group, so that the count to wait for never changes.
  FT_DEVICE void fetch() {
    const bool is_values = fetched_ % 2;
    const HeadTensor& tensor = is_values ? p_.v : p_.k;
    const int dims = is_values ? p_.value_dim : p_.head_dim;
    const Span keys{task_.keys.begin + int32_t(fetched_ / 2) * Shape::kKeys, task_.keys.end};
    Slot& slot = slots_[fetched_++ % kSlots];
    if (!keys.empty()) {
      if (p_.pages.table) {
        gather<Shape::kThreads>(slot, dims, [&](int row) {
          return row < keys.size() ? find_on_page(tensor, keys.begin + row) : nullptr;
        });
      } else {
        GlobalRows<T> rows = key_rows<T>(tensor, task_.sequence, task_.kv_head, dims);
        rows.count = keys.end;
        slot.template load<Shape::kThreads>(rows.from(keys.begin));
      }
    }
    Mma::commit_copies();
  }

  FT_DEVICE const T* find_on_page(const HeadTensor& tensor, int32_t key) const {
    const Pages& pages = p_.pages;
    const uint32_t position = task_.sequence.first_key + key;
    const int32_t page =
        pages.table[int64_t(task_.sequence.index) * pages.per_sequence + position / pages.size];
    if (page < 0 || page >= pages.count) {
      gpu::report(fault_, {Fault::Page, page, pages.count});
      return nullptr;
    }
    return static_cast<const T*>(tensor.data) +
           tensor.offset(page, position % pages.size, task_.kv_head);
  }

  Slot* slots_;
  const AttentionProblem& p_;
  const Task<Shape>& task_;
  Fault* fault_;
  uint32_t fetched_ = 0;
};

}  // namespace ft::portable::decoding
