import assert from 'node:assert/strict';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import * as ft from 'flashtrace';
import ts from 'typescript';
import { assertFails, failure } from '../support/errors.mjs';
import { declarations } from './api.mjs';

const require = createRequire(import.meta.url);

/** Each function, constructor and method of the declarations, with its longest list of parameters. */
function publicCallables() {
  const { checker, root, isPublic, resolved } = declarations();
  const callables = [];
  const add = (name, signatures, call) => {
    const lists = signatures
      .filter(({ declaration }) => !declaration || isPublic(declaration))
      .map(({ parameters }) => parameters);
    if (lists.length === 0 || lists.flat().some((p) => p.valueDeclaration.dotDotDotToken)) return;
    const parameters = lists.reduce((a, b) => (b.length > a.length ? b : a));
    callables.push({ name, parameters: parameters.map((p) => p.name), call });
  };
  const addMethods = (prefix, type, holder) => {
    for (const member of checker.getPropertiesOfType(type)) {
      const isOwn = member.flags & ts.SymbolFlags.Method && member.declarations.some(isPublic);
      // An abstract method has no value, and one that a symbol names is for JavaScript to call.
      if (!isOwn || !holder[member.name]) continue;
      add(prefix + member.name, checker.getTypeOfSymbol(member).getCallSignatures(), (args, self) =>
        holder[member.name].apply(self ?? holder, args),
      );
    }
  };
  const visit = (module, values, prefix) => {
    for (const exported of checker.getExportsOfModule(module)) {
      const [name, symbol] = [prefix + exported.name, resolved(exported)];
      const [type, value] = [checker.getTypeOfSymbol(symbol), values[exported.name]];
      if (symbol.flags & ts.SymbolFlags.ValueModule) visit(symbol, value, `${name}.`);
      add(name, type.getCallSignatures(), (args) => value(...args));
      if (!(symbol.flags & ts.SymbolFlags.Class)) continue;
      // Where only the type is exported, the class comes from its own file.
      const file = symbol.valueDeclaration.getSourceFile().fileName.replace(/\.d\.ts$/, '.js');
      const Class = value ?? require(file)[symbol.name];
      if (value && value !== ft.Tensor)
        add(name, type.getConstructSignatures(), (args) => new Class(...args));
      addMethods(`${name}.`, type, Class);
      addMethods(`${name}#`, checker.getDeclaredTypeOfSymbol(symbol), Class.prototype);
    }
  };
  visit(root, ft, '');
  return callables;
}

/** Good arguments, by the parameter's name, for calls that look at those before their options. */
function sampleArguments() {
  const [x, heads] = [ft.ones([2, 2]), ft.ones([1, 2, 1, 4])];
  return {
    ...{ x, tensor: x, data: x, q: heads, k: heads, v: heads, query: x, key: x, value: 1 },
    ...{ kv: ft.ones([1, 2, 2, 1, 4]), qkv: ft.ones([1, 2, 3, 1, 4]), shape: [2] },
    ...{ low: 0, high: 2, start: 0, end: 2, step: 1, steps: 2, fn: () => x, maskMod: () => x },
    ...{ numEmbeddings: 2, embeddingDim: 2, parameters: [new ft.nn.Parameter(x)] },
    ...{ path: join('no', 'such', 'folder.safetensors'), op: ft.ops.neg, args: [x] },
    ...{ location: join('no', 'such', 'folder.safetensors') },
    ...{ y: x, config: new ft.SplashAttentionConfig(), parts: {}, tensors: {} },
  };
}

const SELVES = {
  Profile: () => ft.profile(() => undefined),
  Tensor: () => ft.ones([2, 2]),
  'nn.MultiheadAttention': () => new ft.nn.MultiheadAttention(2, 1),
};

/** The calls that do not end in the expected error. */
async function accepted(callables, argumentsFor, pattern) {
  const wrong = [];
  for (const callable of callables) {
    const self = await SELVES[callable.name.split('#')[0]]?.();
    await assert
      .rejects(
        async () => callable.call(argumentsFor(callable), self),
        failure('INVALID_ARGUMENT', pattern),
      )
      .catch((error) => wrong.push(`${callable.name}: ${error.message}`));
  }
  return wrong;
}

describe('every public function, constructor and method', () => {
  let callables;
  before(() => (callables = publicCallables()));

  it('refuses one argument too many', async () => {
    assert.ok(callables.length > 300);
    const oneTooMany = ({ parameters }) => [...parameters.map(() => undefined), 7];
    assert.deepEqual(await accepted(callables, oneTooMany, /argument \d+ must be left out/), []);
  });

  it('takes as many as it declares', async () => {
    const { parameterCount } = require('../../dist/core/guards/parameter-count.js');
    assert.deepEqual(
      [(a, b = ',)', { c, d } = { c: [1, 2] }) => [a, b, c, d], (a, ...b) => [a, b], class {}].map(
        parameterCount,
      ),
      [3, Infinity, 0],
    );
    const oneTooMany = ({ parameters }) => [...parameters.map(() => 'given'), 7];
    for (const callable of callables) {
      const surplus = new RegExp(`argument ${callable.parameters.length + 1} must`);
      assert.deepEqual(await accepted([callable], oneTooMany, surplus), []);
    }
  });

  it('refuses an unknown option', async () => {
    const samples = sampleArguments();
    const isOptions = (name) => ['options', 'settings'].includes(name);
    // An error's options are JavaScript's own.
    const withOptions = callables.filter(
      ({ name, parameters }) => name !== 'FlashtraceError' && parameters.some(isOptions),
    );
    assert.ok(withOptions.length > 80);
    const withUnknown = ({ parameters }) =>
      parameters.map((name) => (isOptions(name) ? { unheardOf: 1 } : samples[name]));
    assert.deepEqual(await accepted(withOptions, withUnknown, /unheardOf/), []);
  });

  it('includes each of ops, by position and by name', () => {
    for (const op of Object.values(ft.ops)) {
      const blanks = Object.keys(op.schema).map(() => undefined);
      assertFails(() => op(...blanks, 7), 'INVALID_ARGUMENT', /must be left out/);
      assertFails(() => op({}, 7), 'INVALID_ARGUMENT', /argument 2 must be left out/);
    }
    assertFails(() => ft.ops.neg({ x: ft.ones([]), y: 1 }), 'INVALID_ARGUMENT', /'y'/);
  });
});

describe('the check for surplus arguments', () => {
  const values = (tensors) => tensors.map((tensor) => tensor.item());
  const pair = () => [ft.tensor(-1), ft.tensor(2)];

  it('lets a function be the callback of map, forEach and reduce', () => {
    assert.deepEqual(values(pair().map(ft.relu)), [0, 2]);
    assert.deepEqual(values(pair().map(ft.ops.neg)), [1, -2]);
    assert.deepEqual(values([NaN, 3].map(ft.tensor)), [NaN, 3]);
    assert.equal(pair().reduce(ft.ops.add).item(), 1);
    const layer = new ft.nn.ReLU();
    assert.deepEqual(values(pair().map(layer.forward, layer)), [0, 2]);
    for (const collection of [pair(), new Set(pair()), new Map(pair().entries())]) {
      collection.forEach(ft.nn.init.ones_);
      assert.deepEqual(values([...collection.values()]), [1, 1]);
    }
  });

  it("does not take map's index for a dim", () => {
    const groups = [0, 1].map(() => [ft.ones([1, 3]), ft.ones([1, 3])]);
    for (const joined of groups.map(ft.cat)) assert.deepEqual(joined.shape, [2, 3]);
  });

  it('refuses three arguments that only look like those of map', () => {
    const [x, y] = pair();
    assertFails(() => ft.relu(x, 0, [y]), 'INVALID_ARGUMENT', /relu: argument 2/);
    assertFails(() => ft.arange(0, 4, 1, 2), 'INVALID_ARGUMENT', /options/);
  });

  it('lets an activation be a scoreMod, and an argument be undefined', () => {
    const x = ft.randn([1, 3, 1, 4]);
    assert.deepEqual(
      ft.attention(x, x, x, { scoreMod: ft.relu }).toArray(),
      ft.attention(x, x, x, { scoreMod: (score) => ft.relu(score, undefined) }).toArray(),
    );
  });

  it('leaves classes, their subclasses and their names as they are', () => {
    class Scaled extends ft.nn.Linear {
      constructor(size, gain, unused) {
        super(size, size);
        Object.assign(this, { gain, unused });
      }
      forward(x, shift) {
        return super.forward(x).mul(this.gain).add(shift);
      }
    }
    const layer = new Scaled(1, 0, 'kept');
    assert.deepEqual(layer.forward(ft.ones([1]), 5).toArray(), [5]);
    for (const Class of [Scaled, ft.nn.Linear, ft.nn.Module]) assert.ok(layer instanceof Class);
    assert.equal(new ft.nn.Linear(1, 1).constructor, ft.nn.Linear);
    assert.ok(new ft.optim.AdamW(layer.parameters()) instanceof ft.optim.Adam);
    assert.deepEqual([ft.nn.Linear.name, ft.cat.name, ft.where.length], ['Linear', 'cat', 3]);
  });
});
