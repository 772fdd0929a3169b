// Fresh memory holds NaN in every test, so an element that a kernel leaves unwritten shows.
process.env.FLASHTRACE_DEBUG_MEMORY ??= 'poison';
