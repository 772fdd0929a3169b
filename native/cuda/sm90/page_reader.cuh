// Pages may be as small as one key, which would take TMA an instruction for each. So a warp gathers
// the rows of a tile instead.
#pragma once

#include "cuda/sm90/variant.cuh"
#include "gpu/report.cuh"

namespace ft::sm90 {

// One warp's way through the keys, or the values, of a job. It gets few of its scheduler's cycles,
// so each row must take few instructions.
template <class T, int kRows, int kColumns>
class PageReader {
 public:
  FT_DEVICE PageReader(const Pages& pages, uint32_t reciprocal, const HeadTensor& tensor, int dims,
                       const gpu::PlannedTile& job, int head)
      : pages_(pages),
        reciprocal_(reciprocal),
        table_(pages.table + int64_t(job.sequence.index) * pages.per_sequence),
        from_(reinterpret_cast<const uint4*>(static_cast<const T*>(tensor.data) +
                                             head * tensor.head_stride) +
              lane_index() % 8),
        page_stride_(tensor.batch_stride / kChunk),
        row_stride_(tensor.position_stride / kChunk),
        dims_left_(dims - lane_index() % 8 * kChunk),
        job_(job) {
    asm volatile("" : "+l"(from_));  // A row's address is then one instruction.
  }

  // Starts to read the table. A key that the job does not see is never looked up, since its page
  // may have been given up.
  FT_DEVICE void look_up(int tile) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int key = tile * kRows + 32 * i + lane_index();
      const uint32_t position = job_.sequence.first_key + key;
      uint32_t entry = __umulhi(position, reciprocal_), offset = position - entry * pages_.size;
      if (offset >= pages_.size) ++entry, offset -= pages_.size;
      const bool is_seen = job_.visible.contains(key);
      found_[i] = is_seen ? table_[entry] : 0,
      offsets_[i] = is_seen ? offset * row_stride_ : kNowhere;
    }
  }

  // Starts to copy those rows. Eight lanes take a row's line in each panel, and what is not there
  // becomes 0.
  FT_DEVICE void copy(SharedTile<T, kRows, kColumns>& tile, Fault* fault) const {
    const int lane = lane_index();
    const uint32_t to[] = {shared_address(&tile.chunk(lane / 8, lane % 8 * kChunk)),
                           shared_address(&tile.chunk(lane / 8 + 4, lane % 8 * kChunk))};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool is_real = uint32_t(found_[i]) < uint32_t(pages_.count);
      if (!is_real) gpu::report(fault, {Fault::Page, found_[i], pages_.count});
      const uint32_t own =
          is_real && offsets_[i] != kNowhere ? found_[i] * page_stride_ + offsets_[i] : kNowhere;
      gpu::sync_warp();
      uint32_t starts[8];
#pragma unroll
      for (int pass = 0; pass < 8; ++pass)
        starts[pass] = __shfl_sync(~0u, own, lane / 8 + 4 * pass);
#pragma unroll
      for (int pass = 0; pass < 8; ++pass) {
#pragma unroll
        for (int panel = 0; panel < kColumns / kPanelColumns<T>; ++panel)
          copy_chunk(
              to[pass % 2] + (32 * i + pass / 2 * 8) * kPanelRowBytes + panel * tile.kPanelBytes,
              from_ + starts[pass] + 8 * panel,
              starts[pass] != kNowhere && panel * kPanelColumns<T> < dims_left_);
      }
    }
  }

 private:
  static constexpr int kEach = kRows / 32, kChunk = 8;
  static constexpr uint32_t kNowhere = ~0u;

  const Pages& pages_;
  const uint32_t reciprocal_;
  const int32_t* const table_;
  const uint4* from_;
  const uint32_t page_stride_, row_stride_;  // In 16-byte chunks, as the offsets are.
  const int dims_left_;
  const gpu::PlannedTile& job_;
  int32_t found_[kEach];  // The pages of the lane's rows, and where in them those lie.
  uint32_t offsets_[kEach];
};

}  // namespace ft::sm90
