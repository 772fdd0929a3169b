// Sums, maxima and minima.
#include "gpu/lines.cuh"

namespace ft::gpu {
namespace {

template <class T>
struct Total {
  using Value = T;
  Conditional<kIsInteger<T>, uint64_t, float> value;

  static FT_DEVICE Total none() { return {0}; }
  static FT_DEVICE Total of(T value, int64_t) { return {decltype(Total::value)(value)}; }
  FT_DEVICE void absorb(Total other) { value += other.value; }

  FT_DEVICE void write(const Reduce& kernel, int64_t line, Fault* fault) const {
    if constexpr (kIsInteger<T>) {
      if (!scalar::fits_int32(value)) report(fault, Fault::Overflow);
      store_one(kernel.out, line, T(value));
    } else {
      store_one(kernel.out, line, value * kernel.scale);
    }
  }
};

// Where lines are few, each is cut into `pieces`, whose results `reduce_pieces` then combines.
// A thread takes runs of kWidth neighbours.
template <class State, int kWidth>
__global__ void __launch_bounds__(kThreads)
    reduce(const Reduce kernel, Teams teams, int pieces, State* partial, Fault* fault) {
  const int64_t line = int64_t(blockIdx.x / pieces) * teams.per_block() + teams.index();
  const int piece = blockIdx.x % pieces;
  const bool exists = line < kernel.outer * kernel.inner;
  State state = State::none();
  if (exists) {
    with_element_like<typename State::Value>(kernel.x.dtype, [&](auto element) {
      const auto* x =
          static_cast<const decltype(element)*>(kernel.x.data) + line_start(kernel, line);
#pragma unroll 8
      for (int64_t at = (piece * teams.size + teams.member()) * kWidth; at < kernel.length;
           at += pieces * teams.size * kWidth) {
        const auto run =
            *reinterpret_cast<const Pack<decltype(element), kWidth>*>(x + at * kernel.x.strides[1]);
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          state.absorb(State::of(convert<typename State::Value>(run[i]), at + i));
      }
    });
  }
  state = teams.combine(state);
  if (!exists || teams.member() != 0) return;
  if (pieces == 1) return state.write(kernel, line, fault);
  partial[line * pieces + piece] = state;
}

template <class State>
__global__ void __launch_bounds__(kThreads)
    reduce_pieces(const Reduce kernel, Teams teams, int pieces, const State* partial,
                  Fault* fault) {
  const int64_t line = int64_t(blockIdx.x) * teams.per_block() + teams.index();
  const bool exists = line < kernel.outer * kernel.inner;
  State state = State::none();
  for (int piece = teams.member(); exists && piece < pieces; piece += teams.size)
    state.absorb(partial[line * pieces + piece]);
  state = teams.combine(state);
  if (exists && teams.member() == 0) state.write(kernel, line, fault);
}

template <class State>
void launch_reduce(const Context& context, const Reduce& kernel) {
  constexpr int kLeastShare =
      16;  // Of elements for each thread, below which more threads do not pay.
  const int64_t lines = kernel.outer * kernel.inner;
  if (lines == 0) return;
  // Only a sum of floats is bound by its loads.
  constexpr int kRun = kIsSame<State, Total<float>> ? kWide : 1;
  // Alignment would change the order of a sum, which batch invariance forbids.
  const int64_t steps = kernel.length | (kernel.outer > 1 ? kernel.x.strides[0] : 0);
  const bool wide = kernel.inner == 1 && kernel.x.strides[1] == 1 &&
                    is_wide(steps, kernel.x.data) && !context.batch_invariant;
  const int64_t runs = wide ? kernel.length / kRun : kernel.length;
  Teams teams{1, kernel.inner >= 16 && kernel.x.strides[2] < kernel.x.strides[1]};
  while (teams.size < (teams.across ? 8 : kThreads) && teams.size * 4 < runs) teams.size *= 2;
  const int64_t groups = ceil_div(lines, teams.per_block());
  const int64_t most_pieces =
      ceil_div<int64_t>(8 * context.multiprocessors, context.batch_invariant ? 8 : groups);
  const int pieces =
      int(std::clamp<int64_t>(kernel.length / (teams.size * kLeastShare), 1, most_pieces));
  State* partial = pieces > 1 ? context.scratch.take<State>(lines * pieces) : nullptr;
  launch(context, wide ? reduce<State, kRun> : reduce<State, 1>, {groups * pieces, kThreads},
         kernel, teams, pieces, partial, context.fault);
  if (pieces == 1) return;
  const Teams warps{kWarpSize, false};
  launch(context, reduce_pieces<State>, {ceil_div(lines, warps.per_block()), kThreads}, kernel,
         warps, pieces, partial, context.fault);
}

// The sum that a bias's gradient is, down dense columns: kWide of them to a thread, and kAlong
// threads side by side. A block takes every `pieces`-th band of rows, and writes one row of `out`.
template <int kAlong>
__global__ void __launch_bounds__(kThreads) sum_columns(const Reduce kernel, int pieces) {
  constexpr int kDown = kThreads / kAlong, kColumns = kAlong * kWide, kParts = kThreads / kColumns;
  const uint32_t strips = uint32_t(ceil_div(kernel.inner, kColumns)), strip = blockIdx.x / pieces;
  const int piece = blockIdx.x % pieces, down = threadIdx.x / kAlong;
  const int64_t outer = strip / strips, first = int64_t(strip % strips) * kColumns;
  const int64_t column = first + threadIdx.x % kAlong * kWide;
  admit_next_kernel();
  await_last_kernel();
  Pack<float, kWide> sums{};
  if (column < kernel.inner) {
    with_element(kernel.x.dtype, [&](auto element) {
      using Stored = decltype(element);
      const Stored* const top =
          static_cast<const Stored*>(kernel.x.data) + outer * kernel.x.strides[0] + column;
#pragma unroll 8
      for (int64_t row = piece * kDown + down; row < kernel.length; row += pieces * kDown) {
        const auto pack =
            *reinterpret_cast<const Pack<Stored, kWide>*>(top + row * kernel.x.strides[1]);
        for (int i = 0; i < kWide; ++i) sums[i] += convert<float>(pack[i]);
      }
    });
  }

  // From [kDown, kColumns] to [kParts, kColumns], and then to one row.
  __shared__ Pack<float, kWide> of_thread[kThreads];
  __shared__ float of_part[kThreads];
  of_thread[threadIdx.x] = sums;
  __syncthreads();
  float sum = 0.f;
  for (int i = threadIdx.x; i < kThreads * kWide; i += kThreads)
    sum += of_thread[i / kWide][i % kWide];
  of_part[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kColumns || first + threadIdx.x >= kernel.inner) return;
  for (int part = 1; part < kParts; ++part) sum += of_part[part * kColumns + threadIdx.x];
  store_one(kernel.out, (outer * pieces + piece) * kernel.inner + first + threadIdx.x,
            sum * kernel.scale);
}

constexpr int kUsualAlong = 8, kStripColumns = kUsualAlong * kWide;

bool sums_dense_columns(const Reduce& kernel) {
  const bool has_rows = kernel.outer == 1 || kernel.length >= kThreads / kUsualAlong;
  const int64_t steps = kernel.x.strides[1] | (kernel.outer > 1 ? kernel.x.strides[0] : 0);
  return kernel.kind == ReduceKind::Sum && is_floating(kernel.x.dtype) && has_rows &&
         kernel.outer > 0 && kernel.inner >= kStripColumns && kernel.x.strides[2] == 1 &&
         is_wide(kernel.inner | steps, kernel.x.data);
}

void launch_sum_columns(const Context& context, const Reduce& kernel) {
  constexpr int kLeastShare = 16;  // Of rows for each thread.
  constexpr int kResident = 5;  // Blocks on a multiprocessor. A second wave would be partly empty.
  const int64_t strips = kernel.outer * ceil_div(kernel.inner, kStripColumns);
  // A fused kernel's partial sums are few, and a thread's eight floats are a whole sector.
  if (kernel.x.dtype == DType::Float32 && strips < context.multiprocessors &&
      kernel.length >= kThreads && kernel.length <= kThreads * kLeastShare)
    return launch_early(context, sum_columns<1>, {kernel.outer * kernel.inner / kWide, kThreads},
                        kernel, 1);
  const int pieces =
      int(std::clamp<int64_t>(kernel.length / (kThreads / kUsualAlong * kLeastShare), 1,
                              greater<int64_t>(kResident * context.multiprocessors / strips, 1)));
  const auto sum = sum_columns<kUsualAlong>;
  if (pieces == 1) return launch_early(context, sum, {strips, kThreads}, kernel, 1);
  const int64_t count = pieces * kernel.inner;
  const Array partial{context.scratch.take<float>(kernel.outer * count), DType::Float32};
  launch_early(context, sum, {strips * pieces, kThreads},
               Reduce{kernel, ReduceKind::Sum, partial, 1.f}, pieces);
  launch_early(context, sum, {strips, kThreads},
               Reduce{{{partial, {count, kernel.inner, 1}}, kernel.outer, pieces, kernel.inner},
                      ReduceKind::Sum,
                      kernel.out,
                      kernel.scale},
               1);
}

template <class T>
void reduce_as(const Context& context, const Reduce& kernel) {
  if (kernel.kind == ReduceKind::Sum) return launch_reduce<Total<T>>(context, kernel);
  if (kernel.kind == ReduceKind::Min) return launch_reduce<Best<T, true>>(context, kernel);
  launch_reduce<Best<T>>(context, kernel);
}

}  // namespace

void run(const Context& context, const Reduce& kernel) {
  if (sums_dense_columns(kernel) && !context.batch_invariant)
    return launch_sum_columns(context, kernel);
  is_floating(kernel.x.dtype) ? reduce_as<float>(context, kernel)
                              : reduce_as<int32_t>(context, kernel);
}

}  // namespace ft::gpu
