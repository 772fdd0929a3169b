// A block is one producer thread, which copies tiles in, and some consumer warpgroups, which
// compute. Pipes hand the stages of a buffer back and forth between them.
#pragma once

#include "cuda/sm90/cluster.cuh"

namespace ft::sm90 {

// A multiprocessor's shared memory, and what the system keeps of it for each block.
inline constexpr size_t kSharedBytes = 228 * 1024, kReservedBytes = 1024;

// Who reads a stage. After the tensor cores, one lane releases it for its warp. After ordinary
// loads each thread does so for itself, since an arrival orders only the accesses of the thread
// that makes it.
enum ReadBy { TensorCores, Threads };

template <int kStages, ReadBy kReadBy = TensorCores>
struct Pipe {
  Barrier filled[kStages], drained[kStages];

  FT_DEVICE void init(int writers, int reading_warpgroups, int other_warps = 0) {
    const int warps = 4 * reading_warpgroups + other_warps;
    for (int stage = 0; stage < kStages; ++stage) {
      filled[stage].init(writers);
      drained[stage].init(warps * (kReadBy == Threads ? 32 : 1));
    }
  }
};

// One side's place in a pipe: the stage that it is at, and the parity of its lap.
template <int kStages, ReadBy kReadBy>
class PipeEnd {
 public:
  FT_DEVICE explicit PipeEnd(Pipe<kStages, kReadBy>& pipe) : pipe_(pipe) {}

  FT_DEVICE int stage() const { return steps_ % kStages; }

  // Passes a stage that others see to.
  FT_DEVICE void skip() { ++steps_; }

 protected:
  FT_DEVICE uint32_t parity() const { return steps_ / kStages % 2; }

  Pipe<kStages, kReadBy>& pipe_;
  uint32_t steps_ = 0;
};

template <int kStages, ReadBy kReadBy>
struct Writer : PipeEnd<kStages, kReadBy> {
  FT_DEVICE explicit Writer(Pipe<kStages, kReadBy>& pipe) : PipeEnd<kStages, kReadBy>(pipe) {}

  // Waits for the next stage to be free. On the first lap each one is.
  FT_DEVICE int acquire() {
    this->pipe_.drained[this->stage()].wait(this->parity() ^ 1);
    return this->stage();
  }

  // The stage counts as filled once `bytes` of copies have signalled the returned barrier.
  FT_DEVICE Barrier& commit(uint32_t bytes) {
    Barrier& filled = this->pipe_.filled[this->stage()];
    filled.arrive_expecting(bytes);
    ++this->steps_;
    return filled;
  }

  // For each of the threads that filled a stage with ordinary stores.
  FT_DEVICE void commit_stores() {
    this->pipe_.filled[this->stage()].arrive();
    ++this->steps_;
  }

  // The same for a whole warp, as one writer.
  FT_DEVICE void commit_for_warp() {
    gpu::sync_warp();
    if (elect_lane()) this->pipe_.filled[this->stage()].arrive();
    ++this->steps_;
  }

  // The same once the warp's `copy_chunk`s have arrived, for the tensor cores to read. Those
  // of the next kLater stages may be on their way.
  template <int kLater = 0>
  FT_DEVICE void commit_chunks() {
    await_chunks<kLater>();
    publish_to_async();
    commit_for_warp();
  }

  // For each thread whose `copy_chunk`s are still on their way. It does not wait for them, so the
  // readers must call `publish_to_async`.
  FT_DEVICE void commit_on_arrival() {
    this->pipe_.filled[this->stage()].arrive_after_chunks();
    ++this->steps_;
  }

  // A block of a pair must not end before this, since the other signals its barriers.
  FT_DEVICE void await_readers() {
    for (int stage = 0; stage < kStages; ++stage) acquire(), commit_stores();
  }

  template <class Tile, class Source>
  FT_DEVICE void load(Tile (&stages)[kStages], const Source& source, Box box) {
    Tile& tile = stages[acquire()];
    tile.load(source, box, commit(sizeof(Tile)));
  }

  // Both blocks of a pair call this, and the `loader` among them fills the stage of each.
  template <class Tile>
  FT_DEVICE void load_for_pair(Tile (&stages)[kStages], const CUtensorMap& map, Box box,
                               int loader) {
    Tile& tile = stages[acquire()];
    Barrier& done = commit(sizeof(Tile));
    if (place_in_pair() == loader) tile.load_for_pair(map, box, done);
  }
};

template <int kStages, ReadBy kReadBy>
struct Reader : PipeEnd<kStages, kReadBy> {
  FT_DEVICE explicit Reader(Pipe<kStages, kReadBy>& pipe) : PipeEnd<kStages, kReadBy>(pipe) {}

  // Whatever `zero` is computed from is done first.
  FT_DEVICE int acquire(uint32_t zero = 0) {
    this->pipe_.filled[this->stage()].wait(this->parity() ^ zero);
    return this->stage();
  }

  // `kInPairs` releases it in both blocks.
  template <bool kInPairs = false>
  FT_DEVICE void release() {
    if constexpr (kInPairs) {
      release_in_blocks<2>(this->stage());
    } else if (kReadBy == Threads || elect_lane()) {
      this->pipe_.drained[this->stage()].arrive();
    }
    ++this->steps_;
  }

  // Releases a stage in each of a cluster's blocks, and stays where it is. A negative one is none.
  template <int kBlocks>
  FT_DEVICE void release_in_blocks(int stage) {
    if (stage < 0 || lane_index() >= kBlocks) return;
    Barrier& drained = this->pipe_.drained[stage];
    kBlocks > 1 ? arrive_in_block(drained, lane_index()) : drained.arrive();
  }
};

// Acquires a stage while the one before it is still being read. Another reader releases them, or
// `release_in_blocks` does.
template <int kStages>
struct Lookahead : Reader<kStages, TensorCores> {
  using Reader<kStages, TensorCores>::Reader;

  FT_DEVICE int next() {
    const int stage = this->acquire();
    return ++this->steps_, stage;
  }
};

// Makes warpgroups take turns to issue products, so that one's softmax runs under another's wgmma.
template <int kGroups>
class Turns {
 public:
  FT_DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  FT_DEVICE void wait() const {
    if (kGroups > 1) barrier_sync(1 + group_, 2 * kWarpgroupThreads);
  }

  FT_DEVICE void pass() const {
    if (kGroups > 1) barrier_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kWarpgroupThreads);
  }

 private:
  int group_;
};

// The warps of a kernel's block, unless it says otherwise. It also gives Params, Shared (with
// `init`), and the function that each runs.
struct Roles {
  static constexpr int kBlocks = 1;      // That share a multiprocessor.
  static constexpr int kConsumers = 2;   // Warpgroups that run `consume`.
  static constexpr int kAssistants = 0;  // A warpgroup with few registers, which runs `assist`.
  static constexpr int kHelpers = 0;     // Warps beside the one in `produce`, which run `help`.
  static constexpr int kProducerRegisters = 24;  // The least that those two need.
  static constexpr int kAssistantRegisters = 72;
  static constexpr bool kInPairs = false;  // Whether two blocks form a cluster.
};

template <class Kernel>
inline constexpr int kBlockThreads =
    (1 + Kernel::kConsumers + Kernel::kAssistants) * kWarpgroupThreads;

// A block starts with an even share of its registers in each thread. The consumers then take what
// the others can spare. ptxas keeps 26 of a thread's registers from wgmma.
template <class Kernel>
struct Registers {
  static constexpr int kGroups = kBlockThreads<Kernel> / kWarpgroupThreads, kStep = 8;
  static constexpr int kOfAssistant = Kernel::kAssistantRegisters, kBesideProducts = 26;
  static constexpr int kShared = 512 / Kernel::kBlocks / kGroups / kStep * kStep * kGroups -
                                 Kernel::kAssistants * kOfAssistant;
  static constexpr int kOfConsumer =
      (kShared - Kernel::kProducerRegisters) / Kernel::kConsumers / kStep * kStep;
  static constexpr int kOfProducer = kShared - Kernel::kConsumers * kOfConsumer;
};

template <class Kernel>
FT_DEVICE void run_roles(const typename Kernel::Params& params) {
  using Shared = typename Kernel::Shared;
  static_assert(Kernel::kBlocks * (sizeof(Shared) + kReservedBytes) <= kSharedBytes,
                "the tiles must fit one multiprocessor");
  extern __shared__ __align__(1024) char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);

  if (threadIdx.x == 0) {
    shared.init();
    publish_to_async();
  }
  __syncthreads();
  if constexpr (Kernel::kInPairs) sync_cluster();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    shrink_registers<Registers<Kernel>::kOfProducer>();
    const int warp = warp_uniform(warp_in_group());
    if (warp == 0) {
      if (elect_lane()) Kernel::produce(params, shared);
    } else if constexpr (Kernel::kHelpers > 0) {
      if (warp <= Kernel::kHelpers) Kernel::help(params, shared, warp - 1);
    }
  } else if (Kernel::kAssistants == 0 || warpgroup <= Kernel::kConsumers) {
    grow_registers<Registers<Kernel>::kOfConsumer>();
    Kernel::consume(params, shared, warpgroup - 1);
  } else if constexpr (Kernel::kAssistants > 0) {
    shrink_registers<Registers<Kernel>::kOfAssistant>();
    Kernel::assist(params, shared);
  }
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads<Kernel>, Kernel::kBlocks)
    specialised(const __grid_constant__ typename Kernel::Params params) {
  run_roles<Kernel>(params);
}

template <class Kernel>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kBlockThreads<Kernel>, Kernel::kBlocks)
    specialised_in_pairs(const __grid_constant__ typename Kernel::Params params) {
  run_roles<Kernel>(params);
}

template <class Kernel>
constexpr auto entry_of() {
  if constexpr (Kernel::kInPairs) return specialised_in_pairs<Kernel>;
  if constexpr (!Kernel::kInPairs) return specialised<Kernel>;
}

}  // namespace ft::sm90
