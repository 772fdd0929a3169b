#include "common/score.h"
#include "cuda/sm90/attention.h"
#include "cuda/sm90/bias.h"
#include "cuda/sm90/encode_map.h"
#include "gpu/kernels.h"
#include "gpu/pack.cuh"

namespace ft::sm90 {
namespace {

constexpr int kChunkBytes = 16, kSurveyThreads = 1024;

// The bias's own sizes, which are 1 where it broadcasts.
struct Extents {
  int entries, heads, queries, padded_keys;

  explicit Extents(const AttentionProblem& p)
      : entries(p.bias.batch_stride ? p.batch : 1),
        heads(p.bias.head_stride ? p.heads : 1),
        queries(p.bias.query_stride ? p.queries : 1),
        padded_keys(round_up(p.keys, kChunkBytes / size_of(p.bias.dtype))) {}

  double count() const { return double(entries) * heads * queries * padded_keys; }
};

bool is_aligned(const ScoreTensor& bias) {
  const int64_t strides = bias.batch_stride | bias.head_stride | bias.query_stride;
  return bias.key_stride == 1 && strides * size_of(bias.dtype) % kChunkBytes == 0 &&
         reinterpret_cast<uintptr_t>(bias.data) % kChunkBytes == 0;
}

// The tiles that have some property.
struct Tally {
  int first, last, count;

  FT_DEVICE void add(int tile) {
    atomicMin(&first, tile), atomicMax(&last, tile), atomicAdd(&count, 1);
  }
  FT_DEVICE Span hull() const { return count > 0 ? Span{first, last + 1} : Span{0, 0}; }
};

struct Surveyor {
  ScoreTensor bias;
  int queries, keys;  // The first is 1 for a bias that has one row.
  Tiling tiling;
  int tiles, other_tiles;
};

// A block for each job, and a warp for each tile that it could visit.
template <class Term>
__global__ void __launch_bounds__(kSurveyThreads)
    survey(const __grid_constant__ Surveyor s, Survey* surveys) {
  constexpr int kChunk = kChunkBytes / sizeof(Term);
  __shared__ Tally visible, clear;
  if (threadIdx.x == 0) visible = clear = {INT32_MAX, -1, 0};
  __syncthreads();

  const Term* const slice =
      static_cast<const Term*>(s.bias.data) + blockIdx.x / s.tiles * s.bias.batch_stride;
  const int start = int(blockIdx.x % s.tiles) * s.tiling.length - s.tiling.lead;
  const bool of_queries = s.tiling.axis == Axis::Queries;
  const int lane = threadIdx.x % 32;
  for (int tile = threadIdx.x / 32; tile < s.other_tiles; tile += blockDim.x / 32) {
    const Span own{start, start + s.tiling.length};
    const Span other{tile * s.tiling.other_length, (tile + 1) * s.tiling.other_length};
    const Span down = s.queries == 1 ? Span{0, 1} : of_queries ? own : other;
    const Span along = of_queries ? other : own;
    const int lanes_along = along.size() / kChunk, key = along.begin + lane % lanes_along * kChunk;
    const Span rows = Span{0, key < s.keys ? s.queries : 0}.part(down.begin, down.end);
    bool shows = false, adds = false;
#pragma unroll 4
    for (int row = rows.begin + lane / lanes_along; row < rows.end; row += 32 / lanes_along) {
      const Term* const from = slice + row * s.bias.query_stride + key;
      gpu::Pack<Term, kChunk> chunk;
      if (key + kChunk <= s.keys) {
        chunk = *reinterpret_cast<const decltype(chunk)*>(from);
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) chunk[i] = from[min(i, s.keys - 1 - key)];
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float stored = float(chunk[i]);
        shows |= sizeof(Term) == 1 ? stored != 0 : !(stored < kMaskingBias);
        adds |= sizeof(Term) == 1 ? stored == 0 : stored != 0;
      }
    }
    if (__any_sync(~0u, shows) && lane == 0) visible.add(tile);
    if (!__any_sync(~0u, adds) && lane == 0) clear.add(tile);
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  surveys[blockIdx.x] = {visible.hull(),
                         clear.count == clear.hull().size() ? clear.hull() : Span{0, 0}};
}

}  // namespace

// A view of a small tensor may span all the scores, so the copy has a limit.
bool streams_bias(const AttentionProblem& p) {
  constexpr double kMostCopiedBytes = 256 << 20;
  AttentionProblem rest = p;
  rest.bias = {};
  return p.bias.data && p.bias.key_stride != 0 && rest.is_plain_but_for_dropout() &&
         greater(p.head_dim, p.value_dim) <= 128 &&
         (is_aligned(p.bias) || Extents(p).count() * size_of(p.bias.dtype) <= kMostCopiedBytes);
}

void align_bias(const gpu::Context& context, AttentionProblem& p) {
  const ScoreTensor given = p.bias;
  if (is_aligned(given)) return;
  const Extents sizes(p);
  const int64_t row = sizes.padded_keys, head = row * sizes.queries, entry = head * sizes.heads;
  p.bias = {{context.scratch.take<char>(entry * sizes.entries * size_of(given.dtype)), given.dtype},
            given.batch_stride ? entry : 0,
            given.head_stride ? head : 0,
            given.query_stride ? row : 0,
            1};
  gpu::copy<4>(
      context, {sizes.entries, sizes.heads, sizes.queries, p.keys}, {p.bias, {entry, head, row, 1}},
      {given, {given.batch_stride, given.head_stride, given.query_stride, given.key_stride}});
}

// A row that all queries share is read through a stride of 0.
CUtensorMap map_of_bias(const AttentionProblem& p, int rows) {
  const Extents sizes(p);
  return encode_map({p.bias.data, p.bias.batch_stride, p.bias.query_stride, p.bias.head_stride},
                    p.bias.dtype, sizes.entries, rows == kSharedRows ? rows : p.queries,
                    sizes.heads, p.keys, rows, false);
}

bool is_worth_surveying(const AttentionProblem& p) {
  constexpr int kLeastHeads = 4, kLeastKeys = 384;
  return p.bias.head_stride == 0 && p.keys >= kLeastKeys &&
         (p.heads >= kLeastHeads || p.bias.query_stride == 0);
}

const Survey* survey_bias(const gpu::Context& context, const AttentionProblem& p, Tiling tiling) {
  if (!is_worth_surveying(p)) return nullptr;
  const Extents sizes(p);
  const bool of_queries = tiling.axis == Axis::Queries;
  const Surveyor surveyor{p.bias,
                          sizes.queries,
                          p.keys,
                          tiling,
                          ceil_div(of_queries ? p.queries : p.keys, tiling.length),
                          ceil_div(of_queries ? p.keys : p.queries, tiling.other_length)};
  const gpu::Grid grid{int64_t(sizes.entries) * surveyor.tiles,
                       32 * lesser(surveyor.other_tiles, kSurveyThreads / 32)};
  Survey* const surveys = context.scratch.take<Survey>(grid.blocks);
  const auto kernel = p.bias.dtype == DType::Bool      ? survey<uint8_t>
                      : p.bias.dtype == DType::Float16 ? survey<gpu::Float16>
                      : p.bias.dtype == DType::Float32 ? survey<float>
                                                       : survey<gpu::BFloat16>;
  gpu::launch(context, kernel, grid, surveyor, surveys);
  return surveys;
}

}  // namespace ft::sm90
