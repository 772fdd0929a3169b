// From a grouped product's tensors to a problem that the kernels can read.
#include "gpu/elements.cuh"
#include "gpu/grouped/problem.h"
#include "gpu/warp.cuh"

namespace ft::gpu {
namespace {

using grouped::Layout;
using grouped::Operand;

// One warp, whose lanes take a group each. Bad ends give spans that overlap, of which it keeps as
// many as there is room for. Along the depth, the longest of each warpful of groups go first, which
// leaves short ones to even out the end.
__global__ void list_spans(const grouped::Problem p, const int32_t* ends, Fault* fault) {
  admit_next_kernel();
  await_last_kernel();
  const bool along_depth = p.layout == Layout::AlongDepth;
  const int32_t places = along_depth ? p.k : p.m, last = p.groups - along_depth;
  const auto clamped = [&](int32_t place) { return lesser(greater(place, 0), places); };
  int64_t listed = 0;
  for (int32_t group = threadIdx.x; group - int32_t(threadIdx.x) <= last; group += kWarpSize) {
    int32_t first = 0, end = 0, count = 0;
    if (group <= last) {
      first = group > 0 ? clamped(ends[group - 1]) : 0;
      end = group < p.groups ? ends[group] : places;
      if (end < first || end > places) report(fault, {Fault::Index, end, places + 1});
      end = greater(clamped(end), first);
      count = along_depth ? 1 : ceil_div(end - first, grouped::kTileRows);
    }
    int32_t before = 0, total = count;
    scan_warp(before, total);
    if (along_depth) {
      before = 0;
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const int32_t other = shuffle(end - first, lane);
        before += other > end - first || (other == end - first && lane < int(threadIdx.x));
      }
    }
    for (int32_t i = 0; i < count && listed + before + i < p.most_spans; ++i) {
      const int32_t start = first + i * grouped::kTileRows;
      p.spans[listed + before + i] = {group < p.groups ? group : -1, start,
                                      i + 1 < count ? start + grouped::kTileRows : end};
    }
    listed += total;
  }
  if (threadIdx.x == 0) *p.span_count = int32_t(lesser<int64_t>(listed, p.most_spans));
}

Strided<3> transposed(const Strided<3>& x) {
  return {x, {x.strides[0], x.strides[2], x.strides[1]}};
}

bool is_in_chunks(const Strided<3>& x, const int64_t (&sizes)[3]) {
  int64_t steps = sizes[2];
  for (int dim = 0; dim < 2; ++dim) {
    if (sizes[dim] > 1 && x.strides[dim] < sizes[2]) return false;
    if (sizes[dim] > 1) steps |= x.strides[dim];
  }
  return x.strides[2] == 1 && is_wide(steps, x.data);
}

// `x` itself if its rows are whole chunks, and otherwise zeros with room for it.
Strided<3> in_chunks(const Context& context, const Strided<3>& x, const int64_t (&sizes)[3]) {
  if (is_in_chunks(x, sizes)) return x;
  const int64_t pitch = round_up(sizes[2], kWide), count = sizes[0] * sizes[1] * pitch;
  return {{take_zeros<char>(context, count * size_of(x.dtype)), x.dtype},
          {sizes[1] * pitch, pitch, 1}};
}

// The stride of a dim of size 1 may be anything.
grouped::Matrices matrices_of(const Strided<3>& x, const int64_t (&sizes)[3]) {
  return {x.data, x.strides[0], sizes[1] > 1 ? x.strides[1] : round_up(sizes[2], kWide)};
}

grouped::Matrices operand(const Context& context, const Strided<3>& x, const int64_t (&sizes)[3]) {
  const Strided<3> placed = in_chunks(context, x, sizes);
  if (placed.data != x.data) copy(context, sizes, placed, x);
  return matrices_of(placed, sizes);
}

}  // namespace

void run(const Context& context, const GroupedMatmul& kernel) {
  const int64_t groups = kernel.batch, m = kernel.m, n = kernel.n;
  const int64_t out_sizes[] = {kernel.along_depth ? groups : 1, m, n};
  if (out_sizes[0] * m * n == 0) return;

  grouped::Problem p{kernel.a.dtype};
  p.widens = kernel.out.dtype != p.dtype;
  p.groups = int32_t(groups), p.m = int32_t(m), p.n = int32_t(n), p.k = int32_t(kernel.k);
  if (kernel.bias.data) p.bias = operand(context, {kernel.bias, {0, n, 1}}, {1, groups, n});
  p.layout = kernel.along_depth         ? Layout::AlongDepth
             : kernel.b.strides[1] == 1 ? Layout::ByTransposed
                                        : Layout::ByPlain;
  if (kernel.indices) {
    require(context.capability == 90 && size_of(p.dtype) == 2, "Hopper and 16 bits, for a lookup");
    p.lookup = {kernel.looks_up_b ? Operand::B : Operand::A, kernel.indices,
                int32_t(kernel.table_rows)};
  }
  if (const int64_t k = kernel.k; k > 0) {
    const auto places_in = [&](Operand of) {
      return of == p.lookup.operand ? p.lookup.rows : kernel.places();
    };
    p.a = kernel.along_depth ? operand(context, transposed(kernel.a), {1, places_in(Operand::A), m})
                             : operand(context, kernel.a, {1, places_in(Operand::A), k});
    p.b = p.layout == Layout::ByTransposed
              ? operand(context, transposed(kernel.b), {groups, n, k})
              : operand(context, kernel.b,
                        {kernel.along_depth ? 1 : groups,
                         kernel.along_depth ? places_in(Operand::B) : k, n});
  }
  const Strided<3> out{kernel.out, {m * n, n, 1}}, placed = in_chunks(context, out, out_sizes);
  p.out = matrices_of(placed, out_sizes);

  p.most_spans =
      int32_t(kernel.along_depth ? groups : lesser(m / grouped::kTileRows + groups + 1, m));
  require(p.most_jobs(64) <= INT32_MAX, "fewer than 2^31 tiles");
  p.spans = context.scratch.take<grouped::Span>(p.most_spans);
  p.span_count = context.scratch.take<int32_t>(1);
  launch_early(context, list_spans, {1, kWarpSize}, p, kernel.ends, context.fault);
  grouped::multiply(context, p);
  if (placed.data != out.data) copy(context, out_sizes, out, placed);
}

}  // namespace ft::gpu
