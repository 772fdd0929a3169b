// Compiles only if native/gpu/nccl.h agrees with NCCL's own header.
#include <nccl.h>

#include <type_traits>

#include "gpu/nccl.h"

namespace ours = ft::gpu::nccl;

template <class T>
struct Theirs {
  using type = T;
};
template <class T>
struct Theirs<T*> {
  using type = typename Theirs<T>::type*;
};
template <class Result, class... Parameters>
struct Theirs<Result(Parameters...)> {
  using type = typename Theirs<Result>::type(typename Theirs<Parameters>::type...);
};

#define FT_STANDS_FOR(own, real)              \
  static_assert(sizeof(own) == sizeof(real)); \
  template <>                                 \
  struct Theirs<own> {                        \
    using type = real;                        \
  };
FT_STANDS_FOR(ours::Comm, ncclComm_t)
FT_STANDS_FOR(ours::Config*, ncclConfig_t*)
FT_STANDS_FOR(ours::UniqueId, ncclUniqueId)
FT_STANDS_FOR(ours::Result, ncclResult_t)
FT_STANDS_FOR(ours::DataType, ncclDataType_t)
FT_STANDS_FOR(ours::Reduction, ncclRedOp_t)

#define FT_SAME_FUNCTION(name, signature) \
  static_assert(std::is_same_v<Theirs<ours::name>::type, decltype(nccl##name)>);
FT_NCCL_FUNCTIONS(FT_SAME_FUNCTION)

#define FT_SAME_VALUE(own, real) static_assert(int(ours::own) == int(real))
FT_SAME_VALUE(kSuccess, ncclSuccess);
FT_SAME_VALUE(kInProgress, ncclInProgress);
FT_SAME_VALUE(kUint8, ncclUint8);
FT_SAME_VALUE(kInt32, ncclInt32);
FT_SAME_VALUE(kFloat16, ncclFloat16);
FT_SAME_VALUE(kFloat32, ncclFloat32);
FT_SAME_VALUE(kBFloat16, ncclBfloat16);
FT_SAME_VALUE(kSum, ncclSum);
