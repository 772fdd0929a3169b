// Sums of matrix products, with an epilogue that lib/ir/emit-product.ts writes.
//
// A block stays for many tiles of 128 rows by 256 columns. Two warpgroups multiply, and leave each
// tile in shared memory, rounded as a product's result is. The three warps beside the producer
// run the epilogue on it while they multiply the next. A fourth warpgroup would leave too few
// registers for a wgmma of 256 columns.
//
// Two blocks, one above the other, share each load of the right operands.
//
// Products that share an input may stand side by side, as the parts of one. Each part has its own
// operands, columns and epilogue.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/product_tile.cuh"

namespace ft::sm90::product {

// As in lib/ir/product.ts. Every operand is loaded in squares of this side.
inline constexpr int kSide = 64;

// One left operand, times a right operand for each sum whose bit is set in `kItsSums`. One that is
// "across" has the summed dim as its rows. The depth is at most `kItsDepth` where that is under
// kSide.
template <bool kItsLeftAcross, bool kItsRightAcross, int kItsSums, int kItsDepth>
struct Pass {
  static constexpr bool kLeftAcross = kItsLeftAcross, kRightAcross = kItsRightAcross;
  static constexpr int kSums = kItsSums, kDepth = kItsDepth;
};

// With two sums, a tile has 128 columns of each.
template <class T, int kSums, int kPasses>
struct Operands {
  CUtensorMap maps[kPasses][1 + kSums];
  const T* biases[kSums];
  const float* row_scales[kSums];  // They apply before the biases.
  int32_t rows, columns, depths[kPasses];
};

// `Epilogue` has an array of such `operands`, one for each part, and `finish(part, tile,
// await_sums)`.
template <class T, class Epilogue, int kSums, bool kHasBias, bool kHasScales, class... Passes>
struct Product : Roles {
  static constexpr int kHelpers = kFinishingWarps, kProducerRegisters = 168, kStages = 3;
  static constexpr bool kInPairs = true;
  static constexpr int kSumColumns = kTileColumns / kSums;
  static constexpr int kParts = sizeof(Epilogue::operands) / sizeof(Epilogue::operands[0]);
  using Params = Epilogue;
  using Part = Operands<T, kSums, sizeof...(Passes)>;
  using Square = SharedTile<T, kSide, kSide>;

  struct Stage {
    Square left[kTileRows / kSide], right[kTileColumns / kSide];
  };

  struct Shared {
    Stage stages[kStages];
    SharedTile<T, kTileRows, kTileColumns> result;
    Pipe<kStages> operands;
    Pipe<1, Threads> results;

    FT_DEVICE void init() {
      operands.init(1, 2 * kConsumers);  // A stage is free once both blocks have read it.
      results.init(4 * kConsumers, 0, kFinishingWarps);
    }
  };

  // Calls visit(part, row, column) for each of the block's tiles. Pairs go down a band of rows and
  // then along it, so that those which run at once read few operands between them.
  template <class Visitor>
  static FT_DEVICE void each_tile(const Params& params, Visitor visit) {
    constexpr uint32_t kBand = 8;
    const uint32_t down = ceil_div(params.operands[0].rows, 2 * kTileRows);
    uint32_t starts[kParts + 1] = {0};
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      starts[part + 1] = starts[part] + ceil_div(params.operands[part].columns, kSumColumns);
    const uint32_t along = starts[kParts];
#pragma unroll 1
    for (uint32_t index = blockIdx.x / 2; index < down * along; index += gridDim.x / 2) {
      const uint32_t top = index / (kBand * along) * kBand, rest = index - top * along;
      const uint32_t height = lesser(kBand, down - top), place = rest / height;
      uint32_t part = 0, start = 0;
#pragma unroll
      for (int later = 1; later < kParts; ++later) {
        if (place >= starts[later]) part = later, start = starts[later];
      }
      visit(part, int(2 * (top + rest % height) + place_in_pair()) * kTileRows,
            int(place - start) * kSumColumns);
    }
  }

  // Calls visit(pass, its place).
  template <class Visitor>
  static FT_DEVICE void each_pass(Visitor visit) {
    int place = 0;
    (visit(Passes{}, place++), ...);
  }

  // Each block loads its own rows, and half of the columns for both. A sum that has no part in the
  // pass gets the zeros from past the last column.
  template <class ItsPass>
  static FT_DEVICE void load(Stage& stage, const CUtensorMap* maps, int row, int column, int end,
                             int depth, Barrier& done) {
    const int half = place_in_pair(), sum = half % kSums;
    const int first =
        ItsPass::kSums >> sum & 1 ? column + half * kTileColumns / 2 % kSumColumns : end;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int down = row + i * kSide, along = first + i * kSide;
      load_box(&stage.left[i], maps[0], ItsPass::kLeftAcross ? down : depth,
               {ItsPass::kLeftAcross ? depth : down}, done);
      load_box_for_pair(&stage.right[2 * half + i], maps[1 + sum],
                        ItsPass::kRightAcross ? along : depth,
                        {ItsPass::kRightAcross ? depth : along}, done);
    }
  }

  static FT_DEVICE void produce(const Params& params, Shared& shared) {
    Writer writer(shared.operands);
    each_tile(params, [&](int part, int row, int column) {
      const Part& own = params.operands[part];
      each_pass([&](auto pass, int place) {
#pragma unroll 1
        for (int depth = 0; depth < own.depths[place]; depth += kSide) {
          Stage& stage = shared.stages[writer.acquire()];
          load<decltype(pass)>(stage, own.maps[place], row, column, round_up(own.columns, kSide),
                               depth, writer.commit(sizeof(Stage)));
        }
      });
    });
    writer.await_readers();
  }

  template <class ItsPass>
  static FT_DEVICE void multiply(Accumulator<kTileColumns>& sums, const Stage& stage, int group) {
    constexpr int kDepth = ItsPass::kDepth, kPitch = sizeof(Square);
    mma_async<Accumulate>(sums,
                          SharedMatrix<T, kGroupRows, kDepth, kPitch, ItsPass::kLeftAcross>{
                              own_address(stage.left) + group * kPitch},
                          SharedMatrix<T, kDepth, kTileColumns, kPitch, !ItsPass::kRightAcross>{
                              own_address(stage.right)});
  }

  // A warp loads a tile's biases once. Of each 64 columns, lane l has the pair from 2 l on.
  struct Biases {
    uint32_t pairs[kTileColumns / 64];

    FT_DEVICE Biases(const Part& part, int first) {
#pragma unroll
      for (int i = 0; kHasBias && i < kTileColumns / 64; ++i) {
        const auto* const bias =
            reinterpret_cast<const uint16_t*>(part.biases[64 * i / kSumColumns]);
        const int column = first + 64 * i % kSumColumns + 2 * lane_index();
        pairs[i] = bias && column < part.columns ? bias[column] | bias[column + 1] << 16 : 0;
      }
    }

    FT_DEVICE void add_to(Accumulator<kTileColumns>& sums) const {
#pragma unroll
      for (int column = 0; kHasBias && column < kTileColumns; column += 8) {
        const float2 pair =
            unpack<T>(__shfl_sync(~0u, pairs[column / 64], column % 64 / 2 + lane_index() % 4));
        float* const values = sums.values + column / 2;
        values[0] += pair.x, values[1] += pair.y, values[2] += pair.x, values[3] += pair.y;
      }
    }
  };

  // Those of a thread's two rows, in each sum.
  struct Scales {
    float factors[kSums][2];

    FT_DEVICE Scales(const Part& part, int top) {
#pragma unroll
      for (int i = 0; kHasScales && i < 2 * kSums; ++i) {
        const float* const scales = part.row_scales[i / 2];
        const int row = top + thread_row() + 8 * (i % 2);
        factors[i / 2][i % 2] = scales && row < part.rows ? scales[row] : 1.f;
      }
    }

    FT_DEVICE void apply_to(Accumulator<kTileColumns>& sums) const {
#pragma unroll
      for (int i = 0; kHasScales && i < kTileColumns / 2; ++i)
        sums.values[i] *= factors[2 * i / kSumColumns][i / 2 % 2];
    }
  };

  static FT_DEVICE void hand_over(Shared& shared, const Accumulator<kTileColumns>& sums,
                                  int group) {
    const int row = group * kGroupRows + warp_in_group() * 16 + lane_index() % 16;
#pragma unroll
    for (int column = 0; column < kTileColumns; column += 16) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        words[i] = pack<T>(sums.values[column / 2 + 2 * i], sums.values[column / 2 + 2 * i + 1]);
      store_matrices(shared_address(&shared.result.chunk(row, column + lane_index() / 16 * 8)),
                     words);
    }
  }

  static FT_DEVICE void consume(const Params& params, Shared& shared, int group) {
    Lookahead<kStages> operands(shared.operands);
    Writer results(shared.results);
    each_tile(params, [&](int part, int row, int column) {
      int last = -1;
      const Part& own = params.operands[part];
      const Scales scales(own, row + group * kGroupRows);
      const Biases biases(own, column);
      Accumulator<kTileColumns> sums;
      sums.clear();
      each_pass([&](auto pass, int place) {
#pragma unroll 1
        for (int depth = 0; depth < own.depths[place]; depth += kSide) {
          const int stage = operands.next();
          multiply<decltype(pass)>(sums, shared.stages[stage], group);
          finish<1>();
          operands.template release_in_blocks<2>(last);
          last = stage;
        }
      });
      finish(sums);
      operands.template release_in_blocks<2>(last);
      scales.apply_to(sums);
      biases.add_to(sums);
      results.acquire();
      hand_over(shared, sums, group);
      results.commit_for_warp();
    });
  }

  static FT_DEVICE void help(const Params& params, Shared& shared, int) {
    Reader results(shared.results);
    each_tile(params, [&](int part, int row, int column) {
      const Part& own = params.operands[part];
      params.finish(part, {shared.result, row, column, own.rows, own.columns},
                    [&] { results.acquire(); });
      results.release();
    });
  }

  static FT_DEVICE void run(const Params& params) {
    gpu::admit_next_kernel();
    gpu::await_last_kernel();
    run_roles<Product>(params);
  }
};

}  // namespace ft::sm90::product
