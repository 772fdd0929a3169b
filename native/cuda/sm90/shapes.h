// Tile shapes by padded head dim, each the fastest that was measured on the dense grid. The limits
// are 227 KB of shared memory, and 240 registers a thread with two consumers or 160 with three.
//
// A resident stage holds what stays while a tile is worked on; a second one lets the next tile's
// arrive meanwhile. The other stages hold what streams past.
#pragma once

namespace ft::sm90 {

// Options need registers of their own, so with them (kGeneral) the tiles of scores are smaller.
template <int kPaddedDim, bool kGeneral>
struct Shapes;

template <bool kGeneral>
struct Shapes<64, kGeneral> {
  // Softmax costs as much as the products here, so a third warpgroup helps to cover it.
  struct Forward {
    static constexpr int kDim = 64, kConsumers = kGeneral ? 2 : 3, kKeys = 128;
    static constexpr int kResidentStages = 2, kStages = 4;
  };
  struct OverKeys {
    static constexpr int kDim = 64, kQueries = kGeneral ? 64 : 128, kKeys = 128;
    static constexpr int kResidentStages = 2, kStages = 2;
  };
  struct OverQueries {
    static constexpr int kDim = 64, kConsumers = kGeneral ? 2 : 3, kKeys = 64;
    static constexpr int kResidentStages = 2, kKeyStages = 4, kValueStages = 4;
  };
};

template <bool kGeneral>
struct Shapes<128, kGeneral> {
  struct Forward {
    static constexpr int kDim = 128, kConsumers = 2, kKeys = 128, kResidentStages = 2, kStages = 2;
  };
  // dK and dV take 128 registers, and S and dP one for each query.
  struct OverKeys {
    static constexpr int kDim = 128, kQueries = 64, kKeys = 128, kResidentStages = 1, kStages = 3;
  };
  struct OverQueries {
    static constexpr int kDim = 128, kConsumers = 2, kKeys = kGeneral ? 64 : 128;
    static constexpr int kResidentStages = 1, kKeyStages = 3, kValueStages = 2;
  };
};

// Shared memory sets all of these.
template <bool kGeneral>
struct Shapes<256, kGeneral> {
  struct Forward {
    static constexpr int kDim = 256, kConsumers = 2, kKeys = kGeneral ? 64 : 80;
    static constexpr int kResidentStages = 1, kStages = 2;
  };
  struct OverKeys {
    static constexpr int kDim = 256, kQueries = 64, kKeys = 64, kResidentStages = 1, kStages = 2;
  };
  struct OverQueries {
    static constexpr int kDim = 256, kConsumers = 2, kKeys = 64;
    static constexpr int kResidentStages = 1, kKeyStages = 2, kValueStages = 1;
  };
};

// The forward pass alone. A panel is 128 elements wide, so no head dim is padded to less.
template <int kPaddedDim>
struct Float8Shape;

// Softmax costs as much as the products, as at head dim 64 in 16 bits.
template <>
struct Float8Shape<128> {
  static constexpr int kDim = 128, kConsumers = 3, kKeys = 128, kResidentStages = 1, kStages = 4;
};

template <>
struct Float8Shape<256> {
  static constexpr int kDim = 256, kConsumers = 2, kKeys = 128, kResidentStages = 1, kStages = 3;
};

}  // namespace ft::sm90
