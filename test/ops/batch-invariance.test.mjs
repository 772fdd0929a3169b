import { onEachDevice, onGpu } from '../support/devices.mjs';
import { invariantAttention, invariantProducts, invariantRows } from '../support/invariance.mjs';

onEachDevice('under setBatchInvariant', (device) => {
  invariantRows(device);
  invariantAttention(device);
});

onGpu('under setBatchInvariant', invariantProducts);
