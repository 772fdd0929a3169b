import { readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import * as ft from 'flashtrace';

/** What test/fixtures/make.py wrote. Each tensor in it is `{ shape, values }`. */
export function fixture(name) {
  return JSON.parse(readFileSync(new URL(`../fixtures/${name}.json`, import.meta.url), 'utf8'));
}

export const unpack = ({ shape, values }, options) => ft.tensor(values, { shape, ...options });

export const fixturePath = (name) => fileURLToPath(new URL(`../fixtures/${name}`, import.meta.url));
