import * as ft from 'flashtrace';

/** The GPU, where one works. */
export const gpu = ft.bestDevice() === 'cpu' ? undefined : ft.bestDevice();

if (process.env.FLASHTRACE_REQUIRE_GPU && !gpu)
  throw new Error('FLASHTRACE_REQUIRE_GPU is set, and no GPU works');

/** A suite that needs a GPU, reported as skipped without one. Touch the device only inside its tests. */
export function onGpu(title, suite) {
  (gpu ? describe : describe.skip)(`${title} [gpu]`, () => suite(gpu ?? 'cuda:0'));
}

export function onEachDevice(title, suite) {
  describe(`${title} [cpu]`, () => suite('cpu'));
  onGpu(title, suite);
}
