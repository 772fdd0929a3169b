import { bundles } from '../support/bundles.mjs';

describe("a run of small kernels on the emulated 'hip'", () => bundles('hip'));
