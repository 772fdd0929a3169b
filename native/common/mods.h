// Score and mask mods, as lib/attention/mods traces them. The CPU interprets an Expression. A GPU
// runs code that was generated from it, and is given only its Captures.
#pragma once

#include "common/attention.h"
#include "common/step.h"

namespace ft {

// As in lib/attention/mods/expression.ts.
inline constexpr int kMaxTables = 8, kMaxTableRank = 5, kMaxNumbers = 96, kMaxSteps = 1024;

// A captured tensor. It is never empty where there are scores.
struct Table {
  const void* data;
  // Where its gradient gathers, if one is wanted: dense, zero to begin with, and of floats or, for
  // a repeatable one, of ExactSums.
  void* sums;
  int64_t strides[kMaxTableRank];
  int32_t sizes[kMaxTableRank];  // 1 past its rank.
  DType dtype;

  FT_INLINE int64_t count() const {
    int64_t product = 1;
    for (const int32_t size : sizes) product *= size;
    return product;
  }
};

struct Captures {
  Table tables[kMaxTables];
  Word numbers[kMaxNumbers];  // The values of its Constants, in order.
};

// The derivative of a score with respect to the element that a Lookup reads.
struct Partial {
  int32_t load, derivative;
};

struct Expression {
  Captures captures;
  int32_t step_count;  // 0 for no mod.
  const Step* steps;
  int32_t value;  // It needs no later step.
  // For the backward pass: the derivative with respect to the score, and those for the tables.
  int32_t slope;
  int32_t partial_count;
  const Partial* partials;
};

// What a mask mod leaves of each block of scores, as the dense [sequences, heads, rows, columns].
// The first two are 1 where it does not depend on them. Packed sequences lie along the rows, each
// from a row of its own, as their queries do.
struct BlockTable {
  BlockKind* kinds;
  int32_t sequences, heads, rows, columns;
  int32_t block_queries, block_keys;
  bool packed;

  FT_INLINE int32_t first_row(const Sequence& sequence) const {
    return packed ? sequence.first_query / block_queries + sequence.index : 0;
  }

  // Of any scores within a sequence's lengths, from the blocks that hold them.
  FT_INLINE BlockKind kind_of(const Sequence& sequence, Span some_heads, Span queries,
                              Span keys) const {
    if (heads == 1) some_heads = {0, 1};
    const int64_t entry = sequences == 1 ? 0 : sequence.index;
    const Span down = queries.tiles(block_queries), along = keys.tiles(block_keys);
    bool any = false, all = true;
    for (int32_t head = some_heads.begin; head < some_heads.end; ++head) {
      const int64_t first = (entry * heads + head) * rows + first_row(sequence);
      for (int32_t row = down.begin; row < down.end; ++row) {
        for (int32_t column = along.begin; column < along.end; ++column) {
          const BlockKind kind = kinds[(first + row) * columns + column];
          any |= kind != BlockKind::Empty;
          all &= kind == BlockKind::Full;
        }
      }
    }
    return !any ? BlockKind::Empty : all ? BlockKind::Full : BlockKind::Partial;
  }

  // The scores of one entry of `kinds`. A spare one has none.
  struct Block {
    Sequence sequence;
    int32_t head;
    Span queries, keys;
  };

  FT_INLINE int64_t count() const { return int64_t(sequences) * heads * rows * columns; }

  FT_INLINE Block block(const AttentionProblem& p, int64_t index) const {
    const int32_t column = int32_t(index % columns), row = int32_t(index / columns % rows);
    const int64_t slice = index / columns / rows;
    int32_t owner = int32_t(slice / heads);
    for (int32_t end = packed ? p.sequences : 0; end - owner > 1;) {
      const int32_t middle = owner + (end - owner) / 2;
      (first_row(p.sequence(middle)) <= row ? owner : end) = middle;
    }
    const Sequence sequence = p.sequence(owner);
    const auto piece = [](int32_t length, int64_t number, int32_t size) {
      const int32_t begin = int32_t(number < 0 ? length : lesser<int64_t>(number * size, length));
      return Span{begin, lesser(begin + size, length)};
    };
    return {sequence, int32_t(slice % heads),
            piece(sequence.band.queries, row - first_row(sequence), block_queries),
            piece(sequence.band.keys, column, block_keys)};
  }
};

// A negative index counts from the end. One that is out of range either way is left as it is.
FT_INLINE uint32_t wrapped_index(int32_t index, int32_t size) {
  return lesser(uint32_t(index), uint32_t(index) + uint32_t(size));
}

// An index out of range reads the table's last element, and is a Fault::ModIndex. ClassifyBlocks
// reports a mask mod's. A score mod's is reported where the masks leave the score visible, and, if
// the load does not vary with both the query and the key, wherever else a kernel meets it.
// So is the `fault_of` an int32 step.
struct Mods {
  Expression score, mask;
  BlockTable blocks;  // With a mask mod.
  // For a GPU: the generated kernels, from Device::load_kernels, in the order that they are
  // launched; and whether the one is a decoding kernel. That they suit the launch is up to
  // lib/attention/mods.
  int32_t kernels[2];
  bool decodes;
};

}  // namespace ft
