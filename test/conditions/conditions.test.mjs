/* eslint no-constant-binary-expression: off, no-extra-boolean-cast: off, no-useless-assignment: off */
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { inspect } from 'node:util';
import * as ft from 'flashtrace';
import { assertFails } from '../support/errors.mjs';
import * as helpers from './helpers.mjs';
import { biased, isLarge, isSame, maybeLarge, near, pick, Window } from './helpers.mjs';

const HELPERS = readFileSync(new URL('helpers.mjs', import.meta.url), 'utf8').split('\n');
const inHelper = (name) => `helpers.mjs:${HELPERS.findIndex((l) => l.endsWith(`// ${name}`)) + 1}:`;
const here = () => /conditions\.test\.mjs:\d+:/.exec(new Error().stack.split('\n')[2])[0];
const titleOf = (fn) => String(fn).replace(/\s+/g, ' ').slice(0, 110);

const window = new Window();
const either = (a, b) => a || b;
const EITHER = here().replace(/\d+/, (line) => line - 1);

describe('a tensor as a condition in a mod', () => {
  const x = ft.arange(32, { dtype: 'float32' }).div(32).view([1, 4, 1, 8]);
  const attend = (mod) => (q) =>
    ft.attention(q, q, q, mod.length === 5 ? { scoreMod: mod } : { maskMod: mod });
  const documents = [0, 0, 1, 1];
  const ids = ft.tensor(documents, { dtype: 'int32' });
  const [first, absent] = [0, null];

  // prettier-ignore
  const MISUSES = [
    [here(), '||', (b, h, q, k) => q.eq(k) || k.eq(0)],
    [here(), '&&', (b, h, q, k) => q.ge(k) && k.ge(1)],
    [here(), '!', (b, h, q, k) => q.ge(k).and(Number(!k.eq(0)))],
    [here(), '?:', (s, b, h, q, k) => (h ? s.add(q.sub(k)) : s)],
    [here(), 'if', (b, h, q, k) => { const late = q.ge(k); if (late) return late; return k.eq(0); }],
    [here(), '||=', (b, h, q, k) => { let seen = q.eq(k); seen ||= k.eq(0); return seen; }],
    [here(), '||', (b, h, q, k) => { let seen = q.eq(k); if (ids) seen = seen || k.eq(0); return seen; }],
    [here(), 'Boolean()', (b, h, q, k) => q.ge(k).and(Number(Boolean(ids.at(k))))],
    [here(), '===', (s, b, h, q, k) => (q === k ? s.add(1) : s)],
    [here(), '!==', (s, b, h, q, k) => (q !== k ? s : s.add(1))],
    [here(), '==', (s, b, h, q, k) => (q == k ? s.add(1) : s)],
    [here(), '===', (s, b, h, q, k) => (h === first ? s.add(q.sub(k)) : s)],
    [here(), '===', (s, b, h, q, k) => (ids.at(q) === ids.at(k) ? s.add(1) : s)],
    [here(), 'switch', (s, b, h, q, k) => { switch (h) { case 0: return s.add(q.sub(k)); default: return s; } }],
    [here(), 'index', (b, h, q, k) => (documents[q] === documents[k] ? q.ge(k) : q.lt(0))],
    [here(), 'index', (s, b, h, q, k) => s.add(Float32Array.of(1, 2)[q.sub(k)] ?? 0)],
    [here(), '||', (b, h, q, k) => window.holds(q, k) || k.eq(0)],
    [here(), 'some()', (b, h, q, k) => ([0, 1].some((n) => k.eq(n)) ? q.ge(0) : q.ge(k))],
    [EITHER, '||', (b, h, q, k) => either(q.eq(k), k.eq(0))],
    [inHelper('near'), '||', (b, h, q, k) => near(q, k)],
    [inHelper('near'), '||', (...positions) => near(...positions.slice(2))],
    [inHelper('near'), '||', ft.andMasks((b, h, q, k) => helpers.near(q, k))],
    [inHelper('isSame'), '===', (s, b, h, q, k) => (isSame(q, k) ? s.add(1) : s)],
    [inHelper('isSame'), '===', (s, b, h, q, k) => (helpers.isSame(q.sub(k), 0) ? s.add(1) : s)],
    [inHelper('pick'), '?:', (s, b, h, q, k) => pick(q.ge(k), s, s.neg())],
    [inHelper('isDiagonal'), '===', window.score.bind(window)],
    [here(), '===', ((by, s, b, h, q, k) => (by && q === k ? s.add(by) : s)).bind(null, 2)],
  ];

  for (const [place, operator, mod] of MISUSES) {
    it(`is refused at its line, on every call: ${titleOf(mod)}`, () => {
      for (const call of [attend(mod), attend(mod), ft.compile(attend(mod))]) {
        assert.throws(
          () => call(x),
          ({ code, message }) => {
            assert.equal(code, 'TRACING', message);
            assert.match(message, /^(mask|score)Mod at /);
            assert.ok(message.includes(place) && message.includes(` ${operator}`), message);
            return true;
          },
        );
      }
    });
  }

  const scaled = (s, by) => (typeof by === 'number' && by === 1 ? s : s.mul(by));
  const orZero = (value) => (value === absent || value === undefined ? 0 : value);
  const shifted = (s, b, h, q, k) => s.add(q.sub(k).abs());
  // prettier-ignore
  const SOUND = [
    (s, b, h, q, k) => (ids && !first ? s.add(q.sub(k).abs()) : s),
    (s, b, h, q, k) => s.add(q.sub(k).abs()).mul(documents[2] || 5),
    (s, b, h, q, k) => biased(biased(s, q.sub(k).abs()), undefined),
    (s, b, h, q, k) => scaled(scaled(s.add(q.sub(k).abs()), h.add(1)), 1),
    (s, b, h, q, k) => s.add(orZero(q.sub(k).abs())),
    (s, b, h, q, k) => { const by = ids ? q.sub(k).abs() : null; return by ? s.add(by) : s; },
    (s, b, h, q, k) => { const by = ids && q.sub(k).abs(); return s.add(by || 0); },
    (s, b, h, q, k) => { let by; if (ids) by = q.sub(k).abs(); return by !== undefined ? s.add(by) : s; },
    (s, b, h, q, k) => (`${q} ${[k][0]}`.length > 0 && q.dtype === k.dtype ? s.add(q.sub(k).abs()) : s),
    (s, b, h, q, k) => s.add(q.sub(k).abs()).mul([1, 2].filter((q) => q === 1 || !q).length),
    (s, b, h, q, k) => { assert.ok(q); assert.notEqual(q, k); return ft.where(q.ge(k), s.add(q.sub(k)), s.add(k.sub(q))); },
    (s, b, h, q, k) => (typeof q === 'number' ? (k === 0 || !h ? s : 0) : s.add(q.sub(k).abs())),
    ((flag, s, b, h, q, k) => (flag ? s.add(q.sub(k).abs()) : s)).bind(null, true),
  ];

  for (const mod of SOUND) {
    it(`leaves alone ${titleOf(mod)}`, () => {
      assert.deepEqual(attend(mod)(x).toArray(), attend(shifted)(x).toArray());
    });
  }

  it('tells apart the closures of one text', () => {
    const wrapping = (visible) => attend((b, h, q, k) => visible(q, k))(x);
    wrapping((q, k) => q.eq(k).or(k.eq(0)));
    assertFails(() => wrapping(near), 'TRACING', /condition of \|\|/);
  });

  it('reads no stack for a mod that has passed, nor for ever more closures like it', () => {
    const { captureStackTrace } = Error;
    const fixed = attend((b, h, q, k) => q.ge(k).or(k.eq(1)));
    const inline = () => attend((b, h, q, k) => q.ge(k).or(k.eq(2)))(x);
    fixed(x);
    for (let i = 0; i < 40; i++) inline();
    let stacks = 0;
    Error.captureStackTrace = (...args) => (stacks++, captureStackTrace(...args));
    try {
      fixed(x);
      inline();
    } finally {
      Error.captureStackTrace = captureStackTrace;
    }
    assert.equal(stacks, 0);
  });
});

describe('a tensor as a condition in a compiled body', () => {
  const layer = new ft.nn.Linear(1, 1);
  const checks = { isLarge: (x) => x.gt(10) };
  const gate = new (class extends ft.nn.Module {
    isOpen(x) {
      return x.sum().gt(0);
    }

    forward(x) {
      return pick(x.gt(0), x, x.neg());
    }
  })();
  const [on, table] = [true, [5, 6]];

  // prettier-ignore
  const MISUSES = [
    [here(), '?:', (x) => (x.gt(10) ? x.mul(100) : x)],
    [here(), 'if', (x) => { if (x.sum()) return x.neg(); return x; }],
    [here(), 'if', (x) => { const large = x.gt(10); const copy = large; if (copy) return x.mul(large); return x; }],
    [here(), 'if', (x) => { if (on && x.gt(10)) return x.neg(); return x; }],
    [here(), 'while', (x) => { while (x.lt(10)) x = x.mul(2); return x; }],
    [here(), 'while', (x) => { let small = x.lt(10); while (small) { x = x.mul(2); small = x.lt(10); } return x; }],
    [here(), 'while', (x) => { do x = x.mul(2); while (x.lt(10)); return x; }],
    [here(), 'for', (x) => { for (; x.lt(10); ) x = x.mul(2); return x; }],
    [here(), '!', (x) => x.mul(!x.gt(10) ? 1 : 2)],
    [here(), '||', (x) => ft.where(x.gt(10) || x.lt(0), x, 0)],
    [here(), '&&', (x) => ft.where(x.gt(0) && x.lt(10), x, 0)],
    [here(), 'Boolean()', (x) => x.mul(Number(Boolean(x.gt(10))))],
    [here(), '?:', (x) => (x.select(0, 0) ? x : x.neg())],
    [here(), '?:', (x) => (x.detach() ? x : x.neg())],
    [here(), '?:', (x) => (ft.relu(x) ? x : x.neg())],
    [here(), '?:', (x) => (isLarge(x) ? x : x.neg())],
    [here(), '?:', (x) => (helpers.isLarge(x) ? x : x.neg())],
    [here(), '?:', (x) => (checks.isLarge(x) ? x : x.neg())],
    [here(), '?:', (x) => (ft.noGrad(() => x.gt(10)) ? x : x.neg())],
    [here(), '?:', (x) => [1, 2].map((n) => (x.gt(n) ? x : x.neg()))],
    [here(), '&&', (x) => { const [low, high] = [x.gt(0), x.lt(10)]; return ft.where(low && high, x, 0); }],
    [here(), '?:', (x) => (gate.isOpen(x) ? x : x.neg())],
    [inHelper('pick'), '?:', (x) => gate.forward(x)],
    [here(), '?:', (x, flag) => (flag ? x : x.neg())],
    [here(), 'index', (x) => x.mul(table[x.argmax()] ?? 1)],
    [here(), 'index', (x) => { [0, 0][x.argmax()] = 1; return x; }],
    [EITHER, '||', (x) => ft.where(either(x.gt(10), x.lt(0)), x, 0)],
    [inHelper('near'), '||', (x) => near(x, x)],
    [inHelper('pick'), '?:', (x) => pick(x.gt(10), x, x.neg())],
  ];

  for (const [place, operator, body] of MISUSES) {
    it(`is refused at its line, on every call: ${titleOf(body)}`, () => {
      const compiled = ft.compile(body);
      const args = [ft.tensor([1]), ft.tensor(false)].slice(0, body.length);
      for (const call of [compiled, compiled, ft.compile(body)]) {
        assert.throws(
          () => call(...args),
          ({ code, message }) => {
            assert.equal(code, 'TRACING', message);
            assert.ok(message.includes(place) && message.includes(` ${operator}`), message);
            return true;
          },
        );
      }
    });
  }

  it('names the line of an arithmetic operator', () => {
    const [place, compiled] = [here(), ft.compile((x) => (x > 10 ? x : x.neg()))];
    assertFails(() => compiled(ft.tensor([1])), 'INVALID_ARGUMENT', new RegExp(place));
  });

  const hooks = [() => undefined, (x) => x.mul(2), (x) => x.gt(0)];
  const masked = (x, mask) => (mask && x.mul(mask)) || x;
  const withDefault = (x, mask) => x.mul(mask || x.ge(0));
  const has = (value) => !!value;
  function maybe(x) {
    if (on) return x.mul(2);
  }
  class Masked {
    maskOf(x) {
      return x.gt(0);
    }

    forward(x) {
      const mask = this.maskOf(x);
      return mask ? x.mul(mask) : x;
    }
  }

  // prettier-ignore
  const SOUND = [
    (x, bias) => (bias ? x.add(bias) : x),
    (x, bias, mask) => (mask ? x.mul(mask) : x.add(bias)),
    (x, bias, mask) => masked(masked(masked(x, x.gt(0)), mask)),
    (x, bias, mask) => (mask ? (({ mask: kept }) => x.mul(kept))({ mask }) : x),
    (x, bias) => biased(x, bias.mul(2)),
    (x, bias) => (bias ? x.mul(3) : x),
    (x) => withDefault(x, x.gt(0)),
    (x) => x.mul(has(x.mul(2)) ? 2 : 3),
    (x) => { let cache; cache ??= x.mul(2); cache ||= x.mul(3); return cache ? cache : x; },
    (x) => { let cache = null; if (!cache) cache = x.mul(2); return cache || x; },
    (x) => { let sum = null; for (const n of [1, 2]) sum = sum ? sum.add(n) : x.mul(n); return sum; },
    (x) => { let y = x.mul(2); for (let i = 0; i < 2; i++) { if (y) x = x.add(y); y = null; } return x; },
    (x) => { let y = x.mul(2); const clear = () => (y = null); clear(); return y ? y : x; },
    (x) => { let y = x.sum(); y = y.item(); return y ? x : x.neg(); },
    (x) => { const y = maybe(x); return y ? x.neg() : x; },
    (x) => (maybeLarge(x, true) ? x.neg() : x),
    (x, bias) => { const y = bias?.mul(2); return y ? x.add(y) : x; },
    (x) => { for (const hook of hooks) { const y = hook(x); if (y) x = y; } return x; },
    (x) => hooks.slice(0, 2).reduce((y, hook) => hook(y) || y, x),
    (x) => new Masked().forward(x),
    (x) => (x.sum().item() > 0 && x.gt(0).item() ? x.neg() : x),
    (x) => (x.mul(2).toArray() && x.mul(2).unbind(0) && x.mul(2).ndim ? x.neg() : x),
    (x) => { const y = x.detach(); y.requiresGrad = true; return y.sum().backward() || y.grad; },
    (x) => (layer.forward(x).shape && x.to('float32') === x && x.neg() !== x ? x.neg() : x),
    (x) => { const y = x.neg(); { const y = 0; if (y) return x; } return y; },
    (x) => (`${x} ${[x.neg()][0]} ${on ? x : table[0]}`.length + inspect(String(x)).length ? x.neg() : x),
    (x) => ([1].map((n) => x.mul(n)) ? x.neg() : x),
    (x) => (ft.scope(() => (x.neg(), 0)) ? x : x.neg()),
  ];

  for (const body of SOUND) {
    it(`leaves alone ${titleOf(body)}`, () => {
      const args = [ft.tensor([1]), ft.tensor([5]), ft.tensor([true])];
      assert.deepEqual(
        ft
          .compile(body)(...args)
          .toArray(),
        body(...args).toArray(),
      );
    });
  }

  it('leaves alone the code around the body', () => {
    const compiled = ft.compile((x) => x.gt(0));
    const x = ft.ones([1, 2, 1, 8]);
    assert.ok(compiled(x) && ft.compile(ft.relu)(x) && ft.noGrad(() => compiled(x.neg())) && x);
    assert.ok(ft.attention(x, x, x, { maskMod: ft.orMasks(), softcap: 2 }) && x);
  });
});
