// How a decoding block's queries, keys and values reach shared memory.
#pragma once

#include "gpu/attention/decode/shape.cuh"
#include "gpu/attention/decode/task.cuh"
#include "gpu/report.cuh"

namespace ft::portable::decoding {

// Copies a tile whose rows lie anywhere. Finding a row is dear, so only as many threads share one
// as cover a cache line, and each thread has few passes to make.
template <class Shape, int kRows>
struct Gather {
  using Tile = typename Shape::template Tile<kRows>;
  static constexpr int kAlong = 128 / kChunkBytes, kDown = Shape::kThreads / kAlong;
  static constexpr int kPasses = greater(kRows / kDown, 1);
  static_assert(kRows % kDown == 0 || kRows < kDown, "the threads cover a tile in whole passes");

  static FT_DEVICE int row(int pass) { return pass * kDown + threadIdx.x / kAlong; }

  // A row that does not exist becomes 0, as do the columns past `dims`.
  template <class Copier>
  static FT_DEVICE void copy_row(const Copier& copier, Tile& tile, int pass,
                                 const typename Shape::T* from, bool exists, int dims) {
    if (kRows < kDown && row(pass) >= kRows) return;  // Wavefronts of 64 have threads to spare.
    unrolled<Shape::kDim / Tile::kChunk / kAlong>([&](int line) {
      const int column = (line * kAlong + threadIdx.x % kAlong) * Tile::kChunk;
      copier.copy(tile.view().at(row(pass), column), from + column, exists && column < dims);
    });
  }
};

template <class Shape, class Tile>
FT_DEVICE void load_queries(Tile& tile, const AttentionProblem& p, const Task<Shape>& task) {
  using Rows = Gather<Shape, Shape::kRows>;
#pragma unroll 1
  for (int pass = 0; pass < Rows::kPasses; ++pass) {
    const Row row = task.row(Rows::row(pass));
    const auto* const from = static_cast<const typename Shape::T*>(p.q.data) +
                             p.q.offset(task.sequence.entry, task.position_of(row), row.head);
    Rows::copy_row(typename Shape::Mma{}, tile, pass, from, row.exists, p.head_dim);
  }
}

// Asks L2 for a key and a value for each thread, while the kernel before is still running. With a
// short cache that is all of a block's share.
template <class Shape>
FT_DEVICE void prefetch_keys(const AttentionProblem& p, const Task<Shape>& task) {
  using T = typename Shape::T;
  const int32_t key = task.keys.begin + threadIdx.x;
  if (key >= task.keys.end) return;
  uint32_t page = task.sequence.entry, position = task.sequence.first_key + key;
  if (p.pages.table) {
    page =
        p.pages
            .table[int64_t(task.sequence.index) * p.pages.per_sequence + position / p.pages.size];
    position %= p.pages.size;
    if (page >= uint32_t(p.pages.count)) return;
  }
  const auto ask = [&](const HeadTensor& tensor, int dims) {
    const T* const row =
        static_cast<const T*>(tensor.data) + tensor.offset(page, position, task.kv_head);
#pragma unroll 1
    for (int dim = 0; dim < dims; dim += 64 / sizeof(T)) gpu::prefetch(row + dim);
  };
  ask(p.k, p.head_dim);
  ask(p.v, p.value_dim);
}

// Streams a task's tiles, keys and values in turn, through one ring of slots. All but the slot in
// use are being filled, which keeps more bytes in flight than stages that pair the two would.
//
// A cache without pages is read as one with a page for each sequence.
template <class Shape>
class TileRing {
 public:
  using T = typename Shape::T;
  using Mma = typename Shape::Mma;
  using Rows = Gather<Shape, Shape::kKeys>;
  using Slot = typename Rows::Tile;
  static constexpr int kSlots = Shape::kSlots;
  static_assert(kSlots <= 3, "the first requests are for one tile's keys and values, which exist");

  // What `copy_also` copies arrives with the first keys, which it does not hold up. With no keys it
  // is not called, since nothing would wait for it.
  template <class Copy>
  FT_DEVICE TileRing(Slot* slots, const AttentionProblem& p, const Task<Shape>& task,
                     bool evict_first, Copy copy_also)
      : slots_(slots), p_(p), task_(task), copier_(evict_first), unfetched_(task.keys) {
    if (unfetched_.empty()) return;
    look_up();
    if constexpr (kSlots == 1) copy_also();
#pragma unroll 1
    for (int slot = 1; slot < kSlots; ++slot) {
      request();
      if (slot == 1) copy_also();
      close_group();
    }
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
    return slots_[free_slot_].view();
  }

  // Rows on bad pages were read as zeros.
  FT_DEVICE void report_pages(Fault* fault) const {
    if (has_bad_page_) gpu::report(fault, {Fault::Page, bad_page_, p_.pages.count});
  }

 private:
  struct Place {
    int32_t page, position;
  };

  // Past the last tile it closes an empty group, so that the count to wait for never changes.
  FT_DEVICE void fetch() {
    if (!unfetched_.empty()) request();
    close_group();
  }

  FT_DEVICE void request() {
    copy(at_values_ ? p_.v : p_.k, at_values_ ? p_.value_dim : p_.head_dim);
    if (!at_values_) return;
    unfetched_.begin += Shape::kKeys;
    look_up();
  }

  FT_DEVICE void close_group() {
    Mma::commit_copies();
    at_values_ = !at_values_;
    free_slot_ = free_slot_ == kSlots - 1 ? 0 : free_slot_ + 1;
  }

  // Runs a step ahead of the copies, so that a product hides the wait for the table.
  FT_DEVICE void look_up() {
    const Pages& pages = p_.pages;
    const Sequence& sequence = task_.sequence;
    unrolled<Rows::kPasses>([&](int pass) {
      places_[pass] = {sequence.entry,
                       sequence.first_key + task_.keys_at(unfetched_).begin + Rows::row(pass)};
    });
    if (!pages.table) return;
    const int32_t* const table = pages.table + int64_t(sequence.index) * pages.per_sequence;
    unrolled<Rows::kPasses>([&](int pass) {
      const uint32_t position = places_[pass].position;
      places_[pass] = {exists(pass) ? table[position / pages.size] : 0,
                       int32_t(position % pages.size)};
    });
  }

  FT_DEVICE void copy(const HeadTensor& tensor, int dims) {
    const uint32_t page_count = p_.pages.table ? p_.pages.count : p_.batch;
    unrolled<Rows::kPasses>([&](int pass) {
      const auto [page, position] = places_[pass];
      const bool is_real = uint32_t(page) < page_count;
      if (exists(pass) && !is_real) {
        has_bad_page_ = true;
        bad_page_ = page;
      }
      const T* const from =
          static_cast<const T*>(tensor.data) + tensor.offset(page, position, task_.kv_head);
      Rows::copy_row(copier_, slots_[free_slot_], pass, from, exists(pass) && is_real, dims);
    });
  }

  FT_DEVICE bool exists(int pass) const {
    const Span keys = task_.keys_at(unfetched_);
    const int32_t key = keys.begin + Rows::row(pass);
    return key < keys.end && task_.variant.reads_key(key);
  }

  Slot* slots_;
  const AttentionProblem& p_;
  const Task<Shape>& task_;
  typename Shape::CacheCopier copier_;
  Span unfetched_;
  Place places_[Rows::kPasses];  // Of this thread's rows in the first tile of `unfetched_`.
  int free_slot_ = 0;
  bool at_values_ = false, has_bad_page_ = false;
  int32_t bad_page_ = 0;
};

}  // namespace ft::portable::decoding
