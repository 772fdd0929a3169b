// What flashtrace writes at run time, through hipRTC for both chips.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { sourcesOf } from '../../dist/attention/mods/kernels.js';
import { CLASSIFIER, select } from '../../dist/attention/mods/selection.js';
import { moddedProblem } from '../../dist/attention/mods/problem.js';
import { compileKernel } from '../../dist/custom/signature.js';
import { FLOATS } from '../../selftest/problems.mjs';
import { everyStepSources } from '../support/bodies.mjs';
import { assertFails } from '../support/errors.mjs';
import { everyPrimitiveSources, modulesOf, planOf } from '../support/fusion.mjs';
import { assertSoundAttention, kernelsIn, RTC_CHIPS, withHip } from '../support/hip.mjs';
import { lossStep, roundingStep } from '../support/roundings.mjs';

function problemOf(dtype, queries, dim) {
  const k = ft.zeros([1, 300, 2, dim], { dtype });
  const table = ft.zeros([2, 300], { requiresGrad: true });
  const ids = ft.zeros([300], { dtype: 'int32' });
  const mods = {
    scoreMod: (score, b, h, i, j) => score.tanh().add(table.at(h, i.sub(j).abs())),
    maskMod: (b, h, i, j) => ids.at(i).eq(ids.at(j)),
  };
  const tensors = { q: k.narrow(1, 0, queries), k, v: k };
  return { ...moddedProblem(tensors, mods), path: 'portable-mfma' };
}

for (const architecture of RTC_CHIPS) {
  withHip(`hipRTC, for ${architecture},`, () => {
    const target = { backend: 'hip', architecture };
    const kernelsOf = (sources) =>
      modulesOf(sources, target).flatMap(({ image }) => kernelsIn(image));

    FLOATS.forEach((dtype, i) => {
      const dim = 64 << i;
      it(`compiles mods in ${dtype} at head dim ${dim}: forward, backward and decoding`, () => {
        const [forward, backward, decoding] = [40, 40, 1].map((n) => problemOf(dtype, n, dim));
        const sources = [forward, backward, decoding].flatMap((problem) =>
          sourcesOf(select(problem, problem === backward), problem),
        );
        const kernels = kernelsOf(sources);
        assert.equal(new Set(sources.map(({ text }) => text)).size, 3);
        assert.equal(kernels.length, 3);
        for (const kernel of kernels) assertSoundAttention(kernel, architecture, dtype);
      });
    });

    it('compiles the kernel that builds a block mask', () => {
      const { maskMod, maskTensors } = problemOf('float32', 40, 8);
      const [{ name, chip }] = kernelsOf(sourcesOf(CLASSIFIER, { maskMod, maskTensors }));
      assert.deepEqual([name, chip], ['modded', architecture]);
    });

    it('compiles fused chains, over short rows and long ones', () => {
      assert.deepEqual(
        kernelsOf(everyPrimitiveSources()).map(({ name, chip, spills }) => [name, chip, spills]),
        ['dense', 'strided', 'dense', 'strided'].map((name) => [name, architecture, 0]),
      );
    });

    it('compiles the kernels that round to float8', () => {
      const steps = [roundingStep('a SwiGLU', [256, 256], 'cpu'), lossStep([256, 256], 'cpu')];
      const kernels = kernelsOf(steps.flatMap((step) => planOf(ft.compile(step)).sources));
      assert.ok(kernels.filter(({ name }) => name === 'blocks').length >= 3);
    });

    it("compiles every kind of step of an op's body", () => {
      assert.deepEqual(
        kernelsOf(everyStepSources()).map(({ name, chip, spills }) => [name, chip, spills]),
        new Array(3).fill(['body', architecture, 0]),
      );
    });

    it("compiles a user's kernel, and finds its symbol and parameters", () => {
      const compile = (source) => compileKernel('op', { source, entry: 'run' }, target);
      const { symbol, parameters } = compile(`__global__ void runs() {}
        __global__ void run(const half* x, bfloat16* out, int64_t i) { out[i] = x[i] * 2.f; }`);
      assert.match(symbol, /^_Z3run/);
      assert.deepEqual(
        parameters.map(({ kind, dtype }) => dtype ?? kind),
        ['float16', 'bfloat16', 'int64'],
      );
      assert.equal(compile('extern "C" __global__ void run() {}').symbol, 'run');
      assertFails(() => compile('\n__global__ void run() { no(); }'), 'BAD_SOURCE', /op\.cu:2:/);
      assertFails(() => compile('__device__ void run() {}'), 'BAD_SOURCE', /__global__ function/);
    });
  });
}
