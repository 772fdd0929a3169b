import assert from 'node:assert/strict';
import { cpSync, existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { ROOT } from './process.mjs';

/** A path among the small models that test/fixtures/make-models.py wrote. */
export const fixture = (...names) => join(ROOT, 'test', 'fixtures', 'models', ...names);

export const MODEL_NAMES = readdirSync(fixture()).filter((name) =>
  existsSync(fixture(name, 'config.json')),
);

export const readJson = (...path) => JSON.parse(readFileSync(join(...path), 'utf8'));

/** An undefined value removes its key. */
export function editJson(path, changes) {
  writeFileSync(path, JSON.stringify({ ...readJson(path), ...changes }));
}

/** Copies a model and the tokenizer into `folder`, with changes to its config.json. */
export function copyModel(name, folder, changes = {}) {
  for (const part of [name, 'tokenizer']) cpSync(fixture(part), folder, { recursive: true });
  editJson(join(folder, 'config.json'), changes);
  return folder;
}

export const expectedOf = (name, device) =>
  ft.load(fixture(name, 'expected.safetensors'), { device });

export const idsOf = (rows, device) => ft.tensor(rows, { dtype: 'int32', device });

/** Each value is within `tolerance`, as a share of the largest expected one or of 1. */
export function assertNear(actual, expected, tolerance = 1e-4, label = '') {
  const [got, wanted] = [actual, expected].map((values) =>
    Array.from(values.dataSync?.() ?? values),
  );
  assert.equal(got.length, wanted.length, label);
  const bound = tolerance * wanted.reduce((most, value) => Math.max(most, Math.abs(value)), 1);
  const wrong = got.findIndex((value, i) => !(Math.abs(value - wanted[i]) <= bound));
  assert.equal(wrong, -1, `${label} value ${wrong} is ${got[wrong]}, and not ${wanted[wrong]}`);
}
