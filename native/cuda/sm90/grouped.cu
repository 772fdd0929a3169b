// The grouped product on Hopper. Each block stays for many tiles, and each of its two warpgroups
// takes 64 rows of one. The next tile's operands arrive while the last is stored.
#include "cuda/grouped/chips.h"
#include "cuda/sm90/encode_map.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tiles.cuh"

namespace ft::sm90 {
namespace {

using grouped::Job;
using grouped::kTileRows;
using grouped::Layout;

constexpr int kDepth = 64;

struct GroupedParams {
  CUtensorMap a, b;
  grouped::Problem problem;
};

template <class T, Layout kLayout, int kColumns>
struct Grouped : Roles {
  static constexpr bool kAlongDepth = kLayout == Layout::AlongDepth;
  static constexpr bool kByTransposed = kLayout == Layout::ByTransposed;
  static constexpr int kStages = kColumns > 128 ? 4 : 8;
  using Params = GroupedParams;
  using Jobs = grouped::Jobs<kLayout, kColumns>;

  struct Stage {
    SharedTile<T, kAlongDepth ? kDepth : kTileRows, kAlongDepth ? kTileRows : kDepth> a;
    SharedTile<T, kByTransposed ? kColumns : kDepth, kByTransposed ? kDepth : kColumns> b;

    // A ragged box gives zeros past its group's end.
    FT_DEVICE void load(const Params& params, const Job& job, int depth, Barrier& done) {
      if constexpr (kAlongDepth) {
        const Box terms = ragged_box(0, job.depth, job.end_depth - job.depth, depth - job.depth);
        a.load(params.a, terms, done, job.row);
        b.load(params.b, terms, done, job.column);
      } else {
        a.load(params.a, ragged_box(0, job.row, job.end_row - job.row, 0), done, depth);
        b.load(params.b, {kByTransposed ? job.column : depth, job.group}, done,
               kByTransposed ? depth : job.column);
      }
    }

    FT_DEVICE auto left(int group) const {
      if constexpr (kAlongDepth) return transposed(a.panel(group));
      if constexpr (!kAlongDepth) return a.template rows<kGroupRows>(group * kGroupRows);
    }

    FT_DEVICE auto right() const {
      if constexpr (kByTransposed) return transposed(b.all());
      if constexpr (!kByTransposed) return b.all();
    }
  };

  struct Shared {
    Stage stages[kStages];
    Pipe<kStages> pipe;

    FT_DEVICE void init() { pipe.init(1, kConsumers); }
  };

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    prefetch_map(params.a);
    prefetch_map(params.b);
    Writer writer(shared.pipe);
    const Jobs jobs(params.problem);
    for (uint32_t index = blockIdx.x; index < jobs.count(); index += gridDim.x) {
      const Job job = jobs.at(index);
#pragma unroll 1
      for (int depth = job.depth; depth < job.end_depth; depth += kDepth) {
        Stage& stage = shared.stages[writer.acquire()];
        stage.load(params, job, depth, writer.commit(sizeof(Stage)));
      }
    }
  }

  // `bias` starts at the thread's first column, from which on it has `columns`.
  static FT_DEVICE void add_bias(Accumulator<kColumns>& sums, const T* bias, int columns) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      const float2 pair =
          unpack<T>(column < columns ? *reinterpret_cast<const uint32_t*>(bias + column) : 0);
      float* const values = sums.values + column / 2;
      values[0] += pair.x, values[1] += pair.y, values[2] += pair.x, values[3] += pair.y;
    }
  }

  static FT_DEVICE void store_floats(const grouped::Problem& p, const Job& job, int top,
                                     const Accumulator<kColumns>& sums) {
    const int first = job.column + thread_column();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = top + thread_row() + 8 * half;
      float* const to = static_cast<float*>(p.out.data) + job.group * p.out.group_stride +
                        row * p.out.pitch + first;
      const int limit = row < job.end_row ? p.n - first : 0;
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        const float* const pair = sums.values + column / 2 + 2 * half;
        store_if(column < limit, to + column,
                 uint2{__float_as_uint(pair[0]), __float_as_uint(pair[1])});
      }
    }
    gpu::sync_warp();
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    const grouped::Problem& p = params.problem;
    Lookahead<kStages> ahead(shared.pipe);
    Reader behind(shared.pipe);
    const Jobs jobs(p);
    for (uint32_t index = blockIdx.x; index < warp_uniform(jobs.count()); index += gridDim.x) {
      const Job job = jobs.at(index);
      const int top = job.row + group * kGroupRows;
      const int steps = warp_uniform(ceil_div(job.end_depth - job.depth, kDepth));
      if (warp_uniform(int(top >= job.end_row))) {
        for (int step = 0; step < steps; ++step) ahead.next(), behind.release();
        continue;
      }

      Accumulator<kColumns> sums;
      sums.clear();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const Stage& stage = shared.stages[ahead.next()];
        mma_async<Accumulate>(sums, stage.left(group), stage.right());
        finish<1>();
        if (step > 0) behind.release();
      }
      finish(sums);
      if (steps > 0) behind.release();

      if (kAlongDepth && p.widens) {
        store_floats(p, job, top, sums);
        continue;
      }
      const int column = job.column + thread_column();
      if (!kAlongDepth && p.bias_of<T>(job))
        add_bias(sums, p.bias_of<T>(job) + column, p.n - column);
      const HeadTensor out{static_cast<T*>(p.out.data) + job.column, p.out.group_stride,
                           p.out.pitch};
      store_rows<T>(out, {kAlongDepth ? job.group : 0, 0, top}, job.end_row, p.n - job.column, sums,
                    {{1.f, 1.f}});
    }
  }
};

template <class T, Layout kLayout, int kColumns>
void launch_grouped(const gpu::Context& context, const grouped::Problem& p) {
  const auto map_of = [&](const grouped::Matrices& x, int groups, int rows, int columns, int box,
                          bool ragged) {
    return encode_map({x.data, 0, x.pitch, x.group_stride}, p.dtype, 1, rows, groups, columns, box,
                      ragged);
  };
  using Kernel = Grouped<T, kLayout, kColumns>;
  GroupedParams params{{}, {}, p};
  if constexpr (Kernel::kAlongDepth) {
    params.a = map_of(p.a, 1, p.k, p.m, kDepth, true);
    params.b = map_of(p.b, 1, p.k, p.n, kDepth, true);
  } else {
    params.a = map_of(p.a, 1, p.m, p.k, kTileRows, true);
    params.b = Kernel::kByTransposed ? map_of(p.b, p.groups, p.n, p.k, kColumns, false)
                                     : map_of(p.b, p.groups, p.k, p.n, kDepth, false);
  }
  const int64_t blocks = lesser<int64_t>(p.most_jobs(kColumns), context.multiprocessors);
  gpu::launch(context, specialised<Kernel>,
              {blocks, kBlockThreads<Kernel>, sizeof(typename Kernel::Shared)}, params);
}

// Narrow tiles spread a small product over more multiprocessors, and give the same bits.
template <class T>
void launch_typed(const gpu::Context& context, const grouped::Problem& p) {
  grouped::with_layout(p.layout, [&](auto layout) {
    constexpr Layout kLayout = decltype(layout)::value;
    p.n <= 128 || p.most_jobs(256) < context.multiprocessors
        ? launch_grouped<T, kLayout, 64>(context, p)
        : launch_grouped<T, kLayout, 256>(context, p);
  });
}

}  // namespace
}  // namespace ft::sm90

void ft::grouped::on_hopper(const gpu::Context& context, const Problem& p) {
  p.dtype == DType::Float16 ? sm90::launch_typed<gpu::Float16>(context, p)
                            : sm90::launch_typed<gpu::BFloat16>(context, p);
}
