// Adding a warp's part of the gradients of a score mod's tables.
#pragma once

#include "gpu/attention/mods/mod.cuh"

namespace ft::gpu {

template <bool kExact>
FT_DEVICE void add_to_table(const Table& table, int64_t element, float term) {
  if constexpr (kExact) {
    static_cast<ExactSum*>(table.sums)[element].add(term, [](int64_t& word, int64_t amount) {
      atomicAdd(reinterpret_cast<unsigned long long*>(&word),
                static_cast<unsigned long long>(amount));
    });
  } else {
    atomicAdd(static_cast<float*>(table.sums) + element, term);
  }
}

// A thread has kRows rows, which run down kDown, and shares them with the lanes that differ from it
// only in kRowLaneBits. `each(visit)` goes column by column, with visit(gradient, query, key,
// score, row, is_last_column). Terms that belong to one element because its load does not vary with
// the row, or the column, meet in registers first.
template <class Mods, Axis kDown, int kRows, int kRowLaneBits, int kPartial = 0, class Each>
FT_DEVICE void add_table_gradients(typename Mods::Score& mod, Each each) {
  if constexpr (kPartial < Mods::Score::kPartials) {
    float sums[kRows] = {};
    each([&](float gradient, const auto& query, const auto& key, float score, int row,
             bool is_last_column) {
      auto term = mod.partial(Nth<kPartial>{}, query, key, score);
      using Its = decltype(term);
      constexpr bool kByRow = kDown == Axis::Queries ? Its::kByQuery : Its::kByKey;
      constexpr bool kByColumn = kDown == Axis::Queries ? Its::kByKey : Its::kByQuery;
      float& sum = sums[kByRow ? row : 0];
      // A score that has no weight passes nothing back, even where the derivative is NaN.
      sum += gradient == 0.f ? 0.f : gradient * term.derivative;
      if (!(kByRow || row == kRows - 1) || !(kByColumn || is_last_column)) return;

      constexpr int kPooled =
          (kByColumn ? 0 : kRowLaneBits) | (kByRow ? 0 : (kWarpSize - 1) & ~kRowLaneBits);
#pragma unroll
      for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
        if (kPooled & lanes) sum += shuffle_xor(sum, lanes);
      }
      if ((threadIdx.x & kPooled) == 0 && sum != 0.f)
        add_to_table<Mods::kExact>(mod.captures.tables[Its::kTable], term.element, sum);
      sum = 0.f;
    });
    add_table_gradients<Mods, kDown, kRows, kRowLaneBits, kPartial + 1>(mod, each);
  }
}

}  // namespace ft::gpu
