import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import ts from 'typescript';
import { bodySourcesOf, everyStepSources } from '../support/bodies.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { modulesOf, planOf, withCompiler } from '../support/fusion.mjs';
import { assertSame } from '../support/numbers.mjs';
import { ROOT } from '../support/process.mjs';
import { printedBy } from '../support/samples.mjs';
import { sampler } from '../support/tensors.mjs';

const chain = (x) =>
  ft
    .elu(ft.softplus(x.mul(2)).sub(1))
    .nanToNum()
    .log1p();

describe("an op's body", () => {
  it('has one source for all sizes, strides and numbers', () => {
    const sources = bodySourcesOf(() => {
      ft.zeros([2, 5, 7]).flip(1);
      ft.zeros([9, 9, 1]).transpose(0, 1).flip(1);
      for (const beta of [3, 0.3]) ft.softplus(ft.zeros([4, 5]), { beta });
    });
    assert.equal(sources.length, 2);
  });

  it('is all that the op in CONTRIBUTING.md needs', () => {
    const page = readFileSync(join(ROOT, 'CONTRIBUTING.md'), 'utf8');
    const sample = ts.transpile(/```ts\n(.*?)```/s.exec(page)[1], { target: 'es2022' });
    const printed = printedBy(`
      import * as ft from 'flashtrace';
      import { axis } from './dist/core/shape.js';
      import { load } from './dist/ir/trace.js';
      import { registerBody } from './dist/ops/shared/bodies.js';
      ${sample}
      const args = { x: ft.tensor([1, 2, 3]), dim: -1, by: 1 };
      ft.opcheck(shift, args);
      console.log(shift(args).toArray());`);
    assert.equal(printed, '[ 0, 1, 2 ]\n');
  });

  it('fuses where it is pointwise', () => {
    const { names } = planOf(() => ft.compile(chain)(ft.ones([4, 8])));
    assert.deepEqual(names, ['mul+softplus+sub+elu+nanToNum+log1p']);
  });
});

onEachDevice('pointwise bodies', (device) => {
  it("have eager mode's bits when they are compiled", () => {
    const x = sampler(device)([33, 40], { dtype: 'bfloat16', layout: 'transposed' });
    assertSame(ft.compile(chain)(x), chain(x));
  });
});

withCompiler('NVRTC', () => {
  it('compiles every kind of step, and a fused chain of bodies', () => {
    const sources = [
      ...everyStepSources(),
      ...planOf(() => ft.compile(chain)(ft.ones([4, 8]))).sources,
    ];
    assert.equal(sources.length, 4);
    for (const { image } of modulesOf(sources, { backend: 'cuda', architecture: 'sm_90' }))
      assert.ok(image.length > 0);
  });
});
