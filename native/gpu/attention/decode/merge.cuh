// Adding up the warps of a block, where they have shared out its keys.
#pragma once

#include "gpu/attention/decode/rows.cuh"

namespace ft::portable::decoding {

// Lies in shared memory, over the tiles. Most of a warp's rows are padding, so only those that
// exist pass through it, and all threads share them out.
template <class Shape>
class Merger {
 public:
  using Mma = typename Shape::Mma;

  // Writes the block's partials, or with one split its results.
  FT_DEVICE void finish(const AttentionProblem& p, const Task<Shape>& task,
                        const WarpRows<Shape>& rows, const Partials<Mma>& partials) {
    const int total = task.count_rows(), dim = Threads::first_dim();
#pragma unroll 1
    for (int first = 0; first < total; first += kRows) {
      const Span round{first, lesser(first + kRows, total)};
      __syncthreads();
      unrolled<Mma::kLaneRows>([&](int i) {
        const int warp = warp_index(), slot = Mma::row(i) % kRows;
        if (round.contains(Mma::row(i))) rows.hand_over(i, masses_[warp][slot], sums_[warp][slot]);
      });
      __syncthreads();

      const int slot = Threads::first_row();
      if (slot < round.size()) {
        const Span warps = task.warps_of(first + slot);
        const auto read = [&](int i) {
          const int warp = warps.begin + i;
          if (warp >= warps.end) return Own::none();
          return Own::read(masses_[warp][slot], sums_[warp][slot] + dim, Shape::kDim);
        };
        const Own part =
            read(0).template plus<Shape::kWarps - 1>([&](int i) { return read(i + 1); });
        const Row row = task.row(first + slot);
        if (task.splits.size() > 1) {
          partials.write(p, p.row_index(task.parts_entry, row.head, row.query), task.split, dim,
                         part);
        } else {
          part.write_result(p, task.sequence.entry, row.head, row.query, dim);
        }
      }
    }
  }

 private:
  using Threads = RowShares<Shape>;
  using Own = typename Threads::Own;
  // All of a warp's rows at once would take more memory than a short ring of tiles does.
  static constexpr int kRows = lesser(Shape::kStreams ? kBlock : kBlock / 2, Threads::kAtOnce);

  // The padding puts the rows of half a warp in different banks.
  alignas(16) float sums_[Shape::kKeyWarps][kRows][Shape::kDim + 8];
  Mass<Mma> masses_[Shape::kKeyWarps][kRows];
};

}  // namespace ft::portable::decoding
