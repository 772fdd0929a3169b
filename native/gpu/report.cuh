#pragma once

#include "common/fault.h"

namespace ft::gpu {

// One store, so that the record is whole whichever thread writes last.
FT_DEVICE void report(Fault* record, Fault fault) {
  *reinterpret_cast<uint4*>(record) = bit_cast<uint4>(fault);
}

// For the kinds that have no value, or for none.
FT_DEVICE void report(Fault* record, Fault::Kind kind) {
  if (kind != Fault::None) report(record, {kind, 0, 0});
}

}  // namespace ft::gpu
