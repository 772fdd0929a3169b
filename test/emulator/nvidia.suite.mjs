import * as ft from 'flashtrace';
import { float8Caches } from '../support/float8-cache.mjs';
import { describeSmallMatrix } from './matrix.mjs';

describeSmallMatrix('cuda');
describe("a float8 cache on the emulated 'cuda'", () => {
  before(() => ft.setAttentionPath('portable'));
  after(() => ft.setAttentionPath('auto'));
  float8Caches('cuda');
});
