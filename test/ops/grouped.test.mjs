import { onEachDevice } from '../support/devices.mjs';
import { groupedProducts } from '../support/grouped.mjs';

onEachDevice('a grouped product', (device) => groupedProducts(device, device !== 'cpu'));
