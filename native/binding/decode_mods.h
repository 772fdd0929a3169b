#pragma once

#include "binding/launch.h"

namespace ft {

// Reads what ends a launch that has mods, and checks it against the rest of the problem.
void decode_mods(Arguments& arguments, AttentionProblem& problem, bool backward);

}  // namespace ft
