// The host's side of what all generated kernels share.
#include "gpu/attention/mods/classify.cuh"
#include "gpu/attention/mods/exact_gradients.h"
#include "gpu/elements.cuh"
#include "gpu/modules.h"

namespace ft::gpu {
namespace {

__global__ void round_sums(const ExactSum* sums, float* gradient, int64_t count) {
  const int64_t index = thread_index();
  if (index < count) gradient[index] = sums[index].total();
}

}  // namespace

ModArguments mod_arguments(const Context& context, const AttentionProblem& problem,
                           const TileListOptions& options) {
  return {list_tiles(context, problem, options), context.fault, problem.mods->score.captures,
          problem.mods->mask.captures};
}

void launch_generated(const Context& context, const AttentionProblem& problem, int which,
                      const Grid& grid, const void* params, Start start) {
  require(grid.blocks <= INT32_MAX, "fewer than 2^31 thread blocks");
  const Generated kernel{problem.mods->kernels[which],
                         {uint32_t(grid.blocks), 1, 1},
                         {uint32_t(grid.threads), 1, 1},
                         uint32_t(grid.shared_bytes)};
  context.modules->launch(context, kernel, params, start);
}

void run(const Context& context, const ClassifyBlocks& problem) {
  using Kernel = Classifier<AnyMods>;
  const BlockTable& table = problem.mods->blocks;
  if (problem.sequences == 0 || problem.queries == 0 || problem.keys == 0)
    return copy<1>(context, {table.count()}, {{table.kinds, DType::Int32}, {1}}, {},
                   int32_t(BlockKind::Empty));
  const Kernel::Params params{problem, table, context.fault, problem.mods->mask.captures};
  launch_generated(context, problem, 0, {table.count(), Kernel::kThreads}, &params);
}

ExactGradients::ExactGradients(const Context& context, AttentionBackward& problem)
    : context_(context), given_(problem.mods) {
  if (!given_ || !problem.deterministic || given_->score.partial_count == 0) return;
  exact_ = std::make_unique<Mods>(*given_);
  problem.mods = exact_.get();
  for (Table& table : exact_->score.captures.tables) {
    if (table.sums) table.sums = take_zeros<ExactSum>(context, table.count());
  }
}

void ExactGradients::finish() const {
  for (int i = 0; exact_ && i < kMaxTables; ++i) {
    const Table& table = given_->score.captures.tables[i];
    if (!table.sums) continue;
    launch(context_, round_sums, thread_for_each(table.count()),
           static_cast<const ExactSum*>(exact_->score.captures.tables[i].sums),
           static_cast<float*>(table.sums), table.count());
  }
}

}  // namespace ft::gpu
