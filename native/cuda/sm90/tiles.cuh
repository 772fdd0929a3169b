// Tiles in shared memory and in a warpgroup's registers, and the copies between them.
#pragma once

#include "common/attention.h"
#include "cuda/sm90/cluster.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "gpu/float8.cuh"

namespace ft::sm90 {

// wgmma gives each warpgroup 64 rows.
inline constexpr int kGroupRows = 64;

// Tiles are stored as panels, whose 128-byte rows have their 16-byte chunks swizzled.
inline constexpr int kPanelRowBytes = 128;
template <class T>
inline constexpr int kPanelColumns = kPanelRowBytes / sizeof(T);

// What one wgmma sums over.
template <class T>
inline constexpr int kStepDepth = 32 / sizeof(T);

// Part of a SharedTile as a wgmma operand of [kRows, kColumns], after any transposition.
template <class T, int kRows, int kColumns, int kPanelBytes, bool kTransposed>
struct SharedMatrix {
  uint32_t address;

  // With a 0 that is found anew on each step, the descriptors are too, and hold no registers.
  FT_DEVICE SharedMatrix after(uint32_t zero) const { return {address + 16 * zero}; }

  // From depth kStepDepth * step. Offsets are in 16-byte units: the panel pitch is the leading
  // offset, eight rows are the stride offset, and bit 62 selects the 128-byte swizzle.
  template <bool kAcross>
  FT_DEVICE uint64_t descriptor(int step) const {
    static_assert(!kAcross || sizeof(T) == 2, "wgmma transposes only 16-bit elements");
    const int offset =
        kAcross ? step * 16 * kPanelRowBytes : step / 4 * kPanelBytes + step % 4 * 32;
    const uint32_t low = address / 16 + (offset / 16 + (kPanelBytes / 16 << 16));
    return uint64_t(1) << 62 | uint64_t(8 * kPanelRowBytes / 16) << 32 | low;
  }
};

template <class T, int kRows, int kColumns, int kPanelBytes>
FT_DEVICE auto transposed(SharedMatrix<T, kRows, kColumns, kPanelBytes, false> matrix) {
  return SharedMatrix<T, kColumns, kRows, kPanelBytes, true>{matrix.address};
}

// Where a tile starts in a [batch, position, head, dim] tensor.
struct Corner {
  int batch, head, position;
};

template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kColumns % kStepDepth<T> == 0, "wgmma sums whole steps");
  static_assert(kRows % 8 == 0 && kRows <= 256, "the swizzle spans 8 rows and a TMA box 256");
  // The last panel may have columns to spare, which TMA fills and no product reads.
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns<T>);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;

  uint4 panels[kPanels][kRows][kPanelRowBytes / 16];

  // The 16 bytes that start at `column`.
  FT_DEVICE uint4& chunk(int row, int column) {
    return panels[column / kPanelColumns<T>][row][(column / int(16 / sizeof(T)) ^ row) % 8];
  }

  template <int kCount>
  FT_DEVICE auto rows(int first) const {
    return SharedMatrix<T, kCount, kColumns, kPanelBytes, false>{shared_address(panels) +
                                                                 first * kPanelRowBytes};
  }

  // The columns from the start of a panel on.
  template <int kCount = kPanelColumns<T>>
  FT_DEVICE auto panel(int index) const {
    return SharedMatrix<T, kRows, kCount, kPanelBytes, false>{shared_address(panels) +
                                                              index * kPanelBytes};
  }

  FT_DEVICE auto all() const { return rows<kRows>(0); }

  FT_DEVICE void load(const CUtensorMap& map, Box box, Barrier& done, int first_column = 0) {
#pragma unroll
    for (int index = 0; index < kPanels; ++index)
      load_box(panels[index], map, first_column + index * kPanelColumns<T>, box, done);
  }

  // Fills this tile in both blocks of a pair.
  FT_DEVICE void load_for_pair(const CUtensorMap& map, Box box, Barrier& done) {
#pragma unroll
    for (int index = 0; index < kPanels; ++index)
      load_box_for_pair(panels[index], map, index * kPanelColumns<T>, box, done);
  }
};

// An array that some kernels do without.
template <class Tile, int kCount>
struct Optional {
  Tile at[kCount];
};

template <class Tile>
struct Optional<Tile, 0> {};

// [64, kColumns] floats across a warpgroup. A thread holds two rows, 8 apart, and of each the same
// two neighbours in every 8 columns; the four lanes of a quad share their rows.
template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  float values[kCount];

  // Element i is at row `thread_row() + 8 * half_of(i)`, column `thread_column() + column_of(i)`.
  static FT_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
  static FT_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  // Calls visit(value, half, column) on each of the thread's elements.
  template <class Visitor>
  FT_DEVICE void each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(values[i], half_of(i), column_of(i));
  }

  FT_DEVICE void clear() {
    each([](float& value, int, int) { value = 0.f; });
  }

  // The compiler knows nothing of wgmma's delay. This keeps it from moving uses across this point.
  FT_DEVICE void pin() {
    each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
  }
};

FT_DEVICE int thread_row() { return warp_in_group() * 16 + lane_index() / 4; }
FT_DEVICE int thread_column() { return lane_index() % 4 * 2; }

// One number for each of a thread's two rows.
struct RowPair {
  float half[2];
};

template <int kColumns>
FT_DEVICE void scale_rows(Accumulator<kColumns>& tile, RowPair factors) {
  tile.each([&](float& value, int half, int) { value *= factors.half[half]; });
}

template <class T>
FT_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsSame<T, gpu::Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
FT_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsSame<T, gpu::Float16>) {
    return {__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16))};
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

// A left operand of [64, kColumns] in registers, as wgmma wants it. In 16 bits that is the order of
// an Accumulator's elements.
template <class T, int kColumns>
struct Fragments {
  static_assert(kColumns % kStepDepth<T> == 0, "wgmma sums whole steps");
  static constexpr int kCount = kColumns * sizeof(T) / 8;
  uint32_t words[kCount];

  FT_DEVICE void pin() {
#pragma unroll
    for (uint32_t& word : words) asm volatile("" : "+r"(word)::"memory");
  }
};

// Columns that `from` lacks become 0.
template <class T, int kColumns, int kGiven>
FT_DEVICE void narrow(Fragments<T, kColumns>& to, const Accumulator<kGiven>& from) {
#pragma unroll
  for (int i = 0; i < to.kCount; ++i)
    to.words[i] = 2 * i < from.kCount ? pack<T>(from.values[2 * i], from.values[2 * i + 1]) : 0;
}

// In float8 wgmma wants four neighbours of a row from each thread, which has two pairs 8 apart.
// They stay with it, so place i of each 16 gets this column, and the right operand's rows must
// follow.
FT_DEVICE constexpr int float8_column_at(int place) {
  return place / 4 * 2 + place % 2 + place % 4 / 2 * 8;
}

template <int kColumns>
FT_DEVICE void narrow(Fragments<Float8, kColumns>& to, const Accumulator<kColumns>& from) {
#pragma unroll
  for (int i = 0; i < to.kCount; ++i) {
    const float* pair = from.values + i / 2 * 8 + i % 2 * 2;
    to.words[i] = gpu::pack_float8(pair[0], pair[1], pair[4], pair[5]);
  }
}

enum Product { Overwrite, Accumulate };

// Starts c = a * b or c += a * b. The tensor cores own all three until `finish` says otherwise.
template <Product kProduct, class T, int kN, int kDepth, int kPitchA, bool kTransposedA,
          int kPitchB, bool kTransposedB>
FT_DEVICE void mma_async(Accumulator<kN>& c,
                         SharedMatrix<T, kGroupRows, kDepth, kPitchA, kTransposedA> a,
                         SharedMatrix<T, kDepth, kN, kPitchB, kTransposedB> b) {
  if constexpr (kProduct == Accumulate) c.pin();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth<T>; ++step) {
    Wgmma<T, kN>::template issue<kTransposedA, !kTransposedB>(
        c.values, a.template descriptor<kTransposedA>(step),
        b.template descriptor<!kTransposedB>(step), kProduct == Accumulate || step > 0);
  }
  wgmma_commit();
}

template <Product kProduct, class T, int kN, int kDepth, int kPitchB, bool kTransposedB>
FT_DEVICE void mma_async(Accumulator<kN>& c, Fragments<T, kDepth>& a,
                         SharedMatrix<T, kDepth, kN, kPitchB, kTransposedB> b) {
  a.pin();
  if constexpr (kProduct == Accumulate) c.pin();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth<T>; ++step) {
    Wgmma<T, kN>::template issue<!kTransposedB>(c.values, a.words + 4 * step,
                                                b.template descriptor<!kTransposedB>(step),
                                                kProduct == Accumulate || step > 0);
  }
  wgmma_commit();
}

// Waits for the products into `results`. Products end in order; the last kStillRunning go on.
template <int kStillRunning = 0, class... Results>
FT_DEVICE void finish(Results&... results) {
  wgmma_wait<kStillRunning>();
  (results.pin(), ...);
}

// Writes the transposes of a warpgroup's fragments into one panel of a tile.
template <class T, int kRows, int kColumns>
class Transposer {
 public:
  using Tile = SharedTile<T, kRows, kColumns>;

  FT_DEVICE Transposer(Tile& first, int panel) {
    const int lane = lane_index();
    address_ = shared_address(
        &first.chunk(lane / 16 * 8 + lane % 8,
                     panel * kPanelColumns<T> + warp_in_group() * 16 + lane / 8 % 2 * 8));
  }

  // `tile` counts from the first.
  FT_DEVICE void store(int tile, const Fragments<T, kRows>& from) const {
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step)
      store_matrices_transposed(address_ + tile * sizeof(Tile) + step * 16 * kPanelRowBytes,
                                from.words + 4 * step);
  }

 private:
  uint32_t address_;
};

// Writes what lies from 0 up to `positions` and `dims` straight from registers, with no shared
// memory and no barrier. Neighbouring lanes trade a pair of columns, so that each has four in a row
// and a quad fills a 32-byte sector.
template <class T, int kColumns>
FT_DEVICE void store_rows(const HeadTensor& to, Corner corner, int positions, int dims,
                          const Accumulator<kColumns>& from, RowPair factors) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int position = corner.position + thread_row() + 8 * half;
    const int is_odd = lane_index() % 2, first_column = is_odd * 8 + lane_index() / 2 % 2 * 4;
    T* row =
        static_cast<T*>(to.data) + to.offset(corner.batch, position, corner.head) + first_column;
    const int limit = uint32_t(position) < uint32_t(positions) ? dims - first_column : 0;
    const auto pair_at = [&](int column) {
      const float* pair = from.values + column / 2 + 2 * half;
      return pack<T>(pair[0] * factors.half[half], pair[1] * factors.half[half]);
    };
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      const uint32_t left = pair_at(column), right = pair_at(column + 8);
      const uint32_t traded = gpu::shuffle_xor(is_odd ? left : right, 1);
      store_if(column < limit, row + column,
               uint2{is_odd ? traded : left, is_odd ? right : traded});
    }
  }
  // Or ptxas takes the whole loop over jobs for divergent, and gives it no uniform registers.
  gpu::sync_warp();
}

}  // namespace ft::sm90
