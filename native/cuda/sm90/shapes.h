// Tile shapes by padded head dim, each the fastest that was measured. The limits are 227 KB of
// shared memory, and the registers that pipeline.cuh leaves to a consumer.
//
// A resident stage holds what stays while a tile is worked on; a second one lets the next tile's
// arrive meanwhile. The other stages hold what streams past.
#pragma once

namespace ft::sm90 {

template <int kOfKeys, int kOfValues = kOfKeys>
struct Dims {
  static constexpr int kDim = kOfKeys, kValueDim = kOfValues;
  // Unless a shape says otherwise:
  static constexpr int kBlocks = 1, kConsumers = 2, kBiasPanels = 0;
  static constexpr int kPacedDim = (kDim + kValueDim) / 2;  // What a step's time goes by.
  static constexpr bool kHasOutbox = false, kInPairs = false, kStartsDpLate = false;
};

// Two blocks share each load of keys and values.
template <class Shape>
struct InPairs : Shape {
  static constexpr bool kInPairs = true;
};

// On short rows, a stage is better spent on the next job's keys and values.
template <class Shape>
struct ForShortRows : Shape {
  static constexpr int kResidentStages = 2, kStages = 2, kMostQueries = 2048;
};

// Options need registers of their own, so with them (kGeneral) the tiles of scores are smaller.
template <int kPaddedDim, bool kGeneral>
struct Shapes;

template <bool kGeneral>
struct Shapes<64, kGeneral> {
  // Softmax costs as much as the products here, so a third warpgroup helps to cover it.
  struct Forward : Dims<64> {
    static constexpr int kConsumers = kGeneral ? 2 : 3, kKeys = 128;
    static constexpr int kResidentStages = 2, kStages = 4;
    static constexpr bool kHasOutbox = !kGeneral;
  };
  struct OverKeys : Dims<64> {
    static constexpr int kQueries = kGeneral ? 64 : 128, kKeys = 128;
    static constexpr int kResidentStages = 2, kStages = kGeneral ? 4 : 2;
  };
  struct OverQueries : Dims<64> {
    static constexpr int kKeys = 64, kResidentStages = 2, kKeyStages = 4, kValueStages = 4;
  };
};

template <bool kGeneral>
struct Shapes<128, kGeneral> {
  struct Forward : Dims<128> {
    static constexpr int kKeys = 128, kResidentStages = 2, kStages = 2;
    static constexpr bool kHasOutbox = !kGeneral;
  };
  // dK and dV take 128 registers, and S and dP one for each query.
  struct OverKeys : Dims<128> {
    static constexpr int kQueries = 64, kKeys = 128, kResidentStages = 1, kStages = 3;
  };
  struct OverQueries : Dims<128> {
    static constexpr int kKeys = 64, kResidentStages = 1, kKeyStages = 3, kValueStages = 2;
  };
};

// Shared memory sets all of these.
template <bool kGeneral>
struct Shapes<256, kGeneral> {
  struct Forward : Dims<256> {
    static constexpr int kKeys = kGeneral ? 64 : 80, kResidentStages = 1, kStages = 2;
  };
  struct OverKeys : Dims<256> {
    static constexpr int kQueries = 64, kKeys = 64, kResidentStages = 1, kStages = 2;
  };
  struct OverQueries : Dims<256> {
    static constexpr int kKeys = 64, kResidentStages = 1, kKeyStages = 2, kValueStages = 1;
  };
};

// For heads whose values are narrower than their keys, as latent attention's are.
struct UnequalShapes {
  struct Forward : Dims<192, 128> {
    static constexpr int kKeys = 128, kResidentStages = 1, kStages = 2;
  };
  struct OverKeys : Dims<192, 128> {
    static constexpr int kQueries = 64, kKeys = 128, kResidentStages = 1, kStages = 3;
  };
  struct OverQueries : Dims<192, 128> {
    static constexpr int kKeys = 64, kResidentStages = 1, kKeyStages = 3, kValueStages = 3;
  };
};

// For heads between one panel and two. Their tiles take the room of 128 dims, but their products
// stop at kUsedDim. The exponentials take as long as ever, so a step gains less than its products
// do.
template <int kUsedDim>
struct NarrowShapes {
  struct Forward : Dims<kUsedDim> {
    static constexpr int kKeys = 128, kResidentStages = 2, kStages = 2, kPacedDim = 116;
    static constexpr bool kHasOutbox = true;
  };
  // A third consumer helps to cover softmax, where the sequences can fill its tiles.
  struct TallForward : Dims<kUsedDim> {
    static constexpr int kConsumers = 3, kKeys = 96, kResidentStages = 1, kStages = 2;
    static constexpr int kPacedDim = 108;
    static constexpr bool kHasOutbox = true;
  };
  // There are registers to start dP with S, but that is a tenth slower.
  struct OverKeys : Dims<kUsedDim> {
    static constexpr int kQueries = 64, kKeys = 128, kResidentStages = 2, kStages = 2;
    static constexpr int kPacedDim = kUsedDim + 16;
    static constexpr bool kStartsDpLate = true;
  };
};

// For short sequences, which would leave the tiles above mostly padding. A job has too few steps to
// overlap them, so a block has one consumer, and several blocks share a multiprocessor.
template <int kPaddedDim, bool kBiased, bool kGeneral = false>
struct SmallShapes {
  struct Forward : Dims<kPaddedDim> {
    static constexpr int kBlocks = kPaddedDim == 64 && !kGeneral ? 3 : 2, kConsumers = 1,
                         kKeys = 64;
    static constexpr int kResidentStages = kPaddedDim == 64 ? 2 : 1, kStages = 2;
    static constexpr int kBiasPanels = kBiased ? 2 : 0;
    static constexpr bool kHasOutbox = !kGeneral && (kPaddedDim == 64 || !kBiased);
  };
  // Head dim 64 only.
  struct OverKeys : Dims<kPaddedDim> {
    static constexpr int kBlocks = 2, kConsumers = 1, kQueries = 64, kKeys = 64;
    static constexpr int kResidentStages = 2, kStages = 2, kBiasPanels = kBiased ? 2 : 0;
  };
};

// A tile of float32 bias takes a panel for each 32 keys.
template <int kPaddedDim>
struct BiasedShapes;

// A block has no registers for a third consumer, and without one the small blocks are always
// faster.
template <>
struct BiasedShapes<64> {
  using Forward = SmallShapes<64, true>::Forward;
  struct OverKeys : Shapes<64, true>::OverKeys {
    static constexpr int kStages = 3, kBiasPanels = 8;
  };
};

template <>
struct BiasedShapes<128> {
  struct Forward : Dims<128> {
    static constexpr int kKeys = 128, kResidentStages = 1, kStages = 2, kBiasPanels = 4;
  };
  struct OverKeys : Shapes<128, true>::OverKeys {
    static constexpr int kBiasPanels = 4;
  };
};

// The forward pass alone. A panel is 128 elements wide, so no head dim is padded to less.
template <int kPaddedDim>
struct Float8Shape;

// Softmax costs as much as the products, as at head dim 64 in 16 bits.
template <>
struct Float8Shape<128> : Dims<128> {
  static constexpr int kConsumers = 3, kKeys = 128, kResidentStages = 1, kStages = 4;
};

template <>
struct Float8Shape<256> : Dims<256> {
  static constexpr int kKeys = 128, kResidentStages = 1, kStages = 3;
};

}  // namespace ft::sm90
