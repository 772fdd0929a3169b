// Running commands, and skipping those whose sources have not changed.
import { spawnSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  writeFileSync,
} from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';

export const ROOT = fileURLToPath(new URL('../..', import.meta.url));
export const JOBS = String(availableParallelism());

/** A failure that its message explains, so it is shown with no stack. `log` is what led to it. */
export class BuildError extends Error {
  constructor(message, log = '') {
    super(message);
    this.log = log;
  }

  /** One line, with the log's first error. */
  summary() {
    const [first] =
      /^.*(?:\berror\b:|CMake Error.*\n|\bERR! OMG|\bENOENT\b).*/m.exec(this.log) ?? [];
    const message = this.message.replace(/\.$/, '');
    return first ? `${message} (${first.trim().replace(/\s+/g, ' ')})` : message;
  }

  toString() {
    return `${this.log}\n${this.message}`.trim();
  }
}

/** Runs a script's work in the package's folder. */
export function main(work) {
  process.chdir(ROOT);
  try {
    work();
  } catch (error) {
    if (!(error instanceof BuildError)) throw error;
    console.error(String(error));
    process.exitCode = 1;
  }
}

/** Returns what the command printed, and shows it only if the command fails. `env` adds to this process's. */
export function run(command, args, remedy = 'Mend the errors above.', { cwd, env } = {}) {
  const { status, error, stdout, stderr } = spawnSync(command, args, {
    cwd,
    env: { ...process.env, ...env },
    encoding: 'utf8',
    maxBuffer: 1 << 28,
  });
  const log = error ? error.message : stdout + stderr;
  if (status !== 0) throw new BuildError(`${command} failed. ${remedy}`, log);
  return { stdout, log };
}

export function answers(command, ...args) {
  return spawnSync(command, args).status === 0;
}

function fingerprint(paths) {
  const hash = createHash('sha256');
  for (const path of paths) {
    const files = statSync(path).isDirectory()
      ? readdirSync(path, { recursive: true }).map((name) => join(path, name))
      : [path];
    for (const file of files.sort())
      if (statSync(file).isFile()) hash.update(file).update(readFileSync(file));
  }
  return hash.digest('hex');
}

/** Calls `make` unless the stamp in `folder` says that it last succeeded on these very sources. */
export function step(title, folder, sources, make, setting = '') {
  const stamp = join(folder, '.stamp');
  const current = fingerprint(sources) + setting;
  if (existsSync(stamp) && readFileSync(stamp, 'utf8') === current) return;
  console.error(`${title}…`);
  rmSync(stamp, { force: true });
  make(setting);
  mkdirSync(folder, { recursive: true });
  writeFileSync(stamp, current);
}
