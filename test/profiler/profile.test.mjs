import assert from 'node:assert/strict';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { onEachDevice } from '../support/devices.mjs';
import { assertFails } from '../support/errors.mjs';
import { sum } from '../support/numbers.mjs';

const callsOf = (rows) => Object.fromEntries(rows.map(({ name, calls }) => [name, calls]));

function traceEventsOf(profile) {
  const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
  try {
    profile.exportChromeTrace(join(folder, 'trace.json'));
    return JSON.parse(readFileSync(join(folder, 'trace.json'), 'utf8')).traceEvents;
  } finally {
    rmSync(folder, { recursive: true });
  }
}

onEachDevice('a profile', (device) => {
  const size = device === 'cpu' ? 512 : 4096;
  const ODD_NAME = '"</script>\n\u001b[31m\\';

  function profiled() {
    const [large, small] = [[size, size], [2]].map((shape) => ft.ones(shape, { device }));
    const work = () =>
      ft.recordFunction('outer', () => {
        large.matmul(large);
        ft.recordFunction(ODD_NAME, () => small.exp().view([2, 1]).exp());
        return small.exp();
      });
    work();
    return ft.profile(work);
  }

  it('counts and times each op that launches, and each range', () => {
    const profile = profiled();
    const rows = profile.rows();
    assert.deepEqual(callsOf(rows), { matmul: 1, exp: 3, outer: 1, [ODD_NAME]: 1 });
    const [matmul, exp, outer, inner] = rows;
    assert.deepEqual([matmul.name, matmul.device], ['matmul', profile.result.device]);
    assert.ok(matmul.deviceMs > exp.deviceMs && matmul.deviceMs < profile.wallMs);
    assert.ok(Math.abs(matmul.share + exp.share - 1) < 1e-9);
    assert.ok(Math.abs(outer.deviceMs - matmul.deviceMs - exp.deviceMs) < 1e-9);
    assert.ok(inner.deviceMs > 0 && inner.deviceMs < exp.deviceMs);
    assert.ok(outer.hostMs > matmul.hostMs + inner.hostMs);
    for (const { waitMs, deviceMs } of rows) assert.ok(waitMs >= 0 && waitMs <= deviceMs);
  });

  it('sorts, limits and groups by shape', () => {
    const profile = profiled();
    const ops = (options) => profile.rows(options).filter(({ kind }) => kind === 'op');
    assert.deepEqual(callsOf(ops({ sortBy: 'calls', limit: 1 })), { exp: 3 });
    assert.deepEqual(
      ops({ sortBy: 'name', groupByShape: true }).map(({ inputs, calls }) => [...inputs, calls]),
      [
        ['float32[2]', 2],
        ['float32[2, 1]', 1],
        [`float32[${size}, ${size}]`, `float32[${size}, ${size}]`, 1],
      ],
    );
  });

  it('prints a line for each row, whatever its name holds', () => {
    const lines = profiled().table().split('\n');
    assert.equal(lines.length, 6);
    assert.match(lines[0], /^name +device +calls +host ms +device ms .*share$/);
    assert.match(lines[1], /^matmul +\S+ +1 +\d+\.\d{3} +\d+\.\d{3} .*%$/);
    assert.ok(lines[4].startsWith('["</script>\\x0a\\x1b[31m\\]'));
    assert.match(lines[5], /^ops: 4, device: [\d.]+ ms, wall: [\d.]+ ms$/);
  });

  it('exports a host track and a device track, in which ranges nest', () => {
    const profile = profiled();
    const events = traceEventsOf(profile);
    const tracks = events.filter(({ name }) => name === 'thread_name');
    assert.deepEqual(
      tracks.map(({ args }) => args.name),
      ['host', profile.result.device],
    );
    for (const { tid } of tracks) {
      const slices = events.filter((event) => event.ph === 'X' && event.tid === tid);
      const endOf = ({ ts, dur }) => Math.round(ts * 1e3) + Math.round(dur * 1e3);
      const within = (outer) =>
        slices
          .filter(
            (slice) => slice !== outer && slice.ts >= outer.ts && endOf(slice) <= endOf(outer),
          )
          .map(({ name }) => name);
      assert.deepEqual(within(slices[0]), [ODD_NAME, 'matmul', 'exp', 'exp', 'exp']);
      assert.deepEqual(within(slices[1]), ['exp', 'exp']);
    }
    const onDevice = events.filter(({ cat, tid }) => cat === 'op' && tid === tracks[1].tid);
    const total = profile.rows().find(({ name }) => name === 'outer').deviceMs;
    assert.ok(Math.abs(sum(onDevice.map(({ dur }) => dur)) / 1e3 - total) < 1e-4);
  });

  it('sees the backward pass', () => {
    const x = ft.ones([2, 4], { device, requiresGrad: true });
    const rows = ft.profile(() => ft.layerNorm(x).sum().backward()).rows();
    assert.equal(callsOf(rows).normBackward, 1);
  });
});

describe('profile', () => {
  it('of nothing has no rows', () => {
    const profile = ft.profile(() => 7);
    assert.deepEqual([profile.result, profile.rows()], [7, []]);
    assert.match(profile.table(), /^ops: 0, /);
  });

  it('ends when its function throws, and closes a range that does', () => {
    const fail = () => ft.recordFunction('failing', () => ft.ones([2]).view([3]));
    assertFails(() => ft.profile(fail), 'SHAPE_MISMATCH');
    const rows = ft.profile(() => (assert.throws(fail), ft.arange(2))).rows();
    assert.deepEqual(callsOf(rows), { full: 1, arange: 1, failing: 1 });
    assert.equal(rows[2].deviceMs, rows.find(({ name }) => name === 'full').deviceMs);
  });

  it('refuses what it cannot do', () => {
    const profile = ft.profile(() => {});
    assertFails(() => ft.profile(async () => {}), 'INVALID_ARGUMENT', /synchronous/);
    assertFails(() => ft.profile(() => ft.profile(() => {})), 'INVALID_ARGUMENT', /inside profile/);
    assertFails(
      ft.compile(() => ft.profile(() => {}), { fullgraph: true }),
      'GRAPH_BREAK',
      /^profile at/,
    );
    assertFails(() => profile.table({ sortBy: 'size' }), 'INVALID_ARGUMENT', /sortBy must be/);
    assertFails(() => profile.exportChromeTrace(1), 'INVALID_ARGUMENT', /path must be a string/);
    assertFails(() => profile.exportChromeTrace(tmpdir()), 'BAD_FILE', /cannot write/);
  });
});

describe('recordFunction', () => {
  it('only calls its function where there is no profile', () => {
    assert.equal(
      ft.recordFunction('name', () => 3),
      3,
    );
    assertFails(() => ft.recordFunction(() => 3), 'INVALID_ARGUMENT', /name must be a string/);
    assertFails(() => ft.recordFunction('name', async () => 3), 'INVALID_ARGUMENT', /synchronous/);
  });

  it("is no graph break, and inside a compiled function covers only the host's time", () => {
    const step = ft.compile((x) => ft.recordFunction('body', () => x.neg()), { fullgraph: true });
    const x = ft.ones([2]);
    const profile = ft.profile(() => step(step(step(x))));
    assert.deepEqual(profile.result.toArray(), [-1, -1]);
    assert.equal(callsOf(profile.rows()).body, 3);
  });
});
