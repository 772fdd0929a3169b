import assert from 'node:assert/strict';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import { attendToDocuments, drawDocuments, drawInputs } from '../../examples/documents.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { runNode } from '../support/process.mjs';

/** The same results with the scores stored, in float32. */
function plainly({ dOut, ...inputs }, ids) {
  const leaves = Object.values(inputs).map((x) =>
    Object.assign(x.to('float32').detach(), { requiresGrad: true }),
  );
  const [q, k, v, bias] = leaves;
  const positions = ft.arange(ids.shape[0], { device: ids.device });
  const visible = positions.unsqueeze(1).ge(positions).and(ids.unsqueeze(1).eq(ids));
  const scores = q
    .matmul(k.transpose(2, 3))
    .mul(q.shape[3] ** -0.5)
    .add(bias);
  const out = ft.where(visible, scores, -Infinity).softmax().matmul(v);
  return [out, ...ft.grad(out, leaves, { gradOutputs: dOut })];
}

onEachDevice('the documents example', (device) => {
  it('takes new ids on each of 100 calls with one graph, and gets every gradient right', () => {
    const sizes =
      device === 'cpu' ? { length: 300, heads: 2, dim: 16 } : { length: 2048, heads: 32, dim: 128 };
    ft.manualSeed(0);
    const inputs = drawInputs({ ...sizes, device });
    const step = ft.compile(attendToDocuments, { fullgraph: true, dynamic: true });
    const norm = (x) => x.detach().pow(2).sum().sqrt().item();
    for (let call = 0; call < 100; call++) {
      ft.scope(() => {
        const ids = drawDocuments(sizes.length, 8, device);
        const results = step(inputs, ids);
        plainly(inputs, ids).forEach((expected, i) => {
          const error = norm(expected.sub(results[i])) / norm(expected);
          assert.ok(error < 1e-3, `call ${call}: result ${i} has a relative error of ${error}`);
        });
      });
    }
    assert.deepEqual(step.stats, { calls: 100, traces: 1, compiles: 1 });
  });
});

describe('examples/documents.mjs', () => {
  it('runs, and writes a Chrome trace that shows each mask being built', () => {
    const folder = mkdtempSync(join(tmpdir(), 'flashtrace-'));
    try {
      const file = join(folder, 'trace.json');
      const { status, stdout, stderr } = runNode(['examples/documents.mjs', file]);
      assert.equal(status, 0, stderr);
      assert.match(stdout, /calls: 100, traces: 1, compiles: 1/);
      const { traceEvents } = JSON.parse(readFileSync(file, 'utf8'));
      for (const op of ['documents', 'attentionBlocks', 'attentionForward', 'attentionBackward'])
        assert.ok(traceEvents.filter(({ name }) => name === op).length >= 99, op);
    } finally {
      rmSync(folder, { recursive: true });
    }
  });
});
