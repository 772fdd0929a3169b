// How a decoding block's queries, keys and values reach shared memory.
#pragma once

#include "gpu/attention/decode/copies.cuh"
#include "gpu/attention/decode/task.cuh"
#include "gpu/report.cuh"

namespace ft::portable::decoding {

template <class Shape, class Tile>
FT_DEVICE void load_queries(Tile& tile, const AttentionProblem& p, const Task<Shape>& task) {
  using Share = WarpShare<Shape, Shape::kRows, typename Shape::T>;
  const Row row = task.row(Share::own_row());
  const auto* const from = static_cast<const typename Shape::T*>(p.q.data) +
                           p.q.offset(task.sequence.entry, task.position_of(row), row.head);
  Share::copy(typename Shape::Mma{}, tile.view(), row.exists ? from : nullptr, p.head_dim);
}

enum class Half { Keys, Values };

// Streams a task's tiles, keys and values in turn, through one ring of slots. All but the slot in
// use are being filled, which keeps more bytes in flight than stages that pair the two would.
//
// A warp that shares out the keys copies just those that it reads, and so waits for no other. A
// cache without pages is read as one with a page for each sequence.
template <class Shape>
class TileRing {
 public:
  using Mma = typename Shape::Mma;
  using Cached = typename Shape::Cached;
  using Share = WarpShare<Shape, Shape::kKeys, Cached>;
  using Tile = typename Shape::template Tile<Shape::kKeys>;
  static constexpr bool kWidens = Shape::Variant::kHasFloat8Cache;
  static constexpr int kSlots = Shape::kSlots;
  static_assert(kSlots <= 3, "the first requests are for one tile's keys and values, which exist");

  struct Direct {
    Tile slots[kSlots];
  };
  struct Widening {
    Tile widened;
    Float8Tile<Shape> slots[kSlots];
  };
  using Memory = Conditional<kWidens, Widening, Direct>;

  // What `copy_also` copies arrives with the first keys, which it does not hold up. With no keys it
  // is not called, since nothing would wait for it.
  template <class Copy>
  FT_DEVICE TileRing(Memory& memory, const AttentionProblem& p, const Task<Shape>& task,
                     bool evict_first, Copy copy_also)
      : memory_(memory), p_(p), task_(task), copier_(evict_first), unfetched_(task.keys) {
    if (unfetched_.empty()) return;
    look_up();
    if constexpr (kSlots > 1) request_keys();
    copy_also();
    if constexpr (kSlots > 1) close_group();
    if constexpr (kSlots > 2) fetch<Half::Values>();
  }

  // The block calls this together, before it takes any tile. All then see what `copy_also` copied.
  FT_DEVICE void await_start() const {
    if constexpr (kSlots == 1) Mma::commit_copies();
    Mma::template await_copies<greater(kSlots - 2, 0)>();
    __syncthreads();
  }

  // The next tile. The block calls this together, and thereby gives up the tile before.
  template <Half kHalf>
  FT_DEVICE SharedView<typename Shape::T> next() {
    constexpr Half kOther = kHalf == Half::Keys ? Half::Values : Half::Keys;
    if constexpr (kSlots > 1) Mma::template await_copies<kSlots - 2>();
    sync();
    fetch<kSlots % 2 ? kHalf : kOther>();
    if constexpr (kSlots == 1) Mma::template await_copies<0>(), sync();
    if constexpr (kWidens) {
      memory_.slots[free_slot_].widen(memory_.widened.view());
      sync();
      return memory_.widened.view();
    } else {
      return memory_.slots[free_slot_].view();
    }
  }

  // Rows on bad pages were read as zeros.
  FT_DEVICE void report_pages(Fault* fault) const {
    if (has_bad_page_) gpu::report(fault, {Fault::Page, bad_page_, p_.pages.count});
  }

 private:
  static FT_DEVICE void sync() { Shape::kSharesKeys ? gpu::sync_warp() : __syncthreads(); }

  // Past the last tile it closes an empty group, so that the count to wait for never changes.
  template <Half kHalf>
  FT_DEVICE void fetch() {
    if (kHalf == Half::Keys && !unfetched_.empty()) request_keys();
    if (kHalf == Half::Values && owes_values_) {
      Share::copy(copier_, memory_.slots[free_slot_].view(), value_, p_.value_dim);
      owes_values_ = false;
    }
    close_group();
  }

  FT_DEVICE void close_group() {
    Mma::commit_copies();
    free_slot_ = free_slot_ == kSlots - 1 ? 0 : free_slot_ + 1;
  }

  // Loads return in order. So the next page is looked up ahead of these copies, or it would wait
  // for them, and the copies after it would too.
  FT_DEVICE void request_keys() {
    const bool is_real = uint32_t(page_) < uint32_t(p_.pages.table ? p_.pages.count : p_.batch);
    if (exists_ && !is_real) has_bad_page_ = true, bad_page_ = page_;
    const auto row_in = [&](const HeadTensor& tensor) {
      const int64_t offset = tensor.offset(page_, position_, task_.own_kv_head());
      return exists_ && is_real ? static_cast<const Cached*>(tensor.data) + offset : nullptr;
    };
    const Cached* const key = row_in(p_.k);
    value_ = row_in(p_.v), owes_values_ = true;
    unfetched_.begin += task_.count_keys();
    look_up();
    Share::copy(copier_, memory_.slots[free_slot_].view(), key, p_.head_dim);
  }

  // Finds the lane's row in the first tile of `unfetched_`.
  FT_DEVICE void look_up() {
    const Pages& pages = p_.pages;
    const Sequence& sequence = task_.sequence;
    const Span keys = task_.keys_at(unfetched_);
    const int32_t key = keys.begin + task_.place_in_tile(Share::own_row());
    exists_ = key < keys.end && task_.variant.reads_key(key);
    page_ = sequence.entry, position_ = sequence.first_key + key;
    if (!pages.table || !exists_) return;
    page_ = pages.table[int64_t(sequence.index) * pages.per_sequence + position_ / pages.size];
    position_ %= pages.size;
  }

  Memory& memory_;
  const AttentionProblem& p_;
  const Task<Shape>& task_;
  typename Shape::CacheCopier copier_;
  Span unfetched_;
  const Cached* value_;  // The lane's row of the values whose keys were the last to be requested.
  int32_t page_, bad_page_ = 0;
  uint32_t position_;
  int free_slot_ = 0;
  bool exists_, owes_values_ = false, has_bad_page_ = false;
};

}  // namespace ft::portable::decoding
