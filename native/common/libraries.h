// The vendor's libraries, opened without a device so that `info` can report on them. Each addon
// defines both, and they throw MISSING_LIBRARY where the library is absent.
#pragma once

namespace ft {

void open_products_library();
void open_collectives_library();

}  // namespace ft
