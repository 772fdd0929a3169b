#pragma once

#include "common/portable.h"

#if !FT_AT_RUN_TIME
#include "common/error.h"
#endif

namespace ft {

// What lives in device memory is checked by the kernel that uses it. The kernel skips a bad access,
// and leaves this record, which the host turns into an error.
struct alignas(16) Fault {
  // clang-format off
  enum Kind : int32_t {
    None, Index, Target, Offset, Length, Start, Page, ModIndex,
    Overflow, ZeroDivisor, NotFlag, BadDraw, BadCast,  // These have no value or limit.
  };
  // clang-format on

  Kind kind;
  int32_t value;
  int64_t limit;

#if !FT_AT_RUN_TIME
  [[noreturn]] void raise() const {
    constexpr const char* kMessages[] = {
        "int32 overflow: a sum, difference, product, power or quotient is outside -2^31 to "
        "2^31 - 1. Use to('float32') first",
        "floorDiv, remainder or div: an int32 divisor must be other than 0, but got 0",
        "and, or or not: an int32 operand must hold only 0 and 1, since these are not bitwise. "
        "Use ne(0) first",
        "multinomial or sampleLogits: there is no class to draw. Weights must be finite and not "
        "negative, with a positive one for each draw; logits must be below Infinity and not NaN, "
        "with one above -Infinity",
        "to or copy_: a float that is converted to an integer dtype must be within its range, but "
        "got NaN, an infinity or a value outside it. Use nanToNum() and clamp() first",
    };
    if (kind >= Overflow) throw Error("INVALID_ARGUMENT", kMessages[kind - Overflow]);
    constexpr const char* kWords[][2] = {
        {},
        {"an op that takes indices, such as gather, embedding or at: index ",
         "at least 0 and less than "},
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
