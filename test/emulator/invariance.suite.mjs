import { invariantAttention } from '../support/invariance.mjs';

describe("under setBatchInvariant on the emulated 'cuda'", () => invariantAttention('cuda'));
