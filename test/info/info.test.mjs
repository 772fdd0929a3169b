import assert from 'node:assert/strict';
import { existsSync, readFileSync, realpathSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { fails, MAIN, succeeds } from '../cli/support.mjs';
import { NO_GPU, onEachDevice, onGpu } from '../support/devices.mjs';
import { ROOT, runNode } from '../support/process.mjs';

const named = (list, wanted) => list.find(({ name }) => name === wanted);
const backendIn = (env, name) =>
  named(JSON.parse(succeeds(['info', '--json'], { env })).backends, name);

onEachDevice('info', (device) => {
  it('lists the device, and the attention paths that it runs', () => {
    const backend = named(ft.info().backends, device.split(':')[0]);
    assert.deepEqual(
      [backend.available, backend.devices[0]],
      [true, { device, ...ft.deviceInfo(device) }],
    );
    const running = backend.attentionPaths.filter(({ devices }) => devices.includes(device));
    assert.deepEqual(
      running.map(({ name }) => name),
      ft.attentionPaths(device),
    );
  });
});

onGpu('info', (device) => {
  const backend = device.split(':')[0];

  it('says where the driver and each library are', () => {
    for (const { name, available, path } of named(ft.info().backends, backend).libraries)
      assert.ok(available ? existsSync(path) : /^[NR]CCL$/.test(name), name);
  });

  it('names the fix for a missing matrix library, and attention still runs', () => {
    const env = { FLASHTRACE_CUBLASLT: '/nonexistent', FLASHTRACE_ROCBLAS: '/nonexistent' };
    const { libraries, attentionPaths } = backendIn(env, backend);
    assert.match(libraries[1].reason, /could not be loaded.*install/);
    assert.ok(attentionPaths.some(({ available }) => available));
  });
});

describe('flashtrace info', () => {
  it('prints as JSON what ft.info() gives, with a reason for all that is not available', () => {
    const info = ft.info();
    assert.deepEqual(JSON.parse(succeeds(['info', '--json'])), info);
    assert.equal(
      info.versions.flashtrace,
      JSON.parse(readFileSync(join(ROOT, 'package.json'))).version,
    );
    for (const { name, available, reason } of info.backends.flatMap((b) => [
      b,
      ...b.libraries,
      ...b.attentionPaths,
    ]))
      assert.equal(available, !reason, name);
  });

  it('says why there is no GPU, and that HIP has not run on AMD hardware', () => {
    const report = succeeds(['info'], { env: NO_GPU });
    assert.match(report, /^flashtrace \d.*Node \d[^]*^ +attention +cpu: runs on cpu$/m);
    assert.match(report, /^cuda +not available: \w[^]*sm90: not available: no cuda device works$/m);
    assert.match(report, /^hip [^]*The HIP backend has not run on AMD hardware\./m);
  });

  it('finds NVRTC where a variable says, or names that variable', function () {
    const file = process.env.FLASHTRACE_NVRTC;
    const nvrtc = (FLASHTRACE_NVRTC) =>
      named(backendIn({ FLASHTRACE_NVRTC }, 'cuda').libraries, 'NVRTC');
    const found = file && nvrtc(file);
    if (!found) this.skip();
    assert.deepEqual([found.available, found.path], [true, realpathSync(file)]);
    assert.match(nvrtc('/nonexistent').reason, /FLASHTRACE_NVRTC/);
  });

  it('exits with 1 when the CPU backend does not work', () => {
    const { status, stdout } = runNode([MAIN, 'info'], { env: { FLASHTRACE_SIMD: 'none' } });
    assert.equal(status, 1);
    assert.match(stdout, /^cpu +not available: .*FLASHTRACE_SIMD/m);
  });

  it('has help, and exits with 2 on what it does not take', () => {
    assert.match(succeeds(['--help']), /^ +train [^]*^ +info /m);
    assert.match(succeeds(['info', '--help']), /^Usage: flashtrace info/);
    for (const extra of ['--yaml', 'cuda']) fails(['info', extra], 2, /See flashtrace info --help/);
  });
});
