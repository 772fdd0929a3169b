import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT, runNode } from './process.mjs';

export const samplesIn = (page, language = 'js') =>
  Array.from(
    readFileSync(join(ROOT, 'docs', page), 'utf8').matchAll(/^```(\w*)\n(.*?)^```/gms),
  ).flatMap(([, named, code]) => (named === language ? [code] : []));

/** A sample that has an import starts a program, and the samples after it continue that. */
export function programsIn(page) {
  const programs = [];
  for (const sample of samplesIn(page))
    programs.push(/^import /m.test(sample) ? sample : (programs.pop() ?? '') + sample);
  return programs;
}

/** The output that a program shows in comments, beside a `console.log` or on the lines below it. */
export const shownIn = (program) =>
  Array.from(program.matchAll(/^console\.log\(.*\);\s((?:\/\/ .*\n)+)/gm)).flatMap(([, comments]) =>
    comments
      .trimEnd()
      .split('\n')
      .map((line) => line.slice('// '.length)),
  );

export function printedBy(program) {
  const { status, stdout, stderr } = runNode(['--input-type=module', '--eval', program]);
  assert.equal(status, 0, stderr);
  return stdout;
}
