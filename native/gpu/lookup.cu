// Gathering a table's rows, and summing gradients back into them.
#include "gpu/elements.cuh"

namespace ft::gpu {
namespace {

// The table row that `row` is paired with, or -1 after a fault.
FT_DEVICE int64_t table_row(const Lookup& lookup, int64_t row, Fault* fault) {
  int64_t found = 0;
  for (int level = 0; level < lookup.depth; ++level) {
    const int32_t index = lookup.indices[level][row];
    if (index < 0 || index >= lookup.sizes[level])
      return report(fault, {Fault::Index, index, lookup.sizes[level]}), -1;
    found = found * lookup.sizes[level] + index;
  }
  return found;
}

// A row is `words` words long, and `threads` threads copy it, up to kWords each.
constexpr int kWords = 4;

template <class Word>
__global__ void gather(const FT_GRID_CONSTANT Gather kernel, int64_t words, int64_t threads,
                       Fault* fault) {
  const int64_t row = thread_index() / threads, first = thread_index() - row * threads;
  if (row >= kernel.count) return;
  const int64_t source = table_row(kernel, row, fault);
  Word own[kWords] = {};
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if (source >= 0 && first + i * threads < words)
      own[i] = static_cast<const Word*>(kernel.table.data)[source * words + first + i * threads];
  }
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if (first + i * threads < words)
      static_cast<Word*>(kernel.rows.data)[row * words + first + i * threads] = own[i];
  }
}

template <class Word>
bool try_gather(const Context& context, const Gather& kernel) {
  const int64_t bytes = kernel.width * size_of(kernel.table.dtype), words = bytes / sizeof(Word);
  if ((bytes | reinterpret_cast<uintptr_t>(kernel.table.data) |
       reinterpret_cast<uintptr_t>(kernel.rows.data)) %
      sizeof(Word))
    return false;
  // Fewer threads to a row would each take part of a cache line.
  const int64_t threads = greater(ceil_div(words, kWords), lesser<int64_t>(words, 8));
  launch(context, gather<Word>, thread_for_each(kernel.count * threads), kernel, words, threads,
         context.fault);
  return true;
}

__global__ void place_rows(const FT_GRID_CONSTANT ScatterSum kernel, Fault* fault) {
  const int64_t index = thread_index();
  if (index >= kernel.count * kernel.width) return;
  const int64_t target = table_row(kernel, index / kernel.width, fault);
  if (target >= 0)
    store(kernel.table, target * kernel.width + index % kernel.width, load(kernel.rows, index));
}

// Atomics would add in a different order on each run. Instead the pairs are sorted in runs that fit
// shared memory, and each table row finds its own in every run by bisection.
constexpr int kRunBits = 11, kRun = 1 << kRunBits;
using Pair = uint64_t;  // table row << kRunBits | place in the run

__global__ void __launch_bounds__(kRun / 2)
    sort_runs(const FT_GRID_CONSTANT ScatterSum kernel, Pair* runs, Fault* fault) {
  __shared__ Pair pairs[kRun];
  const int64_t first = int64_t(blockIdx.x) * kRun;
  for (int place = threadIdx.x; place < kRun; place += kRun / 2) {
    // Row -1 sorts last.
    pairs[place] = Pair(first + place < kernel.count ? table_row(kernel, first + place, fault) : -1)
                       << kRunBits |
                   place;
  }
  for (int span = 2; span <= kRun; span *= 2) {  // Bitonic.
    for (int gap = span / 2; gap > 0; gap /= 2) {
      __syncthreads();
      const int low = 2 * threadIdx.x - threadIdx.x % gap;
      const Pair a = pairs[low], b = pairs[low + gap];
      if ((a > b) == !(low & span)) pairs[low] = b, pairs[low + gap] = a;
    }
  }
  __syncthreads();
  for (int place = threadIdx.x; place < kRun; place += kRun / 2) runs[first + place] = pairs[place];
}

// How many of the run's pairs belong to table rows before `row`.
FT_DEVICE int count_before(const Pair* run, int64_t row) {
  const Pair bound = Pair(row) << kRunBits;
  int count = 0;
  for (int step = kRun / 2; step > 0; step /= 2) count += run[count + step - 1] < bound ? step : 0;
  return count + (run[count] < bound);
}

// Where the row's pairs begin in the run, in the high half, and where they end.
FT_DEVICE int span_of(const Pair* run, int64_t row) {
  const int begin = count_before(run, row);
  if (begin == kRun || int64_t(run[begin] >> kRunBits) != row) return 0;
  return begin << 16 | count_before(run, row + 1);
}

// Each `team` neighbouring threads have one table row, and search a run each. With kAdds there is a
// team for each of `rows` instead, and the first that names a table row does its work.
template <int kWidth, bool kAdds>
__global__ void __launch_bounds__(kThreads)
    sum_runs(const ScatterSum kernel, int64_t elements, const Pair* runs, int team, Fault* fault) {
  const int64_t index = thread_index() * kWidth;
  const int64_t given = index / kernel.width, column = index % kernel.width;
  const int64_t row = index >= elements ? -1 : kAdds ? table_row(kernel, given, fault) : given;
  bool works = row >= 0;
  const int member = threadIdx.x % team;
  Pack<float, kWidth> total{};
  with_element_like<float>(kernel.rows.dtype, [&](auto element) {
    using Stored = decltype(element);
    const Stored* const rows = static_cast<const Stored*>(kernel.rows.data) + column;
    for (int64_t first = 0; first < kernel.count; first += team * kRun) {
      const int64_t own = first + member * kRun;
      const int own_span = own < kernel.count && works ? span_of(runs + own, row) : 0;
      for (int i = 0; i < team && first + i * kRun < kernel.count; ++i) {
        const int span = shuffle_xor(own_span, member ^ i);
        const int64_t start = first + i * kRun;
        if (kAdds && span && start + runs[start + (span >> 16)] % kRun < given) works = false;
#pragma unroll 4
        for (int place = span >> 16; (!kAdds || works) && place < (span & 0xFFFF); ++place) {
          const auto pack = *reinterpret_cast<const Pack<Stored, kWidth>*>(
              rows + (start + runs[start + place] % kRun) * kernel.width);
          for (int j = 0; j < kWidth; ++j) total[j] += convert<float>(pack[j]);
        }
      }
    }
  });
  if (!works) return;
  if constexpr (kAdds) {
    const auto held = load<kWidth>(kernel.table, row * kernel.width + column);
    for (int j = 0; j < kWidth; ++j) total[j] += held[j];
  }
  store(kernel.table, row * kernel.width + column, total);
}

}  // namespace

void run(const Context& context, const Gather& kernel) {
  (void)(try_gather<uint4>(context, kernel) || try_gather<uint32_t>(context, kernel) ||
         try_gather<uint8_t>(context, kernel));
}

void run(const Context& context, const ScatterSum& kernel) {
  const int64_t run_count = ceil_div(kernel.count, kRun),
                elements = (kernel.adds ? kernel.count : kernel.table_rows()) * kernel.width;
  if (kernel.distinct) {
    copy<1>(context, {elements}, {kernel.table, {1}}, {});
    return launch(context, place_rows, thread_for_each(kernel.count * kernel.width), kernel,
                  context.fault);
  }
  Pair* runs = context.scratch.take<Pair>(run_count * kRun);
  launch(context, sort_runs, {run_count, kRun / 2}, kernel, runs, context.fault);
  with_width(is_wide(kernel.width, kernel.table.data, kernel.rows.data), [&](auto width) {
    const int64_t threads = kernel.width / width;
    constexpr int kWidth = decltype(width)::value;
    launch(context, kernel.adds ? sum_runs<kWidth, true> : sum_runs<kWidth, false>,
           thread_for_each(elements / width), kernel, elements, runs,
           int(lesser<int64_t>(threads & -threads, kWarpSize)), context.fault);
  });
}

}  // namespace ft::gpu
