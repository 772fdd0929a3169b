// Running sums. A long line is cut into segments, whose totals are scanned first. The order of the
// sums depends only on the length.
#include "gpu/lines.cuh"

namespace ft::gpu {
namespace {

// A thread takes this many neighbours.
constexpr int kRun = 8;

template <class T>
struct Prefix {
  T before, total;
};

// The sums of `value` over the team's earlier threads, and over all, by a butterfly in each warp.
template <int kTeam, class T>
FT_DEVICE Prefix<T> scan_team(T value) {
  Prefix<T> sums{0, value};
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
    const T other = shuffle_xor(sums.total, lanes);
    if (threadIdx.x & lanes) sums.before = scalar::add(sums.before, other);
    sums.total = scalar::add(sums.total, other);
  }
  if constexpr (kTeam > kWarpSize) {
    __shared__ T of_warps[kTeam / kWarpSize];
    const int own = threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) of_warps[own] = sums.total;
    __syncthreads();
    sums.total = 0;
    for (int warp = 0; warp < kTeam / kWarpSize; ++warp) {
      if (warp == own) sums.before = scalar::add(sums.before, sums.total);
      sums.total = scalar::add(sums.total, of_warps[warp]);
    }
  }
  return sums;
}

// A team to a segment. `totals` is [lines, segments]. With kScans it has their running sums, and
// otherwise it only gets each segment's own.
template <class T, int kTeam, bool kScans>
__global__ void __launch_bounds__(kThreads)
    scan_segments(const Cumsum kernel, int64_t segments, T* totals, Fault* fault) {
  const int64_t segment = thread_index() / kTeam, line = segment / segments;
  if (line >= kernel.outer * kernel.inner) return;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first = (segment % segments * kTeam + threadIdx.x % kTeam - lane) * kRun + lane;
  // Calls visit(slot, place) for the lane's elements in memory, where neighbouring lanes have
  // neighbours. Shared memory turns those into runs, and its padding avoids bank conflicts.
  __shared__ T of_warps[kThreads / kWarpSize][kRun][kWarpSize + 1];
  auto& staged = of_warps[threadIdx.x / kWarpSize];
  T* const run = &staged[lane * kRun / kWarpSize][lane * kRun % kWarpSize];
  const auto each_element = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int64_t at = first + i * kWarpSize;
      if (at < kernel.length) visit(i, kernel.reverse ? kernel.length - 1 - at : at);
    }
  };
  T terms[kRun] = {}, own = 0;
  with_element_like<T>(kernel.x.dtype, [&](auto element) {
    const auto* const x =
        static_cast<const decltype(element)*>(kernel.x.data) + line_start(kernel, line);
    each_element([&](int i, int64_t at) { terms[i] = convert<T>(x[at * kernel.x.strides[1]]); });
  });
  for (int i = 0; i < kRun; ++i) staged[i][lane] = terms[i];
  sync_warp();
  for (int i = 0; i < kRun; ++i) terms[i] = run[i];
  for (const T term : terms) own = scalar::add(own, term);
  const Prefix<T> sums = scan_team<kTeam>(own);
  if constexpr (kScans) {
    const T carried = segment % segments > 0 ? totals[segment - 1] : 0;
    T within = sums.before;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // Sums wrap, so those before the first that overflows are right in any order.
      if constexpr (kIsInteger<T>) {
        if (fault)
          report(fault, fault_of<ScalarFunction::add>(scalar::add(carried, within), terms[i]));
      }
      within = scalar::add(within, terms[i]);
      run[i] = scalar::add(carried, within);
    }
    sync_warp();
    with_element_like<T>(kernel.out.dtype, [&](auto element) {
      using Stored = decltype(element);
      Stored* const out =
          static_cast<Stored*>(kernel.out.data) + dense_index(kernel, line, 0, kernel.length);
      each_element(
          [&](int i, int64_t at) { out[at * kernel.inner] = convert<Stored>(staged[i][lane]); });
    });
  } else if (threadIdx.x % kTeam == 0) {
    totals[segment] = sums.total;
  }
}

template <class T>
void scan(const Context& context, const Cumsum& kernel, Fault* fault) {
  const int64_t lines = kernel.outer * kernel.inner;
  const int64_t segments = ceil_div<int64_t>(kernel.length, kThreads * kRun);
  T* totals = nullptr;
  if (kernel.length <= kWarpSize * kRun) {
    return launch(context, scan_segments<T, kWarpSize, true>,
                  thread_for_each(lines * segments * kWarpSize), kernel, segments, totals, fault);
  }
  const Grid grid{lines * segments, kThreads};
  if (segments > 1) {
    totals = context.scratch.take<T>(lines * segments);
    launch(context, scan_segments<T, kThreads, false>, grid, kernel, segments, totals, fault);
    const Array array{totals, kIsInteger<T> ? DType::Int32 : DType::Float32};
    // A segment's total may overflow where no running sum does.
    scan<T>(context, {{{array, {segments, 1, 1}}, lines, segments, 1}, array, false}, nullptr);
  }
  launch(context, scan_segments<T, kThreads, true>, grid, kernel, segments, totals, fault);
}

}  // namespace

void run(const Context& context, const Cumsum& kernel) {
  (is_floating(kernel.x.dtype) ? scan<float> : scan<int32_t>)(context, kernel, context.fault);
}

}  // namespace ft::gpu
