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
  static constexpr int kHelpers = 3, kProducerRegisters = 56, kStages = 4, kLoaders = 2;
  static constexpr int kRows = kGroupRows, kKeys = 32, kOwnDims = kMaxWideValueDim / kConsumers;
  static constexpr bool kSharesKeys = false;
  using Variant = decoding::BuiltInVariant;
  using Task = decoding::Task<WideForward>;
  using Mma = mma::Ampere<T>;
  using Mass = decoding::Mass<Mma>;
  using Tile = SharedTile<T, kKeys, kMaxWideHeadDim>;
  using Scores = Accumulator<kKeys>;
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

    FT_DEVICE void put(const Weights& given, RowPair decay) {
      const int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
      for (int i = 0; i < Weights::kCount / 4; ++i) {
        const uint32_t* const words = given.words + 4 * i;
        weights[i][thread] = {words[0], words[1], words[2], words[3]};
      }
      decays[thread] = decay;
    }

    FT_DEVICE RowPair get(Weights& taken) const {
      const int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
      for (int i = 0; i < Weights::kCount / 4; ++i) {
        const uint4 four = weights[i][thread];
        uint32_t* const words = taken.words + 4 * i;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
      }
      return decays[thread];
    }
  };

  struct Shared {
    SharedTile<T, kRows, kMaxWideHeadDim> queries;
    Tile stages[kStages];
    Handover handover;
    Mass masses[kRows];
    Pipe<1> query_pipe;
    Pipe<kStages> tile_pipe;
    Pipe<1, Threads> handover_pipe;

    FT_DEVICE void init() {
      query_pipe.init(1, 1);
      tile_pipe.init(32, kConsumers);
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

  // Each of two warps fills every other stage: with every other tile, or one with the keys and one
  // with the values.
  static FT_DEVICE void load_tiles(const Params& params, Shared& shared, const Task& task,
                                   int loader) {
    const AttentionForward& p = params.problem;
    const bool of_values = loader == 1 && !params.keys_hold_values;
    const int step = params.keys_hold_values ? kLoaders * kKeys : kKeys;
    PageReader<T, kKeys, kMaxWideHeadDim, PageTable::Optional> reader(
        params.pages, params.reciprocal, of_values ? p.v : p.k,
        of_values ? p.value_dim : p.head_dim, task.sequence, task.keys, task.kv_head);
    Writer writer(shared.tile_pipe);
    if (loader == 1) writer.skip();
    int key = task.keys.begin + (params.keys_hold_values ? loader * kKeys : 0);
    reader.look_up(key);
#pragma unroll 1
    for (; key < task.keys.end; key += step) {
      reader.copy(shared.stages[writer.acquire()], params.fault,
                  [&] { reader.look_up(key + step); });
      writer.commit_on_arrival();
      writer.skip();
    }
    await_chunks();
  }

  static FT_DEVICE void help(const Params& params, Shared& shared, int warp) {
    const Task task = params.task();
    if (task.keys.empty()) return;
    warp < kLoaders ? load_tiles(params, shared, task, warp)
                    : load_queries(params.problem, shared, task);
  }

  // A warpgroup's places in the pipe of tiles. Values that are not a view of their keys have the
  // stage after them.
  class Tiles {
   public:
    FT_DEVICE Tiles(const Params& params, Shared& shared)
        : stages_(shared.stages),
          keys_(shared.tile_pipe),
          values_(shared.tile_pipe),
          are_apart_(!params.keys_hold_values) {
      if (are_apart_) values_.skip();
    }

    FT_DEVICE const Tile& keys() { return arrived(keys_); }

    // After their keys.
    FT_DEVICE const Tile& values() {
      return are_apart_ ? arrived(values_) : stages_[values_.stage()];
    }

    FT_DEVICE void release_keys() {
      if (are_apart_) keys_.release();
      keys_.skip();
    }

    FT_DEVICE void release_values() {
      values_.release();
      if (are_apart_) values_.skip();
    }

   private:
    FT_DEVICE const Tile& arrived(Reader<kStages, TensorCores>& reader) {
      const Tile& tile = stages_[reader.acquire()];
      publish_to_async();
      return tile;
    }

    const Tile* stages_;
    Reader<kStages, TensorCores> keys_, values_;
    const bool are_apart_;
  };

  // Starts to add a tile's values to a warpgroup's sums.
  static FT_DEVICE void start_sums(Sums& sums, int group, Weights& weights, RowPair decay,
                                   const Tile& values) {
    if (__any_sync(~0u, decay.half[0] != 1.f || decay.half[1] != 1.f)) scale_rows(sums, decay);
    mma_async<Accumulate>(sums, weights,
                          values.template panel<kOwnDims>(group * kOwnDims / kPanelColumns<T>));
  }

  static FT_DEVICE void mask(Scores& scores, const Task& task, int first_key) {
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

  // The weights trail the scores by a tile, so each softmax runs under both warpgroups' sums.
  static FT_DEVICE void lead(const Params& params, Shared& shared, const Task& task,
                             OnlineSoftmax<T>& softmax, Sums& sums) {
    const int begin = warp_uniform(task.keys.begin), end = warp_uniform(task.keys.end);
    Tiles tiles(params, shared);
    Reader queries(shared.query_pipe);
    Writer handovers(shared.handover_pipe);
    Weights weights;
    RowPair decay;
    const auto start_scores = [&](Scores& scores, int first_key) {
      mma_async<Overwrite>(scores, shared.queries.all().after(uint32_t(first_key) >> 31),
                           transposed(tiles.keys().all()));
    };
    const auto weigh = [&](Scores& scores, int first_key) {
      tiles.release_keys();
      scores.each([&](float& score, int, int) { score = __fmul_rn(score, params.problem.scale); });
      mask(scores, task, first_key);
      decay = softmax.follow(scores);
      softmax.absorb(scores);
    };
    const auto start_both_sums = [&] {
      handovers.acquire();
      shared.handover.put(weights, decay);
      handovers.commit_stores();
      start_sums(sums, 0, weights, decay, tiles.values());
    };

    Scores opening;
    queries.acquire();
    start_scores(opening, begin);
    finish(opening);
    weigh(opening, begin);
    narrow(weights, opening);
#pragma unroll 1
    for (int key = begin + kKeys; key < end; key += kKeys) {
      Scores scores;
      start_scores(scores, key);
      start_both_sums();
      finish<1>(scores);
      weigh(scores, key);
      // This wait is over at once. Without it, ptxas would wait for the sums ahead of the softmax.
      queries.acquire(softmax.zero_when_summed());
      finish(sums, weights);
      tiles.release_values();
      narrow(weights, scores);
    }
    start_both_sums();
    finish(sums, weights);
  }

  static FT_DEVICE void follow(const Params& params, Shared& shared, const Task& task, Sums& sums) {
    const int end = warp_uniform(task.keys.end);
    Tiles tiles(params, shared);
    Reader handovers(shared.handover_pipe);
#pragma unroll 1
    for (int key = warp_uniform(task.keys.begin); key < end; key += kKeys) {
      tiles.keys(), tiles.release_keys();
      Weights weights;
      handovers.acquire();
      const RowPair decay = shared.handover.get(weights);
      handovers.release();
      start_sums(sums, 1, weights, decay, tiles.values());
      finish(sums, weights);
      tiles.release_values();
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
    if (group == 0) {
      OnlineSoftmax<T> softmax(FoldedScale::of(1.f), -kInfinity);
      if (warp_uniform(!task.keys.empty())) lead(params, shared, task, softmax, sums);
      softmax.conclude(1.f);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (thread_column() == 0)
          shared.masses[thread_row() + 8 * half] = {softmax.reference(half), softmax.sum(half)};
      }
    } else {
      follow(params, shared, task, sums);
    }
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
  // A block's queries and its part of the results take as many bytes as three short splits of keys.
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
