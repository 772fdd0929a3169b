// The variant of generated decoding kernels. A task's keys count along its tile list, as if the
// tiles on that lay side by side, so the splits share out only those.
#pragma once

#include "gpu/attention/decode/task.cuh"
#include "gpu/attention/mods/mod.cuh"
#include "gpu/attention/portable/tiles.cuh"

namespace ft::portable::decoding {

template <class Mods>
class ModVariant : public WholeTask {
 public:
  using Arguments = gpu::ModArguments;
  static constexpr bool kGenerated = true;

  FT_DEVICE explicit ModVariant(const Arguments& arguments) : arguments_(arguments) {}

  template <int kKeys>
  FT_DEVICE Span start(const Sequence& sequence, int32_t kv_head, Span) {
    list_ = arguments_.tile_lists.at(sequence.index, kv_head);
    return {0, list_.listed_count * kKeys};
  }

  template <int kKeys>
  FT_DEVICE Span keys_at(Span ahead) const {
    if (ahead.empty()) return {0, 0};
    return {list_.tile_at(ahead.begin / kKeys) * kKeys, list_.sequence.band.keys};
  }

  // A lane's rows differ in their heads. Reading the keys takes far longer than masking every tile.
  template <class Mma, int kColumns>
  FT_DEVICE void modify(Accumulator<Mma, kBlock, kColumns>& scores, const Row* rows,
                        int32_t first_key) const {
    using gpu::Axis;
    const Sequence& sequence = list_.sequence;
    const Band& band = sequence.band;
    unrolled<Mma::kLaneRows>([&](int i) {
      typename Mods::Mask mask(arguments_.mask, sequence, rows[i].head);
      typename Mods::Score score(arguments_.score, sequence, rows[i].head);
      const auto masked = gpu::position_of<Axis::Queries>(mask, band, rows[i].query);
      const auto scored = gpu::position_of<Axis::Queries>(score, band, rows[i].query);
      unrolled<kColumns / kBlock, Mma::kLaneColumns>([&](int n, int j) {
        const int32_t key = first_key + n * kBlock + Mma::column(j);
        float& value = scores.blocks[0][n].at[i][j];
        const bool sees = mask.template at<false>(
            masked, gpu::position_of<Axis::Keys>(mask, band, key), 0.f, false);
        value = gpu::modify_visible(score, scored, gpu::position_of<Axis::Keys>(score, band, key),
                                    value, sees && rows[i].exists && value != -kInfinity)
                    .score;
      });
      score.report_faults(arguments_.fault);
    });
  }

 private:
  const Arguments& arguments_;
  gpu::SparseTile list_;
};

}  // namespace ft::portable::decoding
