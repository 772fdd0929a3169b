// Runs an attention problem on each path, and holds it to the reference.
import assert from 'node:assert/strict';
import * as ft from 'flashtrace';
import { tablesOf, tensorsOf } from './problems.mjs';
import { reference, sDmaskShape } from './reference.mjs';
import { ulp } from './rounding.mjs';

/** Calls `visit` with each of the device's paths forced in turn. */
export function onEachPath(device, visit, paths = ft.attentionPaths(device)) {
  try {
    for (const path of paths) {
      if (path !== 'cpu') ft.setAttentionPath(path);
      ft.scope(() => void visit(path));
    }
  } finally {
    ft.setAttentionPath('auto');
  }
}

/** Forward and backward through autograd, with the results in the reference's order. */
function bothPasses({ dOut, dLse, ...args }, [maxSeqlenQ, maxSeqlenK]) {
  const leaves = { q: 'dq', k: 'dk', v: 'dv', bias: 'dBias', sinks: 'dSinks' };
  const names = Object.keys(leaves).filter((name) => args[name] && args[name].dtype !== 'bool');
  for (const name of names) args[name] = Object.assign(args[name].detach(), { requiresGrad: true });
  const [out, lse, rngState, sDmask, lseResidual] = ft.ops.attentionForward({
    ...args,
    returnSDmask: true,
    maxSeqlenQ,
    maxSeqlenK,
  });
  const grads = ft.grad(
    dLse ? [out, lse] : [out],
    names.map((name) => args[name]),
    { gradOutputs: dLse ? [dOut, dLse] : [dOut] },
  );
  const [, , , softmaxD] = ft.noGrad(() =>
    ft.ops.attentionBackward({ ...args, dOut, dLse, out, lse, lseResidual, rngState }),
  );
  const results = {
    out,
    lse,
    sDmask,
    softmaxD,
    ...Object.fromEntries(names.map((name, i) => [leaves[name], grads[i]])),
  };
  if (args.layout === 'bhsd')
    for (const name of ['out', 'dq', 'dk', 'dv']) results[name] = results[name].transpose(1, 2);
  return Object.fromEntries(
    Object.entries(results).map(([name, tensor]) => [name, tensor.detach()]),
  );
}

export function evaluate(p, device, fn = bothPasses) {
  return ft.scope(() => {
    const args = tensorsOf(p, device);
    if (p.tables) args.tables = tablesOf(p, device);
    ft.manualSeed(p.seed);
    return Object.fromEntries(
      Object.entries(fn(args, sDmaskShape(p).slice(2))).map(([name, tensor]) => [
        name,
        tensor.dataSync(),
      ]),
    );
  });
}

export function droppedIn(sDmask) {
  return new Uint8Array(new Uint32Array(sDmask.buffer).map((bits) => bits >>> 31));
}

function largestError(actual, exact) {
  assert.equal(actual.length, exact.length);
  let most = 0;
  for (let i = 0; i < exact.length; i++)
    if (actual[i] !== exact[i]) most = Math.max(most, Math.abs(actual[i] - exact[i]));
  return most;
}

/** The float64 results, and the check: twice plain attention's error, plus 2 ulp (16 in float32) of the terms. */
export function checkerFor(p, dropped) {
  const [exact, plain] = [reference(p, { dropped }), reference(p, { dropped, dtype: p.dtype })];
  return (results, label) => {
    for (const [name, values] of Object.entries(results)) {
      const dtype = ['lse', 'sDmask'].includes(name)
        ? 'float32'
        : name === 'dBias' && p.dtype === 'float32'
          ? p.biasDtype
          : p.dtype;
      const slack = Math.max(
        ...[dtype, name === 'dBias' ? p.biasDtype : dtype].map(
          (type) => (type === 'float32' ? 16 : 2) * ulp(type, exact.sizes[name]),
        ),
      );
      const bound = 2 * largestError(plain[name], exact[name]) + slack;
      const error = largestError(name === 'sDmask' ? values.map(Math.abs) : values, exact[name]);
      assert.ok(error <= bound, `${label}: ${name} is off by ${error}, and the bound is ${bound}`);
    }
  };
}

function deterministically(fn) {
  ft.setDeterministic(true);
  try {
    return fn();
  } finally {
    ft.setDeterministic(false);
  }
}

function assertSameBits(a, b, label) {
  for (const name in a)
    assert.ok(
      Buffer.from(a[name].buffer).equals(Buffer.from(b[name].buffer)),
      `${label}: ${name} differs`,
    );
}

/**
 * On each of the device's paths: eager, and deterministic eager, are within the bound; compiled has
 * the latter's bits; and dropout takes what it takes on the CPU.
 */
export function verify(p, device, passes = bothPasses, paths = undefined) {
  const dropped = p.dropout
    ? droppedIn(evaluate({ ...p, tables: undefined }, 'cpu').sDmask)
    : undefined;
  const checkResults = checkerFor(p, dropped);
  const check = (path) => {
    const eager = evaluate(p, device, passes);
    checkResults(eager, path);
    if (dropped && eager.sDmask)
      assert.deepEqual(
        droppedIn(eager.sDmask),
        dropped,
        `${path}: the dropout mask differs from the CPU's`,
      );
    deterministically(() => {
      const repeatable = evaluate(p, device, passes);
      checkResults(repeatable, `${path}, deterministic`);
      assertSameBits(
        repeatable,
        evaluate(p, device, ft.compile(passes, { fullgraph: true })),
        `${path}, compiled`,
      );
    });
  };
  onEachPath(device, check, paths);
}
