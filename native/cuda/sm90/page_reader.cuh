// Pages may be as small as one key, so a warp gathers the rows of a tile.
#pragma once

#include "cuda/sm90/scattered_rows.cuh"
#include "gpu/report.cuh"

namespace ft::sm90 {

// Without a table, each entry of the batch is one page.
enum class PageTable { Given, Optional };

// One warp's way through the keys, or the values, of a job.
template <class T, int kRows, int kColumns, PageTable kTable = PageTable::Given>
class PageReader {
 public:
  FT_DEVICE PageReader(const Pages& pages, uint32_t reciprocal, const HeadTensor& tensor, int dims,
                       const Sequence& sequence, const Span& visible, int head)
      : pages_(pages),
        reciprocal_(reciprocal),
        table_(pages.table + int64_t(sequence.index) * pages.per_sequence),
        rows_(static_cast<const T*>(tensor.data) + head * tensor.head_stride, dims),
        page_stride_(tensor.batch_stride / kChunk),
        row_stride_(tensor.position_stride / kChunk),
        sequence_(sequence),
        visible_(visible) {}

  // Starts to read the table. A key that the job does not see is never looked up, since its page
  // may have been given up.
  FT_DEVICE void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int key = first_key + 32 * i + lane_index();
      const uint32_t position = sequence_.first_key + key;
      uint32_t entry = __umulhi(position, reciprocal_), offset = position - entry * pages_.size;
      if (offset >= pages_.size) ++entry, offset -= pages_.size;
      const bool is_seen = visible_.contains(key);
      const bool has_table = kTable == PageTable::Given || pages_.table;
      found_[i] = !has_table ? sequence_.entry : is_seen ? table_[entry] : 0;
      offsets_[i] = is_seen ? offset * row_stride_ : kNowhere;
    }
  }

  // Starts to copy those rows. Loads return in order, so a `look_up` that is not to wait for these
  // goes in `first`.
  template <class First>
  FT_DEVICE void copy(SharedTile<T, kRows, kColumns>& tile, Fault* fault, First first) {
    uint32_t own[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool is_real = uint32_t(found_[i]) < uint32_t(pages_.count);
      if (!is_real) gpu::report(fault, {Fault::Page, found_[i], pages_.count});
      own[i] =
          is_real && offsets_[i] != kNowhere ? found_[i] * page_stride_ + offsets_[i] : kNowhere;
    }
    first();
#pragma unroll
    for (int i = 0; i < kEach; ++i) rows_.copy(tile, 32 * i, own[i]);
  }

 private:
  static constexpr int kEach = kRows / 32, kChunk = ScatteredRows<T>::kChunk;
  static constexpr uint32_t kNowhere = ScatteredRows<T>::kNowhere;

  const Pages& pages_;
  const uint32_t reciprocal_;
  const int32_t* const table_;
  const ScatteredRows<T> rows_;
  const uint32_t page_stride_, row_stride_;  // In 16-byte chunks, as the offsets are.
  const Sequence& sequence_;
  const Span& visible_;
  int32_t found_[kEach];  // The pages of the lane's rows, and where in them those lie.
  uint32_t offsets_[kEach];
};

}  // namespace ft::sm90
