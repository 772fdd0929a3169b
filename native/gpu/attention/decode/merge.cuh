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
    const int total = int(packed_rows(p));
#pragma unroll 1
    for (int first = 0; first < total; first += kRows) {
      const Span round{first, lesser(first + kRows, total)};
      __syncthreads();
      unrolled<Mma::kLaneRows>([&](int i) {
        const int warp = warp_index(), slot = Mma::row(i) % kRows;
        if (round.contains(Mma::row(i))) rows.hand_over(i, masses_[warp][slot], sums_[warp][slot]);
      });
      __syncthreads();

      const int dim = threadIdx.x % kAlong * kPartDims;
      if (dim >= p.value_dim) continue;
#pragma unroll 1
      for (int slot = threadIdx.x / kAlong; slot < round.size(); slot += Shape::kThreads / kAlong) {
        const Part<Mma> part = read(0, slot, dim).template plus<Shape::kWarps - 1>([&](int i) {
          return read(i + 1, slot, dim);
        });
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
  // All of a warp's rows at once would take more memory than Turing's tiles do.
  static constexpr int kRows = kBlock / 2, kAlong = Shape::kDim / kPartDims;
  static_assert(Shape::kThreads % kAlong == 0, "the threads cover whole rows");

  FT_DEVICE Part<Mma> read(int warp, int slot, int dim) const {
    return {masses_[warp][slot],
            *reinterpret_cast<const typename Part<Mma>::Sums*>(sums_[warp][slot] + dim)};
  }

  // The padding puts the rows of half a warp in different banks.
  alignas(16) float sums_[Shape::kKeyWarps][kRows][Shape::kDim + 8];
  Mass<Mma> masses_[Shape::kKeyWarps][kRows];
};

}  // namespace ft::portable::decoding
