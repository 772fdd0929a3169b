// Native resources that JavaScript holds by number.
//
// Finalizers wait for the event loop, which a training loop may never reach. So these have none:
// each has a weak reference to its JavaScript owner, and the heap has them swept when it wants
// room.
#pragma once

#include <optional>
#include <unordered_map>

#include "binding/values.h"
#include "common/device.h"
#include "common/error.h"

namespace ft {

template <class Resource>
class Owned {
 public:
  double add(Napi::Object owner, const Device& device, Resource resource) {
    entries_.emplace(next_id_, Entry{std::move(resource), &device, Napi::Weak(owner)});
    return next_id_++;
  }

  std::optional<Resource> remove(double id) {
    auto entry = entries_.extract(id);
    return entry ? std::optional(std::move(entry.mapped().resource)) : std::nullopt;
  }

  // A copy, which stays whole whatever is collected meanwhile.
  Resource get(double id, const Device& device) const {
    const auto found = entries_.find(id);
    require(found != entries_.end() && found->second.device == &device,
            "a live handle of this device");
    return found->second.resource;
  }

  // Drops those whose owner has been collected.
  void sweep(Napi::Env env) {
    // Looking at an owner makes a handle, which must be gone before the next collection.
    Napi::HandleScope handles(env);
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second.owner.Value().IsEmpty() ? entries_.erase(entry) : std::next(entry);
    }
  }

 private:
  struct Entry {
    Resource resource;
    const Device* device;
    Napi::ObjectReference owner;
  };

  // Consecutive numbers spread well as they are, and std::hash would mix a double's every byte.
  struct Hash {
    size_t operator()(double id) const { return id > 0 && id < 0x1p53 ? size_t(id) : 0; }
  };

  std::unordered_map<double, Entry, Hash> entries_;
  double next_id_ = 1;  // Never reused, so a stale number finds nothing.
};

}  // namespace ft
