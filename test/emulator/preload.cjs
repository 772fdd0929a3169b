// Makes 'hip' and 'cuda' the emulated devices, in this process and in all that it starts.
const { join } = require('node:path');
const { GPU_ADDON_FILES, ROOT } = require('../../dist/backend/addon.js');

const built = (...path) => join(ROOT, 'build-emulator', ...path);
const library = built('amd', 'libemulated-amd.so');

GPU_ADDON_FILES.hip = built('amd', process.env.EMULATOR_PLANT_FAULT ? 'faulty.node' : 'addon.node');
GPU_ADDON_FILES.cuda = built('nvidia', 'addon.node');
process.env.FLASHTRACE_HIPRTC ??= library;
process.env.FLASHTRACE_ROCBLAS ??= library;
process.env.FLASHTRACE_CACHE_DIR ??= built('amd', 'kernels');
