// Which skinny products the kernel takes, from sm_80 on, and its launch.
#include "cuda/skinny/kernel.cuh"

namespace ft::skinny {
namespace {

// A quantised weight is read once for each pass, mostly from L2. Past this, a copy of it in the
// tokens' dtype is faster.
constexpr int kMostPasses = 4;
// With this much for partial sums, a block fits the 99 KB of the smallest chips.
constexpr int kPartialBytes = 14 << 10;

int half_line_columns(DType codes) { return codes == DType::Int32 ? 128 : 64; }

bool has_constant_weights(const gpu::Context& context, const Params& p) {
  return std::all_of(p.products, p.products + p.count,
                     [&](const auto& product) { return context.is_constant(product.weight); });
}

int32_t count_blocks(const Params& p) {
  int32_t blocks = 0;
  for (int i = 0; i < p.count; ++i) blocks += ceil_div(p.products[i].n, p.block_rows);
  return blocks * p.passes;
}

// The fewest rows to a block with which the GPU holds all blocks at once.
void share_rows(Params& p, int32_t resident) {
  const int32_t places = greater(resident, 2 * p.count * p.passes);
  int64_t rows = 0;
  for (int i = 0; i < p.count; ++i) rows += int64_t(p.products[i].n) * p.passes;
  p.block_rows = int32_t(round_up(ceil_div(rows, places), kRows));
  while (count_blocks(p) > places) p.block_rows += kRows;
}

template <class Format>
void launch(const gpu::Context& context, const gpu::SkinnyProducts& products) {
  Params p{products};
  p.passes = ceil_div(p.m, kTokens);
  p.row_length = int32_t(p.row_bytes());
  share_rows(p, context.multiprocessors * kBlocksTogether);
  if constexpr (Format::kScaled) {
    p.groups = ceil_div(p.k, p.group);
    p.half_share = ceil_div(1 << 20, ceil_div(p.group, half_line_columns(p.codes)));
  }
  p.has_constant_weights = has_constant_weights(context, p);
  const int warps = lesser(ceil_div(p.row_length, kLineBytes), kMostWarps);
  const int row_bytes = warps * lesser(p.m, kTokens) * sizeof(float);
  p.held_rows = lesser(kPartialBytes / row_bytes / kRows * kRows, p.block_rows);
  const size_t bytes = warps * kSlots * sizeof(Slot) + p.held_rows * row_bytes;
  gpu::launch_early(context, multiply_rows<Format>, {count_blocks(p), warps * 32, bytes}, p);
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
