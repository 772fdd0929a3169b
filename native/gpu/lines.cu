// Reductions, running sums and top-k: work along the middle dim of [outer, length, inner].
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

FT_DEVICE int64_t line_start(const Lines& lines, int64_t line) {
  return line / lines.inner * lines.x.strides[0] + line % lines.inner * lines.x.strides[2];
}

// Where position `at` of a line goes in a dense [outer, length, inner].
FT_DEVICE int64_t dense_index(const Lines& lines, int64_t line, int64_t at, int64_t length) {
  return (line / lines.inner * length + at) * lines.inner + line % lines.inner;
}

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

template <class T, bool kLeast = false>
struct Best {
  using Value = T;
  T value;
  int32_t position;  // -1 for none.

  static FT_DEVICE Best none() { return {0, -1}; }
  static FT_DEVICE Best of(T value, int64_t at) {
    return {value, int32_t(lesser<int64_t>(at, INT32_MAX))};
  }

  FT_DEVICE bool beats(Best other) const {
    if (position < 0 || other.position < 0) return position >= 0;
    const bool is_nan = value != value, other_is_nan = other.value != other.value;
    if (is_nan != other_is_nan) return is_nan;
    if (is_nan || value == other.value) return position < other.position;
    return kLeast == (value < other.value);
  }

  FT_DEVICE void absorb(Best other) {
    if (other.beats(*this)) *this = other;
  }

  FT_DEVICE void write(const Reduce& kernel, int64_t line, Fault*) const {
    kernel.kind == Reduce::ArgMax ? store_one(kernel.out, line, position)
                                  : store_one(kernel.out, line, value);
  }
};

// How a block's threads share lines. Neighbouring threads take whichever are neighbours in memory:
// positions of one line, or (`across`) the same position of several.
struct Teams {
  int size;
  bool across;

  FT_INLINE int per_block() const { return kThreads / size; }
  FT_DEVICE int index() const { return across ? threadIdx.x % per_block() : threadIdx.x / size; }
  FT_DEVICE int member() const { return across ? threadIdx.x / per_block() : threadIdx.x % size; }

  // Every member gets its team's result.
  template <class State>
  FT_DEVICE State combine(State state) const {
    __shared__ State states[kThreads];
    const int pitch = across ? per_block() : 1;
    __syncthreads();
    states[threadIdx.x] = state;
    for (int half = size / 2; half > 0; half /= 2) {
      __syncthreads();
      if (member() < half) states[threadIdx.x].absorb(states[threadIdx.x + half * pitch]);
    }
    __syncthreads();
    return states[threadIdx.x - member() * pitch];
  }
};

// Where lines are few, each is cut into `pieces`, whose results `reduce_pieces` then combines.
template <class State>
__global__ void __launch_bounds__(kThreads)
    reduce(const Reduce kernel, Teams teams, int pieces, State* partial, Fault* fault) {
  const int64_t line = int64_t(blockIdx.x / pieces) * teams.per_block() + teams.index();
  const int piece = blockIdx.x % pieces;
  const bool exists = line < kernel.outer * kernel.inner;
  State state = State::none();
  if (exists) {
    with_element<kIsInteger<typename State::Value>>(kernel.x.dtype, [&](auto element) {
      const auto* x =
          static_cast<const decltype(element)*>(kernel.x.data) + line_start(kernel, line);
#pragma unroll 8
      for (int64_t at = piece * teams.size + teams.member(); at < kernel.length;
           at += pieces * teams.size) {
        state.absorb(State::of(convert<typename State::Value>(x[at * kernel.x.strides[1]]), at));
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
  Teams teams{1, kernel.inner >= 16 && kernel.x.strides[2] < kernel.x.strides[1]};
  while (teams.size < (teams.across ? 8 : kThreads) && teams.size * 4 < kernel.length)
    teams.size *= 2;
  const int64_t groups = ceil_div(lines, teams.per_block());
  const int pieces =
      int(std::clamp<int64_t>(kernel.length / (teams.size * kLeastShare), 1,
                              ceil_div<int64_t>(8 * context.multiprocessors, groups)));
  State* partial = pieces > 1 ? context.scratch.take<State>(lines * pieces) : nullptr;
  launch(context, reduce<State>, {groups * pieces, kThreads}, kernel, teams, pieces, partial,
         context.fault);
  if (pieces == 1) return;
  const Teams warps{kWarpSize, false};
  launch(context, reduce_pieces<State>, {ceil_div(lines, warps.per_block()), kThreads}, kernel,
         warps, pieces, partial, context.fault);
}

// The sum that a bias's gradient is, down dense columns: kWide of them to a thread. A block takes
// every `pieces`-th band of rows, and writes one row of `out`.
constexpr int kAlong = 8, kDown = kThreads / kAlong;

__global__ void __launch_bounds__(kThreads) sum_columns(const Reduce kernel, int pieces) {
  const int piece = blockIdx.x % pieces, down = threadIdx.x / kAlong;
  const int64_t column = (int64_t(blockIdx.x / pieces) * kAlong + threadIdx.x % kAlong) * kWide;
  Pack<float, kWide> sums{};
  if (column < kernel.inner) {
    with_element(kernel.x.dtype, [&](auto element) {
      using Stored = decltype(element);
      const Stored* const top = static_cast<const Stored*>(kernel.x.data) + column;
#pragma unroll 8
      for (int64_t row = piece * kDown + down; row < kernel.length; row += pieces * kDown) {
        const auto pack =
            *reinterpret_cast<const Pack<Stored, kWide>*>(top + row * kernel.x.strides[1]);
        for (int i = 0; i < kWide; ++i) sums[i] += convert<float>(pack[i]);
      }
    });
  }
  __shared__ Pack<float, kWide> of_thread[kDown][kAlong];
  of_thread[down][threadIdx.x % kAlong] = sums;
  __syncthreads();
  const int64_t own = int64_t(blockIdx.x / pieces) * kAlong * kWide + threadIdx.x;
  if (threadIdx.x >= kAlong * kWide || own >= kernel.inner) return;
  float sum = 0.f;
  for (const auto& row : of_thread) sum += row[threadIdx.x / kWide][threadIdx.x % kWide];
  store_one(kernel.out, piece * kernel.inner + own, sum * kernel.scale);
}

bool sums_dense_columns(const Reduce& kernel) {
  return kernel.kind == Reduce::Sum && is_floating(kernel.x.dtype) && kernel.outer == 1 &&
         kernel.inner >= kAlong * kWide && kernel.x.strides[2] == 1 &&
         kernel.x.strides[1] % kWide == 0 && is_wide(kernel.inner, kernel.x.data);
}

void launch_sum_columns(const Context& context, const Reduce& kernel) {
  constexpr int kLeastShare = 16;  // Of rows for each thread.
  const int64_t groups = ceil_div(kernel.inner, kAlong * kWide);
  const int pieces =
      int(std::clamp<int64_t>(kernel.length / (kDown * kLeastShare), 1,
                              ceil_div<int64_t>(8 * context.multiprocessors, groups)));
  if (pieces == 1) return launch(context, sum_columns, {groups, kThreads}, kernel, 1);
  const Array partial{context.scratch.take<float>(pieces * kernel.inner), DType::Float32};
  launch(context, sum_columns, {groups * pieces, kThreads},
         Reduce{kernel, Reduce::Sum, partial, 1.f}, pieces);
  launch(context, sum_columns, {groups, kThreads},
         Reduce{{{partial, {0, kernel.inner, 1}}, 1, pieces, kernel.inner},
                Reduce::Sum,
                kernel.out,
                kernel.scale},
         1);
}

// A warp to a line, scanning its width at a time by a butterfly.
template <class T>
__global__ void __launch_bounds__(kThreads) cumsum(const Cumsum kernel, Fault* fault) {
  const int64_t line = thread_index() / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (line >= kernel.outer * kernel.inner) return;
  T carried = 0;
  for (int64_t first = 0; first < kernel.length; first += kWarpSize) {
    const bool inside = first + lane < kernel.length;
    const int64_t at = kernel.reverse ? kernel.length - 1 - first - lane : first + lane;
    const T term =
        inside ? load<1, T>(kernel.x, line_start(kernel, line) + at * kernel.x.strides[1])[0] : 0;
    T prefix = term, total = term;
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      const T other = shuffle_xor(total, lanes);
      if (lane & lanes) prefix = scalar::add(prefix, other);
      total = scalar::add(total, other);
    }
    prefix = scalar::add(carried, prefix);
    if (inside) store_one(kernel.out, dense_index(kernel, line, at, kernel.length), prefix);
    // Sums wrap, so those before the first that overflows are right in any order.
    if constexpr (kIsInteger<T>)
      report(fault, fault_of<ScalarFunction::add>(scalar::sub(prefix, term), term));
    carried = scalar::add(carried, total);
  }
}

// A block to a line. Each pass finds the best of what the last pass's choice beats.
template <class T>
__global__ void __launch_bounds__(kThreads) top_k(const TopK kernel) {
  const int64_t line = blockIdx.x, start = line_start(kernel, line);
  Best<T> last{};
  for (int64_t rank = 0; rank < kernel.k; ++rank) {
    Best<T> best = Best<T>::none();
    for (int64_t at = threadIdx.x; at < kernel.length; at += kThreads) {
      const auto candidate =
          Best<T>::of(load<1, T>(kernel.x, start + at * kernel.x.strides[1])[0], at);
      if (rank == 0 || last.beats(candidate)) best.absorb(candidate);
    }
    last = Teams{kThreads, false}.combine(best);
    if (threadIdx.x != 0) continue;
    const int64_t index = dense_index(kernel, line, rank, kernel.k);
    store_one(kernel.values, index, last.value);
    kernel.indices[index] = last.position;
  }
}

template <class T>
void reduce_as(const Context& context, const Reduce& kernel) {
  if (kernel.kind == Reduce::Sum) return launch_reduce<Total<T>>(context, kernel);
  if (kernel.kind == Reduce::Min) return launch_reduce<Best<T, true>>(context, kernel);
  launch_reduce<Best<T>>(context, kernel);
}

}  // namespace

void run(const Context& context, const Reduce& kernel) {
  if (sums_dense_columns(kernel)) return launch_sum_columns(context, kernel);
  is_floating(kernel.x.dtype) ? reduce_as<float>(context, kernel)
                              : reduce_as<int32_t>(context, kernel);
}

void run(const Context& context, const Cumsum& kernel) {
  launch(context, is_floating(kernel.x.dtype) ? cumsum<float> : cumsum<int32_t>,
         thread_for_each(kernel.outer * kernel.inner * kWarpSize), kernel, context.fault);
}

void run(const Context& context, const TopK& kernel) {
  launch(context, is_floating(kernel.x.dtype) ? top_k<float> : top_k<int32_t>,
         {kernel.outer * kernel.inner, kThreads}, kernel);
}

}  // namespace ft::gpu
