import { onEachDevice } from '../support/devices.mjs';
import { invariantAttention, invariantRows } from '../support/invariance.mjs';

onEachDevice('under setBatchInvariant', (device) => {
  invariantRows(device);
  invariantAttention(device);
});
