// The grouped product on Hopper. Each block stays for many tiles, and each of its two warpgroups
// takes 64 rows of one. The next tile is multiplied while TMA stores the last. Wide tiles go to
// pairs of blocks, which share each load of b where their rows are of one group.
#include "cuda/grouped/chips.h"
#include "cuda/sm90/encode_map.h"
#include "cuda/sm90/outbox.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace ft::sm90 {
namespace {

using grouped::Job;
using grouped::kTileRows;
using grouped::Layout;

constexpr int kDepth = 64;

struct GroupedParams {
  CUtensorMap a, b, out;
  grouped::Problem problem;
};

template <class T, Layout kLayout, int kColumns>
struct Grouped : Roles {
  static constexpr bool kAlongDepth = kLayout == Layout::AlongDepth;
  static constexpr bool kByTransposed = kLayout == Layout::ByTransposed;
  static constexpr bool kInPairs = kColumns > 128;
  static constexpr int kStacked = kInPairs ? 2 : 1, kStages = kColumns > 128 ? 4 : 8;
  // Of b, the columns of one load.
  static constexpr int kBoxColumns = kByTransposed ? kColumns / kStacked : kPanelColumns<T>;
  using Params = GroupedParams;
  using Jobs = grouped::Jobs<kLayout, kColumns, kStacked>;

  static FT_DEVICE int place() { return blockIdx.x % kStacked; }

  // A block's job, beside what it has in common with the other block's.
  struct Turn : Job {
    bool shares;
    int steps;

    FT_DEVICE Turn(const Jobs& jobs, uint32_t index) : Job(jobs.at(index, place())) {
      const Job other = jobs.at(index, kStacked - 1 - place());
      shares = kInPairs && other.group == group;
      steps = ceil_div(greater(end_depth, other.end_depth) - depth, kDepth);
    }
  };

  struct Stage {
    SharedTile<T, kAlongDepth ? kDepth : kTileRows, kAlongDepth ? kTileRows : kDepth> a;
    SharedTile<T, kByTransposed ? kColumns : kDepth, kByTransposed ? kDepth : kColumns> b;

    // A ragged box gives zeros past its group's end.
    FT_DEVICE void load(const Params& params, const Turn& job, int depth, Barrier& done) {
      const Box terms = kAlongDepth
                            ? ragged_box(0, job.depth, job.end_depth - job.depth, depth - job.depth)
                            : Box{depth, job.group, 0, 0};
      if constexpr (kAlongDepth) {
        a.load(params.a, terms, done, job.row);
      } else {
        a.load(params.a, rows_of(job), done, depth);
      }
#pragma unroll
      for (int first = 0; first < kColumns; first += kBoxColumns) {
        void* const to = reinterpret_cast<T*>(b.panels) + first * kDepth;
        const int column = job.column + first, dim = kByTransposed ? depth : column;
        const Box box = kByTransposed ? Box{column, job.group, 0, 0} : terms;
        if (!job.shares) {
          load_box(to, params.b, dim, box, done);
        } else if (first * 2 / kColumns == place()) {
          load_box_for_pair(to, params.b, dim, box, done);
        }
      }
    }

    FT_DEVICE auto left(int group) const {
      if constexpr (kAlongDepth) return in_own_block(transposed(a.panel(group)));
      if constexpr (!kAlongDepth)
        return in_own_block(a.template rows<kGroupRows>(group * kGroupRows));
    }

    FT_DEVICE auto right() const {
      if constexpr (kByTransposed) return in_own_block(transposed(b.all()));
      if constexpr (!kByTransposed) return in_own_block(b.all());
    }
  };

  struct Shared {
    Stage stages[kStages];
    Outbox<T, kColumns / kStacked> outboxes[kConsumers];  // Half a wide tile is all that fits.
    Pipe<kStages> pipe;

    FT_DEVICE void init() { pipe.init(1, kStacked * kConsumers); }
  };

  static FT_DEVICE Box rows_of(const Job& job) {
    return kAlongDepth ? Box{job.row, job.group, 0, 0}
                       : ragged_box(0, job.row, job.end_row - job.row, 0);
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    prefetch_map(params.a);
    prefetch_map(params.b);
    Writer writer(shared.pipe);
    const Jobs jobs(params.problem);
    for (uint32_t index = blockIdx.x / kStacked; index < jobs.count();
         index += gridDim.x / kStacked) {
      const Turn job(jobs, index);
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step) {
        Stage& stage = shared.stages[writer.acquire()];
        stage.load(params, job, job.depth + step * kDepth, writer.commit(sizeof(Stage)));
      }
    }
    if constexpr (kInPairs) writer.await_readers();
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
    Lookahead<kStages> operands(shared.pipe);
    const auto release = [&](int stage) { operands.template release_in_blocks<kStacked>(stage); };
    const Jobs jobs(p);
    for (uint32_t index = blockIdx.x / kStacked; index < warp_uniform(jobs.count());
         index += gridDim.x / kStacked) {
      const Turn job(jobs, index);
      const int top = job.row + group * kGroupRows;
      const bool has_rows = warp_uniform(int(top < job.end_row));
      const int steps = warp_uniform(has_rows && job.group >= 0 ? job.steps : 0);
      for (int step = steps; step < warp_uniform(job.steps); ++step) release(operands.next());
      if (!has_rows) continue;

      Accumulator<kColumns> sums;
      sums.clear();
      int last = -1;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const int stage = operands.next();
        mma_async<Accumulate>(sums, shared.stages[stage].left(group), shared.stages[stage].right());
        finish<1>();
        release(last);
        last = stage;
      }
      finish(sums);
      release(last);

      if (kAlongDepth && p.widens) {
        store_floats(p, job, top, sums);
        continue;
      }
      const int column = job.column + thread_column();
      if (!kAlongDepth && p.bias_of<T>(job))
        add_bias(sums, p.bias_of<T>(job) + column, p.n - column);
      shared.outboxes[group].send(params.out, rows_of(job).moved(group * kGroupRows), sums,
                                  {{1.f, 1.f}}, job.column);
    }
    await_stored_boxes();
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
  GroupedParams params{{}, {}, {}, p};
  if constexpr (Kernel::kAlongDepth) {
    params.a = map_of(p.a, 1, p.k, p.m, kDepth, true);
    params.b = map_of(p.b, 1, p.k, p.n, kDepth, true);
  } else {
    params.a = map_of(p.a, 1, p.m, p.k, kTileRows, true);
    params.b = Kernel::kByTransposed ? map_of(p.b, p.groups, p.n, p.k, Kernel::kBoxColumns, false)
                                     : map_of(p.b, p.groups, p.k, p.n, kDepth, false);
  }
  if (!p.widens)
    params.out = map_of(p.out, Kernel::kAlongDepth ? p.groups : 1, p.m, p.n, kWarpRows,
                        !Kernel::kAlongDepth);
  const int64_t blocks = lesser<int64_t>(p.most_jobs(kColumns), context.multiprocessors);
  gpu::launch(context, entry_of<Kernel>(),
              {blocks / Kernel::kStacked * Kernel::kStacked, kBlockThreads<Kernel>,
               sizeof(typename Kernel::Shared)},
              params);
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
