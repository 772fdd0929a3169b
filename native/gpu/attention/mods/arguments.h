// What the host gives a kernel that was generated for some mods. Its layout does not depend on
// them, so the host's side of each kernel is compiled ahead of time, for AnyMods.
#pragma once

#include "common/fault.h"
#include "common/mods.h"
#include "gpu/attention/tile_lists.h"

namespace ft::gpu {

struct Grid;
enum class Start;

struct ModArguments {
  TileLists tile_lists;
  Fault* fault;
  Captures score, mask;
};

ModArguments mod_arguments(const Context& context, const AttentionProblem& problem,
                           const TileListOptions& options);

// Launches the `which`th of the kernels that the problem's mods name. It takes `params` alone.
void launch_generated(const Context& context, const AttentionProblem& problem, int which,
                      const Grid& grid, const void* params, Start start = {});

// Stands for the struct `Mods` that lib/attention/mods/source.ts writes.
struct AnyMods {
  using Element = void;
  static constexpr bool kDrops = false;

  struct Score {
    static constexpr bool kExists = true, kHasSlope = false;
  };
};

// The same where there is no score mod, for the kernels whose blocks differ then.
struct AnyMaskMod : AnyMods {
  struct Score : AnyMods::Score {
    static constexpr bool kExists = false;
  };
};

}  // namespace ft::gpu
