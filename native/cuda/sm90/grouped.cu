// The grouped product on Hopper. Each block stays for many tiles, and each of its two warpgroups
// takes 64 rows of one. The next tile is multiplied while TMA stores the last. Wide tiles go to
// pairs of blocks, which share each load of b where their rows are of one group.
//
// An operand whose rows are looked up in a table is copied by the three warps beside the producer,
// which take the stages in turn.
#include "cuda/grouped/chips.h"
#include "cuda/sm90/encode_map.h"
#include "cuda/sm90/outbox.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/scattered_rows.cuh"
#include "cuda/sm90/schedule.cuh"
#include "gpu/report.cuh"

namespace ft::sm90 {
namespace {

using grouped::Job;
using grouped::kTileRows;
using grouped::Layout;
using grouped::Operand;

constexpr int kDepth = 64;

struct GroupedParams {
  CUtensorMap a, b, out;
  grouped::Problem problem;
  Fault* fault;
  uint32_t* counter;
};

template <class T, Layout kLayout, int kColumns, Operand kLookedUp>
struct Grouped : Roles {
  static constexpr bool kLooksUp = kLookedUp != Operand::None;
  static constexpr int kHelpers = kLooksUp ? 3 : 0, kProducerRegisters = kLooksUp ? 56 : 24;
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
      // A step keeps the two blocks together, even where a group is empty.
      steps = ceil_div(greater(greater(end_depth, other.end_depth) - depth, 1), kDepth);
    }
  };

  struct Stage {
    SharedTile<T, kAlongDepth ? kDepth : kTileRows, kAlongDepth ? kTileRows : kDepth> a;
    SharedTile<T, kByTransposed ? kColumns : kDepth, kByTransposed ? kDepth : kColumns> b;

    static constexpr uint32_t kTmaBytes =
        (kLookedUp == Operand::A ? 0 : sizeof(a)) + (kLookedUp == Operand::B ? 0 : sizeof(b));

    FT_DEVICE auto& looked_up() {
      if constexpr (kLookedUp == Operand::B) return b;
      if constexpr (kLookedUp != Operand::B) return a;
    }

    // A ragged box gives zeros past its group's end.
    FT_DEVICE void load(const Params& params, const Turn& job, int depth, Barrier& done) {
      const Box terms = kAlongDepth
                            ? ragged_box(0, job.depth, job.end_depth - job.depth, depth - job.depth)
                            : Box{depth, job.group, 0, 0};
      if constexpr (kLookedUp != Operand::A)
        a.load(params.a, kAlongDepth ? terms : rows_of(job), done, kAlongDepth ? job.row : depth);
#pragma unroll
      for (int first = 0; kLookedUp != Operand::B && first < kColumns; first += kBoxColumns) {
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
    Claims<kInPairs> claims;
    Pipe<2, Threads> job_pipe;
    uint32_t job_indices[2];

    FT_DEVICE void init() {
      pipe.init(1 + kLooksUp, kStacked * kConsumers);
      claims.init();
      job_pipe.init(1, kConsumers, kHelpers);
    }
  };

  // Calls visit(turn) for each of the block's jobs. Along the depth they differ in length, so there
  // the producer claims each from a counter, and posts it to the other warps.
  template <bool kIsProducer, class Visitor>
  static FT_DEVICE void each_job(const Params& params, Shared& shared, Visitor visit) {
    gpu::await_last_kernel();
    const Jobs jobs(params.problem);
    const uint32_t count = kIsProducer ? jobs.count() : warp_uniform(jobs.count());
    const uint32_t claimants = gridDim.x / kStacked;
    Conditional<kIsProducer, Writer<2, Threads>, Reader<2, Threads>> posts(shared.job_pipe);
    for (uint32_t index = blockIdx.x / kStacked, turn = 0; index < count; ++turn) {
      visit(Turn(jobs, index));
      if constexpr (!kAlongDepth) {
        index += claimants;
      } else if constexpr (kIsProducer) {
        if (place() == 0) index = Schedule{params.counter, count}.claim(claimants);
        if constexpr (kInPairs) index = shared.claims.share(turn, index);
        shared.job_indices[posts.acquire()] = index;
        posts.commit_stores();
      } else {
        index = warp_uniform(shared.job_indices[posts.acquire()]);
        posts.release();
      }
    }
  }

  static FT_DEVICE Box rows_of(const Job& job) {
    return kAlongDepth ? Box{job.row, job.group, 0, 0}
                       : ragged_box(0, job.row, job.end_row - job.row, 0);
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    if (kLookedUp != Operand::A) prefetch_map(params.a);
    if (kLookedUp != Operand::B) prefetch_map(params.b);
    Writer writer(shared.pipe);
    each_job<true>(params, shared, [&](const Turn& job) {
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step) {
        Stage& stage = shared.stages[writer.acquire()];
        stage.load(params, job, job.depth + step * kDepth, writer.commit(Stage::kTmaBytes));
      }
    });
    if constexpr (kInPairs) writer.await_readers();
  }

  // Fills the looked-up tile of one step. The indices load while the warp waits for the stage.
  static FT_DEVICE void look_up(const Params& params, Shared& shared,
                                Writer<kStages, TensorCores>& writer, const Job& job, int depth) {
    using Rows = ScatteredRows<T>;
    const grouped::Problem& p = params.problem;
    const grouped::Matrices& table = kLookedUp == Operand::A ? p.a : p.b;
    const int top = kAlongDepth ? depth : job.row, end = kAlongDepth ? job.end_depth : job.end_row;
    const int column = !kAlongDepth ? depth : kLookedUp == Operand::A ? job.row : job.column;
    const int columns = !kAlongDepth ? p.k : kLookedUp == Operand::A ? p.m : p.n;
    constexpr int kEach = (kAlongDepth ? kDepth : kTileRows) / 32;
    int32_t indices[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int place = top + 32 * i + lane_index();
      indices[i] = place < end ? p.lookup.indices[place] : 0;
    }
    const Rows rows(static_cast<const T*>(table.data) + column, columns - column);
    auto& tile = shared.stages[writer.acquire()].looked_up();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const bool is_real = uint32_t(indices[i]) < uint32_t(p.lookup.rows);
      if (!is_real) gpu::report(params.fault, {Fault::Index, indices[i], p.lookup.rows});
      const bool is_there = is_real && top + 32 * i + lane_index() < end;
      rows.copy(tile, 32 * i,
                is_there ? indices[i] * uint32_t(table.pitch / Rows::kChunk) : Rows::kNowhere);
    }
    writer.commit_chunks();
  }

  static FT_DEVICE void help(const Params& params, Shared& shared, int warp) {
    Writer writer(shared.pipe);
    int to_skip = warp;
    each_job<false>(params, shared, [&](const Turn& job) {
#pragma unroll 1
      for (int step = 0; step < job.steps; ++step, --to_skip) {
        if (to_skip > 0) {
          writer.skip();
        } else {
          look_up(params, shared, writer, job, job.depth + step * kDepth);
          to_skip = kHelpers;
        }
      }
    });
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
    gpu::admit_next_kernel();
    const grouped::Problem& p = params.problem;
    Lookahead<kStages> operands(shared.pipe);
    const auto release = [&](int stage) { operands.template release_in_blocks<kStacked>(stage); };
    each_job<false>(params, shared, [&](const Turn& job) {
      const int top = job.row + group * kGroupRows;
      const bool has_rows = warp_uniform(int(top < job.end_row));
      const int steps = warp_uniform(has_rows && job.group >= 0 ? job.steps : 0);
      for (int step = steps; step < warp_uniform(job.steps); ++step) release(operands.next());
      if (!has_rows) return;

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

      if (kAlongDepth && p.widens) return store_floats(p, job, top, sums);
      const int column = job.column + thread_column();
      if (!kAlongDepth && p.bias_of<T>(job))
        add_bias(sums, p.bias_of<T>(job) + column, p.n - column);
      shared.outboxes[group].send(params.out, rows_of(job).moved(group * kGroupRows), sums,
                                  {{1.f, 1.f}}, job.column);
    });
    await_stored_boxes();
  }
};

template <class T, Layout kLayout, int kColumns, Operand kLookedUp = Operand::None>
void launch_grouped(const gpu::Context& context, const grouped::Problem& p) {
  const auto map_of = [&](const grouped::Matrices& x, int groups, int rows, int columns, int box,
                          bool ragged) {
    return encode_map({x.data, 0, x.pitch, x.group_stride}, p.dtype, 1, rows, groups, columns, box,
                      ragged);
  };
  using Kernel = Grouped<T, kLayout, kColumns, kLookedUp>;
  GroupedParams params{{}, {}, {}, p, context.fault, context.work_counters};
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
  const int64_t blocks =
      lesser<int64_t>(round_up(p.most_jobs(kColumns), Kernel::kStacked), context.multiprocessors);
  gpu::launch_early(context, entry_of<Kernel>(),
                    {blocks / Kernel::kStacked * Kernel::kStacked, kBlockThreads<Kernel>,
                     sizeof(typename Kernel::Shared)},
                    params);
}

// Narrow tiles spread a small product over more multiprocessors, and give the same bits.
template <class T>
void launch_typed(const gpu::Context& context, const grouped::Problem& p) {
  grouped::with_layout(p.layout, [&](auto layout) {
    constexpr Layout kLayout = decltype(layout)::value;
    if (p.lookup.operand == Operand::A)
      return launch_grouped<T, kLayout, 256, Operand::A>(context, p);
    if constexpr (kLayout == Layout::AlongDepth) {
      if (p.lookup.operand == Operand::B)
        return launch_grouped<T, kLayout, 256, Operand::B>(context, p);
    }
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
