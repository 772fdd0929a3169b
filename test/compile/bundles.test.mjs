import { bundles } from '../support/bundles.mjs';
import { onGpu } from '../support/devices.mjs';

onGpu('a run of small kernels', bundles);
