import { onEachDevice } from '../support/devices.mjs';
import { CASES, verify } from '../support/pytorch-ops.mjs';

onEachDevice("ops against PyTorch's values and gradients", (device) => {
  for (const name of new Set(CASES.map((entry) => entry.name))) {
    it(name, () => {
      const entries = CASES.filter((entry) => entry.name === name);
      for (const entry of entries) {
        verify(entry, device);
        verify(entry, device, { strided: true });
      }
      // A GPU compiles kernels for each dtype and each graph, so there one case has to do.
      for (const entry of device === 'cpu' ? entries : entries.slice(0, 1)) {
        verify(entry, device, { dtype: 'bfloat16' });
        verify(entry, device, { dtype: 'float16', compiled: true });
      }
    });
  }
});
