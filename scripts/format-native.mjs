// Runs clang-format 19 over native/. With --check it changes nothing, and fails on a difference.
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { join } from 'node:path';

const files = readdirSync('native', { recursive: true })
  .filter((name) => /\.(h|cc|cu|cuh)$/.test(name))
  .map((name) => join('native', name));
const mode = process.argv.includes('--check') ? ['--dry-run', '--Werror'] : ['-i'];
const { status, error } = spawnSync('clang-format', [...mode, ...files], { stdio: 'inherit' });
if (error) console.error(`clang-format 19 must be on the PATH: ${error.message}`);
process.exitCode = status ?? 1;
