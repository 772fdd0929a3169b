// The variant of generated kernels. `Mods` is the struct that lib/attention/mods/source.ts writes.
#pragma once

#include "gpu/attention/mods/gradients.cuh"
#include "gpu/attention/portable/variants.cuh"

namespace ft::portable {

// A mod, with what it hoists out of a lane's share of a block. Blocks in one row or column of a
// tile make the same loads, which the compiler then shares.
template <class Mma, class Mod>
struct Hoisted {
  Mod mod;
  typename Mod::Query queries[Mma::kLaneRows];
  typename Mod::Key keys[Mma::kLaneColumns];

  FT_DEVICE Hoisted(const Captures& captures, const Sequence& sequence, int head, Corner corner)
      : mod(captures, sequence, head) {
    unrolled<Mma::kLaneRows>([&](int i) {
      queries[i] =
          gpu::position_of<gpu::Axis::Queries>(mod, sequence.band, corner.query + Mma::row(i));
    });
    unrolled<Mma::kLaneColumns>([&](int j) {
      keys[j] = gpu::position_of<gpu::Axis::Keys>(mod, sequence.band, corner.key + Mma::column(j));
    });
  }
};

template <class Mma, class Mods>
class ModVariant : public GeneralVariant<Mma> {
 public:
  using Block = typename Mma::Block;
  using Tile = gpu::SparseTile;
  using Arguments = gpu::ModArguments;
  static constexpr bool kGenerated = true;

  static FT_DEVICE const Tile& tile(const Arguments& arguments, const gpu::TilePlan&, int place,
                                    int head) {
    return arguments.tile_lists.at(place, head);
  }

  FT_DEVICE ModVariant(const AttentionProblem& problem, const Arguments& arguments,
                       const Tile& tile, gpu::Axis axis, int head)
      : GeneralVariant<Mma>(problem, {}, tile, axis, head), arguments_(arguments), list_(tile) {}

  template <class Scores>
  FT_DEVICE void scale_and_mask(Scores& scores, Corner tile, int step) const {
    scores.scale(this->p_.scale);
    mask_band(scores, list_.sequence.band, tile);
    if constexpr (Mods::kSegments) this->mask_segments(scores, tile);
    if (!Mods::Mask::kExists || !list_.listed_at(step).needs(gpu::ListedTile::Mask)) return;
    scores.each_block([&](Block& block, int row, int column) {
      auto mask = hoisted<typename Mods::Mask>(arguments_.mask, tile.moved(row, column));
      each_value<Mma>([&](int i, int j) {
        if (!mask.mod.template at<false>(mask.queries[i], mask.keys[j], 0.f, false))
          block.at[i][j] = -kInfinity;
      });
    });
  }

  FT_DEVICE Block add_terms(Block& scores, Corner corner) const {
    Block slopes = block_of<Mma>(1.f);
    if constexpr (Score::kExists) {
      auto score = hoisted<Score>(arguments_.score, corner);
      each_value<Mma>([&](int i, int j) {
        const bool is_visible =
            scores.at[i][j] != -kInfinity && score.queries[i].index < list_.sequence.band.queries;
        const gpu::Modified modified = gpu::modify_visible(
            score.mod, score.queries[i], score.keys[j], scores.at[i][j], is_visible);
        scores.at[i][j] = modified.score;
        if (Score::kHasSlope) slopes.at[i][j] = modified.slope;
      });
      if (Mods::kForward) score.mod.report_faults(arguments_.fault);
    }
    return slopes;
  }

  FT_DEVICE bool drops() const { return Mods::kDrops; }

  FT_DEVICE void add_gradients(const AttentionBackward&, const Block& gradient,
                               const Block& unmodified, Corner corner) const {
    auto score = hoisted<Score>(arguments_.score, corner);
    gpu::add_table_gradients<Mods, gpu::Axis::Queries, Mma::kLaneRows, Mma::kRowLaneBits>(
        score.mod, [&](auto add) {
          unrolled<Mma::kLaneColumns, Mma::kLaneRows>([&](int j, int i) {
            add(gradient.at[i][j], score.queries[i], score.keys[j], unmodified.at[i][j], i,
                j == Mma::kLaneColumns - 1);
          });
        });
  }

 private:
  using Score = typename Mods::Score;

  template <class Mod>
  FT_DEVICE Hoisted<Mma, Mod> hoisted(const Captures& captures, Corner corner) const {
    return {captures, list_.sequence, this->head_, corner};
  }

  const Arguments& arguments_;
  const Tile& list_;
};

}  // namespace ft::portable
