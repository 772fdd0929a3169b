import { groupedProducts } from '../support/grouped.mjs';

for (const device of ['cuda', 'hip'])
  describe(`a grouped product on the emulated '${device}'`, () => groupedProducts(device, false));
