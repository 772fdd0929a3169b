// The one place where tests reach below the public names.
import { createRequire } from 'node:module';

const { canonical, runtimeOf } = createRequire(import.meta.url)('../../dist/backend/device.js');

export const addonOf = (device) => runtimeOf(canonical(device)).addon;

/**
 * The names of the N-API calls that `fn` makes on a device's addon, in order. `holdWeakly` is left out,
 * since it asks the garbage collector and no device.
 */
export function addonCalls(device, fn) {
  const addon = addonOf(device);
  const originals = { ...addon };
  const calls = [];
  for (const [name, member] of Object.entries(originals)) {
    if (typeof member === 'function' && name !== 'holdWeakly')
      addon[name] = (...args) => (calls.push(name), member(...args));
  }
  try {
    fn();
  } finally {
    Object.assign(addon, originals);
  }
  return calls;
}
