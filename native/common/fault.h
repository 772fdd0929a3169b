#pragma once

#include "common/portable.h"

#if !FT_AT_RUN_TIME
#include "common/error.h"
#endif

namespace ft {

// An index or a length that lives in device memory is checked by the kernel that uses it. The
// kernel skips the access and leaves this record, which the host turns into an error.
struct alignas(16) Fault {
  enum Kind : int32_t { None, Index, Target, Offset, Length, Start, Page, ModIndex };

  Kind kind;
  int32_t value;
  int64_t limit;

#if !FT_AT_RUN_TIME
  [[noreturn]] void raise() const {
    constexpr const char* kWords[][2] = {
        {},
        {"embedding or at: index ", "at least 0 and less than "},
        {"crossEntropy: target ", "at least 0 and less than "},
        {"attention: the offset in cuSeqlens of ",
         "offsets that never decrease, from 0 to at most "},
        {"attention: the key length (kvLengths, or cacheSeqlens with the new keys) of ",
         "from 0 to "},
        {"attention: the cacheLeftpad of ", "from 0 to the sequence's length, "},
        {"attention: the blockTable or cacheBatchIdx entry of ", "at least 0 and less than "},
        {"attention: in a scoreMod or maskMod, at's index ", "at least 0 and less than "},
    };
    throw Error("INDEX_OUT_OF_RANGE", kWords[kind][0], value, " is out of range: expected ",
                kWords[kind][1], limit);
  }
#endif
};

}  // namespace ft
