// Equal shares of a batch's keys, however its lengths differ. The sequences' tiles are laid end to
// end and cut into as many shares as one wave of blocks can take, with a block for each key head of
// each share, or for a few neighbouring ones. A block works through the sequences in its share, and
// the last to finish a sequence that was cut merges its parts.
#pragma once

#include "gpu/attention/decode/partial.cuh"
#include "gpu/attention/decode/task.cuh"
#include "gpu/warp.cuh"

namespace ft::portable::decoding {

// In tiles, on each side of a sequence. It stands for the time to start and end one, and a cut that
// falls there leaves the sequence whole.
inline constexpr int kMargin = 1;
// One block merges a sequence's parts, so they must be few.
inline constexpr int kMostParts = 32;

// Part `share + sequence` of the partials is that share's of that sequence, since no two are alike.
struct Shares {
  int32_t count;       // 0 where each sequence has a fixed count of splits.
  int32_t head_bits;   // A block takes 2^head_bits neighbouring key heads.
  uint32_t* counters;  // One for each block, which is 0 before and after.
};

// A block's way through its share. Each warp works it out for itself.
template <class Shape>
class ShareWalk {
 public:
  FT_DEVICE ShareWalk(const AttentionProblem& p, const Shares& shares)
      : p_(p), head_bits_(shares.head_bits), share_(blockIdx.x / (p.kv_heads >> head_bits_)) {
    const uint32_t most_shares = Shape::kSharesKeys ? shares.count : 0;
    if (most_shares == 0) return;
    uint32_t longest = 0;
#pragma unroll 4
    for (int32_t index = lane_index(); index < p.sequences; index += gpu::kWarpSize)
      total_ += room_of(index), longest = greater(longest, room_of(index));
#pragma unroll
    for (int lanes = 1; lanes < gpu::kWarpSize; lanes *= 2) {
      total_ += gpu::shuffle_xor(total_, lanes);
      longest = greater(longest, gpu::shuffle_xor(longest, lanes));
    }
    total_ = uniform(total_), longest = uniform(longest);
    count_ = lesser(most_shares, lesser(total_ / (2 * kMargin + 1), total_ * kMostParts / longest));
    index_ = p.sequences;
    if (share_ >= count_) return;
    own_ = {int32_t(share_ * total_ / count_), int32_t((share_ + 1) * total_ / count_)};
    find_first();
    index_ = uniform(index_), start_ = uniform(start_);
  }

  FT_DEVICE bool has_more() const { return index_ < p_.sequences && start_ + kMargin < own_.end; }

  FT_DEVICE Task<Shape> next() {
    const Sequence sequence = p_.sequence(index_);
    const Span visible = sequence.band.keys_of({0, p_.queries});
    const int32_t first = start_ + kMargin, tiles = tiles_of(sequence);
    const Span taken = Span{0, tiles}.part(own_.begin - first, own_.end - first);
    const Span parts{index_ + share_at(first), index_ + share_at(first + tiles - 1) + 1};
    start_ += tiles + 2 * kMargin;
    return {p_,
            sequence,
            int32_t(blockIdx.x << head_bits_) - int32_t(share_) * p_.kv_heads,
            head_bits_,
            visible.part(taken.begin * (Shape::kKeys >> head_bits_),
                         taken.end * (Shape::kKeys >> head_bits_)),
            int32_t(index_++ + share_),
            parts};
  }

 private:
  // Tells the compiler that all lanes agree, which keeps the main loop's uniform registers.
  template <class T>
  static FT_DEVICE T uniform(T value) {
    return gpu::shuffle(value, 0);
  }

  // Even a sequence with no keys has one, so that some block writes its results.
  FT_DEVICE int32_t tiles_of(const Sequence& sequence) const {
    const uint32_t keys = sequence.band.keys_of({0, p_.queries}).size();
    return greater<int32_t>(ceil_div(keys << head_bits_, Shape::kKeys), 1);
  }

  FT_DEVICE uint32_t room_of(int32_t index) const {
    return tiles_of(p_.sequence(index)) + 2 * kMargin;
  }

  FT_DEVICE int32_t share_at(uint32_t place) const { return ((place + 1) * count_ - 1) / total_; }

  // Passes over the sequences whose tiles end before the share begins.
  FT_DEVICE void find_first() {
    for (index_ = 0; index_ < p_.sequences;) {
      const int32_t index = index_ + lane_index();
      int32_t before = index < p_.sequences ? room_of(index) : 0, all = before;
      gpu::scan_warp(before, all);
      const int passed =
          gpu::count_lanes(gpu::lanes_where(start_ + before - kMargin <= own_.begin));
      const int32_t room = gpu::shuffle(before, greater(passed - 1, 0));
      index_ += passed, start_ += passed > 0 ? room : 0;
      if (passed < gpu::kWarpSize) return;
    }
  }

  const AttentionProblem& p_;
  const int32_t head_bits_;
  const uint32_t share_;
  uint32_t total_ = 0, count_ = 0;  // Of tiles with their margins, and of shares.
  Span own_{0, 0};
  int32_t index_ = 0, start_ = 0;  // The next sequence, and where its first margin begins.
};

// The block calls this together, once it has written its part of a sequence that was cut. The last
// to do so writes the results. `is_last` is shared.
template <class Shape, class Mma>
FT_DEVICE void merge_if_last(const AttentionProblem& p, const Task<Shape>& task,
                             const Partials<Mma>& partials, uint32_t* counters, bool& is_last) {
  using Threads = RowShares<Shape>;
  const uint32_t highest = task.splits.size() - 1;
  const int32_t first_share = task.splits.begin - task.sequence.index;
  __syncthreads();
  if (threadIdx.x == 0) {
    uint32_t* const counter =
        counters + ((first_share * p.kv_heads + task.kv_head) >> task.head_bits);
    is_last = Shape::Counter::increment(counter, highest) == highest;
  }
  __syncthreads();
  if (!is_last) return;
  const int dim = Threads::first_dim();
#pragma unroll 1
  for (int i = Threads::first_row(); i < task.count_rows(); i += Threads::kAtOnce) {
    const Row row = task.row(i);
    const int64_t place = p.row_index(task.parts_entry, row.head, row.query);
    partials.template sum<typename Threads::Own, 4>(p, place, dim, task.splits)
        .write_result(p, task.sequence.entry, row.head, row.query, dim);
  }
}

}  // namespace ft::portable::decoding
