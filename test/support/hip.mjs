// For the tests that need the HIP addon and ROCm's compilers, and no GPU.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { existsSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { addonFor } from '../../dist/backend/addon.js';

/** The hipRTC that CI has is of ROCm 6.3, which does not know gfx950. */
export const RTC_CHIPS = ['gfx90a', 'gfx942'];
export const CHIPS = [...RTC_CHIPS, 'gfx950'];

function isThere() {
  try {
    return Boolean(addonFor('hip').compilerVersion());
  } catch (error) {
    if (process.env.FLASHTRACE_REQUIRE_HIP) throw error;
    return false;
  }
}

export const withHip = (...args) => (isThere() ? describe : describe.skip)(...args);

function llvm(tool, ...args) {
  const rocm = process.env.ROCM_PATH ?? '/opt/rocm';
  const file = ['llvm/bin', 'bin'].map((folder) => join(rocm, folder, tool)).find(existsSync);
  return execFileSync(file ?? tool, args, { encoding: 'utf8', maxBuffer: 1 << 30 });
}

/** A linked library's code objects for one chip: each source file has a bundle of its own. */
export function codeObjectsIn(library, chip) {
  const MAGIC = '__CLANG_OFFLOAD_BUNDLE__';
  const objects = [];
  for (let start = -1; (start = library.indexOf(MAGIC, start + 1)) >= 0;) {
    let at = start + MAGIC.length;
    const next = () => Number(library.readBigUInt64LE((at += 8) - 8));
    for (let entries = next(); entries > 0; entries--) {
      const [offset, bytes, nameBytes] = [next(), next(), next()];
      if (library.toString('latin1', at, (at += nameBytes)).endsWith(chip))
        objects.push(library.subarray(start + offset, start + offset + bytes));
    }
  }
  return objects;
}

/** What a code object says of each of its kernels, and which MFMA instructions each has. */
export function kernelsIn(object) {
  const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
  try {
    const file = join(folder, 'code');
    writeFileSync(file, object);
    const notes = llvm('llvm-readelf', '--notes', file);
    const functions = llvm('llvm-objdump', '-d', '--no-show-raw-insn', file).split(/^\w+ </m);
    return notes
      .split(/^ {2}- (?=\.agpr_count)/m)
      .slice(1)
      .map((entry) => {
        const field = (key) => new RegExp(`^ {4}\\.${key}: +(\\S+)`, 'm').exec(entry)[1];
        const name = field('name');
        const code = functions.find((text) => text.startsWith(`${name}>`));
        return {
          name,
          chip: /^amdhsa\.target: .*--(\w+)/m.exec(notes)[1],
          lanes: Number(field('wavefront_size')),
          spills: Number(field('vgpr_spill_count')),
          scratchBytes: Number(field('private_segment_fixed_size')),
          staticLdsBytes: Number(field('group_segment_fixed_size')),
          mfma: [...new Set(code.match(/(?<=v_mfma_f32_)\w+/g))],
        };
      });
  } finally {
    rmSync(folder, { recursive: true });
  }
}

const MFMA = {
  gfx90a: { float32: '16x16x4f32', float16: '16x16x16f16', bfloat16: '16x16x16bf16_1k' },
  gfx942: { float32: '16x16x4_f32', float16: '16x16x16_f16', bfloat16: '16x16x16_bf16' },
  gfx950: { float32: '16x16x4_f32', float16: '16x16x16_f16', bfloat16: '16x16x16_bf16' },
};

/**
 * A static_assert holds each kernel's dynamic LDS to 64 KB, so with no static LDS beside it the
 * kernel fits.
 */
export function assertSoundAttention(kernel, chip, dtype) {
  const sound = { chip, lanes: 64, spills: 0, staticLdsBytes: 0, mfma: [MFMA[chip][dtype]] };
  assert.deepEqual(kernel, { ...kernel, ...sound });
}
