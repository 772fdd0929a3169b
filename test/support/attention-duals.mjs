// Runs a mod in float64, on numbers that carry their derivatives forward. It shares nothing with the
// library's tracer or its derivative rules.

class Dual {
  /** `partials` is a list of [variable, derivative], in which a variable may come more than once. */
  constructor(value, partials = []) {
    this.value = value;
    this.partials = partials;
  }

  not() {
    return new Dual(Number(!this.value));
  }

  to(dtype) {
    return dtype === 'int32' ? new Dual(Math.trunc(this.value)) : this;
  }

  clamp(low, high) {
    return this.maximum(low).minimum(high);
  }
}

const lift = (x) => (x instanceof Dual ? x : new Dual(x));
const scaled = ({ partials }, factor) => partials.map(([name, d]) => [name, d * factor]);

/** Each gives the value, and the derivative by each operand. */
const RULES = {
  add: (x, y) => [x + y, 1, 1],
  sub: (x, y) => [x - y, 1, -1],
  mul: (x, y) => [x * y, y, x],
  div: (x, y) => [x / y, 1 / y, -x / y ** 2],
  floorDiv: (x, y) => [Math.floor(x / y)],
  remainder: (x, y) => [x - y * Math.floor(x / y), 1],
  minimum: (x, y) => (x < y ? [x, 1, 0] : [y, 0, 1]),
  maximum: (x, y) => (x > y ? [x, 1, 0] : [y, 0, 1]),
  neg: (x) => [-x, -1],
  abs: (x) => [Math.abs(x), Math.sign(x)],
  exp: (x) => [Math.exp(x), Math.exp(x)],
  log: (x) => [Math.log(x), 1 / x],
  sqrt: (x) => [Math.sqrt(x), 0.5 / Math.sqrt(x)],
  sin: (x) => [Math.sin(x), Math.cos(x)],
  tanh: (x) => [Math.tanh(x), 1 - Math.tanh(x) ** 2],
  sigmoid: (x) => [1 / (1 + Math.exp(-x)), 0.25 / Math.cosh(x / 2) ** 2],
  eq: (x, y) => [Number(x === y)],
  ne: (x, y) => [Number(x !== y)],
  lt: (x, y) => [Number(x < y)],
  le: (x, y) => [Number(x <= y)],
  gt: (x, y) => [Number(x > y)],
  ge: (x, y) => [Number(x >= y)],
  and: (x, y) => [x & y],
  or: (x, y) => [x | y],
};

for (const [name, rule] of Object.entries(RULES)) {
  Dual.prototype[name] = function (operand = 0) {
    const y = lift(operand);
    const [value, byX = 0, byY = 0] = rule(this.value, y.value);
    const isConstant = this.partials.length + y.partials.length === 0;
    return new Dual(value, isConstant ? [] : [...scaled(this, byX), ...scaled(y, byY)]);
  };
}

const where = (condition, x, y) => lift(condition.value ? x : y);

/** A table of no dims is a number itself. Its elements' variables are { table, index }. */
function tableOf(table, { values, shape, learned }) {
  const element = (index) => new Dual(values[index], learned ? [[{ table, index }, 1]] : []);
  const flatten = (flat, index, dim) =>
    flat * shape[dim] + ((lift(index).value + shape[dim]) % shape[dim]);
  return shape.length === 0
    ? element(0)
    : { at: (...indices) => element(indices.reduce(flatten, 0)) };
}

/** `mods(tables, where)` gives the options. The results take and give plain numbers. */
export function modsInDouble(mods, tables = {}) {
  const duals = Object.entries(tables).map(([name, table]) => [name, tableOf(name, table)]);
  const { scoreMod, maskMod } = mods(Object.fromEntries(duals), where);
  return {
    sees: (...position) => !maskMod || maskMod(...position.map(lift)).value === 1,
    modify(score, ...position) {
      if (!scoreMod) return { value: score, slope: 1, partials: [] };
      const { value, partials } = scoreMod(new Dual(score, [['score', 1]]), ...position.map(lift));
      const slope = partials.reduce((sum, [name, d]) => sum + (name === 'score' ? d : 0), 0);
      return { value, slope, partials: partials.filter(([name]) => name !== 'score') };
    },
  };
}
