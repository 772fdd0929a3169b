#include "binding/launch.h"

#include <iterator>
#include <type_traits>

#include "common/error.h"

namespace ft {
namespace {

// These say in their own checks where it may stand. The others have no code for it.
template <class Kernel>
constexpr bool kKnowsFloat8 =
    std::is_same_v<Kernel, Pointwise> || std::is_same_v<Kernel, AttentionForward> ||
    std::is_same_v<Kernel, CacheAppend> || std::is_same_v<Kernel, Gather> ||
    std::is_same_v<Kernel, ToFloat8Blocks> || std::is_same_v<Kernel, Float8Matmul> ||
    std::is_same_v<Kernel, Generated> || std::is_base_of_v<QuantizedWeight, Kernel>;

template <class Arguments, class Kernel>
void decode_and_run(Reader reader, Executor& executor) {
  const Arguments given{reader};
  require(reader.left() == 0, "no more arguments");
  require(kKnowsFloat8<Kernel> || !reader.has_read_float8(), "tensors other than float8");
  Kernel kernel{};
  decode(given, kernel);
  executor.run(kernel);
}

#define FT_ENTRY(type) decode_and_run<args::type, type>,
constexpr void (*kRunners[])(Reader, Executor&) = {FT_ALL_KERNELS(FT_ENTRY)};
#undef FT_ENTRY

}  // namespace

void issue(const std::vector<double>& words, Executor& executor,
           const std::vector<Binding>& bindings) {
  for (Reader launches(words.data(), words.size(), bindings); launches.left() > 0;) {
    const int64_t kernel = launches.integer(0, std::size(kRunners) - 1, "a kernel's number");
    kRunners[kernel](launches.part(), executor);
  }
}

}  // namespace ft
