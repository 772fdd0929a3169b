#pragma once

#include "binding/launch.h"

namespace ft {

// Checks the mods against the rest of the problem, and adds them to it.
void decode_mods(const args::Mods& given, AttentionProblem& problem, bool backward);

}  // namespace ft
