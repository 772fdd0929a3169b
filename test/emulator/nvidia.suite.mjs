import * as ft from 'flashtrace';
import { decodesManyHeads } from '../support/decoding.mjs';
import { float8Caches } from '../support/float8-cache.mjs';
import { describeSmallMatrix } from './matrix.mjs';

describeSmallMatrix('cuda');
describe("a float8 cache on the emulated 'cuda'", () => {
  before(() => ft.setAttentionPath('portable'));
  after(() => ft.setAttentionPath('auto'));
  float8Caches('cuda');
});
describe("decoding on the emulated 'cuda'", () => {
  beforeEach(() => ft.setAttentionPath('portable'));
  after(() => ft.setAttentionPath('auto'));
  decodesManyHeads('cuda', 4, ['portable']);
});
