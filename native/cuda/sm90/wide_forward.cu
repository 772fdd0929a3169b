// The forward pass for heads wider than kMaxHeadDim, as latent attention decodes with: keys of 576
// dims, whose first 512 are the values. It takes its work and merges its splits as the decoding
// kernels do, with the queries of a group of heads as the rows of one tile.
//
// No warpgroup can hold 512 sums for each of 64 rows, so each of two holds half. The first also
// finds the weights, and hands them to the second. Two warps take turns to load the tiles, and
// values that are a view of the keys are not loaded again.
#include "cuda/mma/traits.cuh"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/page_reader.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/softmax.cuh"
#include "gpu/attention/decode/launch_combine.cuh"
#include "gpu/attention/decode/splits.h"
#include "gpu/attention/decode/task.cuh"

namespace ft::sm90 {
namespace {

namespace decoding = portable::decoding;

template <class T>
struct WideForward : Roles {
  static constexpr int kHelpers = 3, kProducerRegisters = 56, kStages = 2;
  static constexpr int kRows = kGroupRows, kKeys = 64, kOwnDims = kMaxWideValueDim / kConsumers;
  static constexpr bool kSharesKeys = false;
  using Variant = decoding::BuiltInVariant;
  using Task = decoding::Task<WideForward>;
  using Mma = mma::Ampere<T>;
  using Mass = decoding::Mass<Mma>;
  using Tile = SharedTile<T, kKeys, kMaxWideHeadDim>;
  using Weights = Fragments<T, kKeys>;
  using Sums = Accumulator<kOwnDims>;

  struct Params {
    AttentionForward problem;
    Pages pages;  // Without a table, a page for each entry of the batch.
    uint32_t reciprocal;
    int32_t row_tiles;
    bool keys_hold_values;
    decoding::Partials<Mma> partials;
    Fault* fault;

    FT_DEVICE Task task() const { return Task(problem, row_tiles, partials.splits, {}); }
  };

  // Each thread of the second warpgroup gets what the same thread of the first has.
  struct Handover {
    uint4 weights[Weights::kCount / 4][kWarpgroupThreads];
    RowPair decays[kWarpgroupThreads];
  };

  struct Shared {
    Tile queries, stages[kStages];
    Handover handover;
    Mass masses[kRows];
    Pipe<1> query_pipe;
    Pipe<kStages> tile_pipe;
    Pipe<1, Threads> handover_pipe;

    FT_DEVICE void init() {
      query_pipe.init(1, 1);
      tile_pipe.init(1, kConsumers);
      handover_pipe.init(kWarpgroupThreads, 1);
    }
  };

  static FT_DEVICE void produce(const Params& params, Shared&) {
    params.task().report_sequence(params.problem, params.fault);
  }

  static FT_DEVICE void load_queries(const AttentionForward& p, Shared& shared, const Task& task) {
    using Rows = ScatteredRows<T>;
    const decoding::Row first = task.row(0);
    const int64_t start =
        p.q.offset(task.sequence.entry, task.position_of(first), task.kv_head * p.group_size());
    const Rows rows(static_cast<const T*>(p.q.data) + start, p.head_dim);
    Writer writer(shared.query_pipe);
#pragma unroll 1
    for (int top = 0; top < kRows; top += 32) {
      const decoding::Row row = task.row(top + lane_index());
      const int64_t own = p.q.offset(task.sequence.entry, task.position_of(row), row.head) - start;
      rows.copy(shared.queries, top, row.exists ? uint32_t(own / Rows::kChunk) : Rows::kNowhere);
    }
    writer.commit_chunks();
  }

  // Each of two warps fills one stage: with every other tile, or one with the keys and one with the
  // values.
  static FT_DEVICE void load_tiles(const Params& params, Shared& shared, const Task& task,
                                   int stage) {
    const AttentionForward& p = params.problem;
    const bool of_values = stage == 1 && !params.keys_hold_values;
    const int step = params.keys_hold_values ? kStages * kKeys : kKeys;
    PageReader<T, kKeys, kMaxWideHeadDim, PageTable::Optional> reader(
        params.pages, params.reciprocal, of_values ? p.v : p.k,
        of_values ? p.value_dim : p.head_dim, task.sequence, task.keys, task.kv_head);
    Writer writer(shared.tile_pipe);
    if (stage == 1) writer.skip();
    int key = task.keys.begin + (params.keys_hold_values ? stage * kKeys : 0);
    reader.look_up(key);
#pragma unroll 1
    for (; key < task.keys.end; key += step) {
      reader.copy(shared.stages[writer.acquire()], params.fault,
                  [&] { reader.look_up(key + step); });
      writer.commit_chunks();
      writer.skip();
    }
  }

  static FT_DEVICE void help(const Params& params, Shared& shared, int warp) {
    const Task task = params.task();
    if (task.keys.empty()) return;
    warp < kStages ? load_tiles(params, shared, task, warp)
                   : load_queries(params.problem, shared, task);
  }

  // Adds a tile's values to a warpgroup's sums, and releases it.
  static FT_DEVICE void add_values(Shared& shared, Reader<kStages, TensorCores>& tiles, int group,
                                   Sums& sums, Weights& weights, RowPair decay) {
    if (__any_sync(~0u, decay.half[0] != 1.f || decay.half[1] != 1.f)) scale_rows(sums, decay);
    const uint32_t values =
        shared_address(shared.stages[tiles.acquire()].panels[group * kOwnDims / kPanelColumns<T>]);
    mma_async<Accumulate>(sums, weights,
                          SharedMatrix<T, kKeys, kOwnDims, Tile::kPanelBytes, false>{values});
    finish(sums, weights);
    tiles.release();
  }

  static FT_DEVICE void mask(Accumulator<kKeys>& scores, const Task& task, int first_key) {
    const Band& band = task.sequence.band;
    if (band.covers(task.queries, {first_key, first_key + kKeys})) return;
    Span visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = task.row(thread_row() + 8 * half).query;
      visible[half] = band.keys_of({query, query + 1});
    }
    scores.each([&](float& score, int half, int column) {
      if (!visible[half].contains(first_key + thread_column() + column)) score = -kInfinity;
    });
  }

  static FT_DEVICE void lead(const Params& params, Shared& shared, const Task& task, Sums& sums) {
    const int thread = threadIdx.x % kWarpgroupThreads, end = warp_uniform(task.keys.end);
    OnlineSoftmax<T> softmax(FoldedScale::of(1.f), -kInfinity);
    Reader tiles(shared.tile_pipe);
    Writer handovers(shared.handover_pipe);
    if (!task.keys.empty()) Reader(shared.query_pipe).acquire();
#pragma unroll 1
    for (int key = warp_uniform(task.keys.begin); key < end; key += kKeys) {
      Accumulator<kKeys> scores;
      mma_async<Overwrite>(scores, shared.queries.all(),
                           transposed(shared.stages[tiles.acquire()].all()));
      finish(scores);
      if (!params.keys_hold_values) tiles.release();
      scores.each([&](float& score, int, int) { score = __fmul_rn(score, params.problem.scale); });
      mask(scores, task, key);
      const RowPair decay = softmax.follow(scores);
      softmax.absorb(scores);
      Weights weights;
      narrow(weights, scores);

      handovers.acquire();
#pragma unroll
      for (int i = 0; i < Weights::kCount / 4; ++i) {
        const uint32_t* const words = weights.words + 4 * i;
        shared.handover.weights[i][thread] = {words[0], words[1], words[2], words[3]};
      }
      shared.handover.decays[thread] = decay;
      handovers.commit_stores();
      add_values(shared, tiles, 0, sums, weights, decay);
    }
    softmax.conclude(1.f);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (thread_column() == 0)
        shared.masses[thread_row() + 8 * half] = {softmax.reference(half), softmax.sum(half)};
    }
  }

  static FT_DEVICE void follow(const Params& params, Shared& shared, const Task& task, Sums& sums) {
    const int thread = threadIdx.x % kWarpgroupThreads, end = warp_uniform(task.keys.end);
    Reader tiles(shared.tile_pipe);
    Reader handovers(shared.handover_pipe);
#pragma unroll 1
    for (int key = warp_uniform(task.keys.begin); key < end; key += kKeys) {
      if (!params.keys_hold_values) tiles.acquire(), tiles.release();
      handovers.acquire();
      Weights weights;
#pragma unroll
      for (int i = 0; i < Weights::kCount / 4; ++i) {
        const uint4 four = shared.handover.weights[i][thread];
        uint32_t* const words = weights.words + 4 * i;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      }
      const RowPair decay = shared.handover.decays[thread];
      handovers.release();
      add_values(shared, tiles, 1, sums, weights, decay);
    }
  }

  // One of the thread's two rows: a split's part of it, or else its result.
  static FT_DEVICE void store(const Params& params, const Task& task, int group, int half,
                              Mass mass, const Sums& sums) {
    const AttentionForward& p = params.problem;
    const decoding::Row row = task.row(thread_row() + 8 * half);
    if (!row.exists) return;
    const int64_t place = p.row_index(task.sequence.entry, row.head, task.position_of(row));
    const int first = group * kOwnDims + thread_column();
    const auto each_pair = [&](auto visit) {
#pragma unroll
      for (int column = 0; column < kOwnDims; column += 8) {
        const float* const pair = sums.values + column / 2 + 2 * half;
        if (first + column < p.value_dim) visit(first + column, pair[0], pair[1]);
      }
    };
    if (params.partials.splits > 1) {
      const int64_t part = place * params.partials.splits + task.split;
      float* const to = params.partials.sums + part * p.value_dim;
      if (first == 0) params.partials.masses[part] = mass;
      each_pair([&](int dim, float a, float b) { *reinterpret_cast<float2*>(to + dim) = {a, b}; });
    } else {
      const decoding::FinishedRow<Mma> finished(p, row.head, mass);
      T* const to = static_cast<T*>(p.out.data) +
                    p.out.offset(task.sequence.entry, task.position_of(row), row.head);
      if (first == 0) p.store_lse(place, finished.lse);
      each_pair([&](int dim, float a, float b) {
        *reinterpret_cast<uint32_t*>(to + dim) = pack<T>(a * finished.factor, b * finished.factor);
      });
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    gpu::admit_next_kernel();
    const Task task = params.task();
    Sums sums;
    sums.clear();
    group == 0 ? lead(params, shared, task, sums) : follow(params, shared, task, sums);
    barrier_sync(1, kConsumers * kWarpgroupThreads);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      store(params, task, group, half, shared.masses[thread_row() + 8 * half], sums);
  }
};

template <class T>
void launch_wide(const gpu::Context& context, const AttentionForward& p) {
  using Kernel = WideForward<T>;
  const int64_t row_tiles = decoding::count_row_tiles(p, Kernel::kRows);
  require(row_tiles * Kernel::kRows <= INT32_MAX, "fewer than 2^31 queries in a group of heads");
  const Pages pages = p.pages.table ? p.pages : Pages{nullptr, p.batch, p.keys, 0};
  require(reaches_pages(p, pages) && p.q.offset(0, p.queries - 1, p.heads - 1) / 8 < UINT32_MAX,
          "tensors of under 64 GiB, for wide heads");
  const bool keys_hold_values =
      p.v.data == p.k.data && p.value_dim <= p.head_dim && p.v.batch_stride == p.k.batch_stride &&
      p.v.position_stride == p.k.position_stride && p.v.head_stride == p.k.head_stride;
  // A block's queries and its part of the results take as many bytes as three tiles of keys.
  constexpr int kSplitLength = 3;
  const int64_t blocks = row_tiles * p.batch * p.kv_heads;
  const int32_t least =
      decoding::splits_for_uneven(p, blocks, context.multiprocessors, kSplitLength);
  const int32_t splits =
      decoding::plan_waves(p, blocks, context.multiprocessors, {1, 1}, least, kSplitLength).splits;
  const typename Kernel::Params params{
      p,
      pages,
      UINT32_MAX / uint32_t(pages.size),
      int32_t(row_tiles),
      keys_hold_values,
      decoding::take_partials<typename Kernel::Mma>(context, p, p.batch, splits),
      context.fault};
  gpu::launch(context, entry_of<Kernel>(),
              {blocks * splits, kBlockThreads<Kernel>, sizeof(typename Kernel::Shared)}, params);
  if (splits > 1) decoding::launch_combine(context, p, params.partials);
}

}  // namespace

void wide_forward(const gpu::Context& context, const AttentionForward& p) {
  p.dtype == DType::Float16 ? launch_wide<gpu::Float16>(context, p)
                            : launch_wide<gpu::BFloat16>(context, p);
}

}  // namespace ft::sm90
