// Which skinny products the kernels take, from sm_80 on, and their launches.
#include "cuda/skinny/one_token.cuh"
#include "cuda/skinny/tiles.cuh"

namespace ft::skinny {
namespace {

// A quantised weight is read once for each pass, mostly from L2. Past this, a copy of it in the
// tokens' dtype is faster.
constexpr int kMostPasses = 4;
// What a block may take on the smallest chips.
constexpr int kSharedBytes = 99 << 10;
constexpr int kMostPartialBytes = 14 << 10;

int half_line_columns(DType codes) { return codes == DType::Int32 ? 128 : 64; }

bool has_constant_weights(const gpu::Context& context, const Params& p) {
  const auto is_fixed = [&](const void* data) { return !data || context.is_constant(data); };
  return std::all_of(p.products, p.products + p.count, [&](const auto& product) {
    return is_fixed(product.weight) && is_fixed(product.scales) && is_fixed(product.zeros);
  });
}

int count_teams(const Params& p) { return p.gate.out || p.turn.pairs ? 2 : 1; }

int32_t count_blocks(const Params& p) {
  int32_t blocks = 0;
  for (int i = 0; i < p.count; ++i) blocks += ceil_div(p.products[i].n, p.block_rows);
  return blocks * p.passes / count_teams(p);
}

// The fewest rows to a block, in multiples of `step`, with which the GPU holds all blocks at once.
void share_rows(const gpu::Context& context, Params& p, int step) {
  const int32_t places = greater(context.multiprocessors * kBlocksTogether, 2 * p.count * p.passes);
  int64_t rows = 0;
  for (int i = 0; i < p.count; ++i) rows += int64_t(p.products[i].n) * p.passes;
  p.block_rows = int32_t(round_up(ceil_div(rows / count_teams(p), places), step));
  while (count_blocks(p) > places) p.block_rows += step;
  if (!p.turn.pairs) return;
  // A team's rows lie within half a head.
  p.block_rows = lesser(p.block_rows, p.turn.pairs);
  while (p.turn.pairs % p.block_rows) p.block_rows += step;
}

// Shared memory has the rings, then the partial sums, and then a norm's result.
int norm_bytes(const Params& p) { return p.norm.x ? p.k * 2 + kMostWarps * sizeof(float) : 0; }

// For how many rows it has room, in multiples of `step`.
int count_held_rows(const Params& p, size_t ring_bytes, int row_bytes, int step) {
  const int left = kSharedBytes - kMostWarps * ring_bytes - norm_bytes(p);
  return lesser(lesser(left, kMostPartialBytes) / row_bytes / step * step, p.block_rows);
}

template <class Own>
void start(const gpu::Context& context, void (*kernel)(Own), Own p, size_t ring_bytes,
           int partial_bytes) {
  const int warps = p.team_warps * count_teams(p);
  p.token_place = warps * ring_bytes + partial_bytes;
  gpu::launch_early(context, kernel,
                    {count_blocks(p), warps * 32, size_t(p.token_place + norm_bytes(p))}, p);
}

template <class Format>
void launch_tiles(const gpu::Context& context, Params p) {
  constexpr size_t kRingBytes = kSlots * sizeof(Slot);
  share_rows(context, p, kRows);
  p.team_warps = lesser(ceil_div(p.row_length, kLineBytes), kMostWarps / count_teams(p));
  const int row_bytes = count_teams(p) * p.team_warps * lesser(p.m, kTokens) * sizeof(float);
  p.held_rows = count_held_rows(p, kRingBytes, row_bytes, kRows);
  start(context, multiply_tiles<Format>, p, kRingBytes, p.held_rows * row_bytes);
}

// The kernel for one token copies the zeros by aligned words, which must not reach outside their
// tensor.
bool has_whole_words_of_zeros(const Params& p) {
  return std::all_of(p.products, p.products + p.count, [&](const auto& product) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(product.zeros);
    return !start || (start | int64_t(product.n) * p.groups) % 4 == 0;
  });
}

template <class Format>
void launch_one_token(const gpu::Context& context, const Params& given, int strips) {
  constexpr size_t kRingBytes = kSlots * kStepBytes;
  StripParams p{given, strips, ceil_div(1u << 16, strips)};
  share_rows(context, p, kStepRows);
  const int row_bytes = count_teams(p) * strips * sizeof(float);
  p.block_rows = count_held_rows(p, kRingBytes, row_bytes, kStepRows);
  while (p.turn.pairs % p.block_rows) p.block_rows -= kStepRows;
  const int turns = lesser(kMostWarps / count_teams(p) / strips, p.block_rows / kStepRows);
  p.team_warps = turns * strips;
  p.row_step = turns * kStepRows;
  start(context, multiply_one_token<Format>, p, kRingBytes, p.block_rows * row_bytes);
}

template <class Format>
void launch(const gpu::Context& context, const gpu::SkinnyProducts& products) {
  Params p{products};
  p.fault = context.fault;
  p.passes = ceil_div(p.m, kTokens);
  p.row_length = int32_t(p.row_bytes());
  p.has_constant_weights = has_constant_weights(context, p);
  if constexpr (Format::kScaled) {
    p.groups = ceil_div(p.k, p.group);
    p.half_share = ceil_div(1 << 20, ceil_div(p.group, half_line_columns(p.codes)));
    const int strips = ceil_div(p.row_length, kStripBytes);
    if (p.m == 1 && strips * count_teams(p) <= kMostWarps && has_whole_words_of_zeros(p))
      return launch_one_token<Format>(context, p, strips);
  }
  launch_tiles<Format>(context, p);
}

template <class T>
void launch_typed(const gpu::Context& context, const gpu::SkinnyProducts& p) {
  if (p.codes == DType::Int32) return launch<Int4<T>>(context, p);
  if (p.codes == DType::Float8) return launch<E4m3<T>>(context, p);
  launch<Plain<T>>(context, p);
}

}  // namespace
}  // namespace ft::skinny

namespace ft::gpu {

bool vendor::has_kernel_for(const Context& context, const SkinnyProducts& p) {
  using namespace skinny;
  if (context.capability < 80 || size_of(p.x.dtype) != 2 || p.row_bytes() % kHalfBytes != 0)
    return false;
  if (p.group == 0) return p.m <= kTokens;
  return p.m <= kMostPasses * kTokens &&
         (p.group == p.k || p.group % half_line_columns(p.codes) == 0);
}

void vendor::multiply(const Context& context, const SkinnyProducts& p) {
  if (p.x.dtype == DType::Float16) return skinny::launch_typed<Float16>(context, p);
  skinny::launch_typed<BFloat16>(context, p);
}

}  // namespace ft::gpu
