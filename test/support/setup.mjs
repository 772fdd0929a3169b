import { fileURLToPath } from 'node:url';

// Fresh memory holds NaN in every test, so an element that a kernel leaves unwritten shows.
process.env.FLASHTRACE_DEBUG_MEMORY ??= 'poison';

// Test kernels stay out of the user's own cache.
process.env.FLASHTRACE_CACHE_DIR ??= fileURLToPath(new URL('../../build/kernels', import.meta.url));
