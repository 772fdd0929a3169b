import { skinnyProducts } from '../support/skinny.mjs';

describe("a skinny product on the emulated 'cuda'", () => skinnyProducts('cuda'));
