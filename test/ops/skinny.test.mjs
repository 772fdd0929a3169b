import { onGpu } from '../support/devices.mjs';
import { skinnyProducts } from '../support/skinny.mjs';

onGpu('a skinny product', skinnyProducts);
