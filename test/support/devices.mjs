import * as ft from 'flashtrace';

/** The GPU, where one works. */
export const gpu = ft.bestDevice() === 'cpu' ? undefined : ft.bestDevice();

/** The environment of a process that sees no GPU. */
export const NO_GPU = {
  CUDA_VISIBLE_DEVICES: '',
  HIP_VISIBLE_DEVICES: '',
  ROCR_VISIBLE_DEVICES: '',
};

if (process.env.FLASHTRACE_REQUIRE_GPU && !gpu)
  throw new Error('FLASHTRACE_REQUIRE_GPU is set, and no GPU works');

/** A suite that needs a GPU, reported as skipped without one. Touch the device only inside its tests. */
export function onGpu(title, suite) {
  (gpu ? describe : describe.skip)(`${title} [gpu]`, () => suite(gpu ?? 'cuda:0'));
}

/** The same for a suite that needs Hopper. */
export function onHopper(title, suite) {
  const isHopper = gpu && ft.deviceInfo(gpu).architecture === 'sm_90';
  (isHopper ? describe : describe.skip)(`${title} [gpu]`, () => suite(gpu));
}

export function onEachDevice(title, suite) {
  describe(`${title} [cpu]`, () => suite('cpu'));
  onGpu(title, suite);
}
