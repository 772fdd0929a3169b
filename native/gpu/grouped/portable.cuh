// The grouped product over an MMA trait, with a block for each tile.
#pragma once

#include "gpu/attention/portable/tiles.cuh"
#include "gpu/grouped/problem.h"

namespace ft::grouped {

template <class Mma, Layout kLayout>
struct Portable {
  using T = typename Mma::Element;
  static constexpr int kThreads = 256, kColumns = 128, kDepth = 64 / sizeof(T), kStages = 3;
  static constexpr int kWarpRows = kTileRows / 2,
                       kWarpColumns = kColumns / (kThreads / gpu::kWarpSize / 2);
  using Sums = portable::Accumulator<Mma, kWarpRows, kWarpColumns>;

  // kLength rows or columns of the result's tile, by kDepth.
  template <int kLength, bool kDepthRunsDown>
  struct Operand {
    portable::SharedTile<Mma, kDepthRunsDown ? kDepth : kLength, kDepthRunsDown ? kLength : kDepth>
        tile;

    FT_DEVICE void load(const Matrices& from, int group, int first, int end, int depth,
                        int end_depth) {
      T* const data = static_cast<T*>(from.data) + group * from.group_stride;
      const int row = kDepthRunsDown ? depth : first, column = kDepthRunsDown ? first : depth;
      tile.template load<kThreads>({data + row * from.pitch + column, from.pitch,
                                    (kDepthRunsDown ? end_depth : end) - row,
                                    (kDepthRunsDown ? end : end_depth) - column});
    }

    FT_DEVICE auto from(int first) {
      const portable::SharedView<T, kDepthRunsDown> view{tile.elements, tile.kStride};
      return view.from(first, 0);
    }
  };

  struct Stage {
    Operand<kTileRows, kLayout == Layout::AlongDepth> a;
    Operand<kColumns, kLayout != Layout::ByTransposed> b;

    FT_DEVICE void load(const Problem& p, const Job& job, int depth) {
      if (depth < job.end_depth) {
        a.load(p.a, 0, job.row, job.end_row, depth, job.end_depth);
        b.load(p.b, kLayout == Layout::AlongDepth ? 0 : job.group, job.column, p.n, depth,
               job.end_depth);
      }
      Mma::commit_copies();
    }
  };

  // `top` and `left` place the warp's sums in the result.
  template <class Out>
  static FT_DEVICE void store(const Problem& p, const Job& job, Sums& sums, int top, int left) {
    Out* const out = static_cast<Out*>(p.out.data) +
                     (kLayout == Layout::AlongDepth ? job.group * p.out.group_stride : 0);
    const T* const bias = p.bias_of<T>(job);
    sums.each_block([&](auto& block, int block_row, int block_column) {
      portable::unrolled<Mma::kLaneRows, Mma::kLaneColumns / 2>([&](int i, int j) {
        const int row = top + block_row + Mma::row(i);
        const int column = left + block_column + Mma::column(2 * j);
        if (row >= job.end_row || column >= p.n) return;
        gpu::Pack<Out, 2> pair;
        portable::unrolled<2>([&](int next) {
          const float sum = block.at[i][2 * j + next];
          pair[next] = Out(bias ? sum + float(bias[column + next]) : sum);
        });
        *reinterpret_cast<gpu::Pack<Out, 2>*>(out + row * p.out.pitch + column) = pair;
      });
    });
  }

  static FT_DEVICE void run(const Problem& p, const Job& job, Stage* stages) {
    const int row = portable::warp_index() % 2 * kWarpRows;
    const int column = portable::warp_index() / 2 * kWarpColumns;
    const bool has_work = job.row + row < job.end_row && job.column + column < p.n;
    portable::unrolled<kStages - 1>([&](int i) { stages[i].load(p, job, job.depth + i * kDepth); });

    Sums sums{};
    int stage = 0;
#pragma unroll 1
    for (int depth = job.depth; depth < job.end_depth; depth += kDepth) {
      Mma::template await_copies<kStages - 2>();
      __syncthreads();
      stages[stage > 0 ? stage - 1 : kStages - 1].load(p, job, depth + (kStages - 1) * kDepth);
      if (has_work) {
        portable::add_product<kDepth>(sums, stages[stage].a.from(row),
                                      stages[stage].b.from(column).transposed());
      }
      stage = stage + 1 < kStages ? stage + 1 : 0;
    }
    if (kLayout == Layout::AlongDepth && p.widens)
      return store<float>(p, job, sums, job.row + row, job.column + column);
    store<T>(p, job, sums, job.row + row, job.column + column);
  }
};

template <class Mma, Layout kLayout>
__global__ void __launch_bounds__((Portable<Mma, kLayout>::kThreads))
    multiply_tile(const FT_GRID_CONSTANT Problem p) {
  using Kernel = Portable<Mma, kLayout>;
  extern __shared__ __align__(128) uint4 memory[];
  const Jobs<kLayout, Kernel::kColumns> jobs(p);
  if (blockIdx.x < jobs.count())
    Kernel::run(p, jobs.at(blockIdx.x), reinterpret_cast<typename Kernel::Stage*>(memory));
}

template <class Mma>
void launch_portable(const gpu::Context& context, const Problem& p) {
  with_layout(p.layout, [&](auto layout) {
    constexpr Layout kLayout = decltype(layout)::value;
    using Kernel = Portable<Mma, kLayout>;
    const size_t bytes = Kernel::kStages * sizeof(typename Kernel::Stage);
    gpu::launch(context, multiply_tile<Mma, kLayout>,
                {p.most_jobs(Kernel::kColumns), Kernel::kThreads, bytes}, p);
  });
}

}  // namespace ft::grouped
