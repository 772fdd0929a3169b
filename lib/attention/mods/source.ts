// A mod as GPU source: a class of the form that native/gpu/attention/mods/mod.cuh describes. Only the
// expression's structure and its tensors' dtypes and layouts go into it, and never a user's text.
import type { DType, View } from '../../backend/view';
import { stepsBehind } from '../../ir/expr';
import { INPUTS, isOne, type Expression, type Step } from './expression';
import { rangesOf, type StepRanges } from './ranges';

/** Neither a problem with mods nor what they capture is ever float8. */
export const ELEMENT_TYPES: Readonly<Partial<Record<DType, string>>> = {
  float32: 'float',
  float16: 'gpu::Float16',
  bfloat16: 'gpu::BFloat16',
  int32: 'int32_t',
  bool: 'uint8_t',
};

/** Where a step is computed: the first stage that has all it varies with. Each is a set of bits. */
const [HEAD, QUERY, KEY, SCORE] = [0, 1, 2, 3];

const INPUT_SOURCES: Record<(typeof INPUTS)[number], readonly [stage: number, source: string]> = {
  score: [SCORE, 'score'],
  sequence: [HEAD, 'sequence.index'],
  head: [HEAD, 'head'],
  query: [QUERY, 'query.index'],
  key: [KEY, 'key.index'],
  firstQuery: [HEAD, 'sequence.first_query'],
  firstKey: [HEAD, 'sequence.first_key'],
  diagonal: [HEAD, 'sequence.diagonal'],
};

const typeOf = ({ isFloat }: Step): string => (isFloat ? 'float' : 'int32_t');
const nameOf = (index: number): string => `v${index}`;

/** Whether the last of a load's indices has a stride of 1, which saves each score a product. */
export function isDenseAt({ shape, strides }: View, dim: number): boolean {
  return strides[dim] === 1 || shape[dim] === 1;
}

/**
 * Where a result jumps, as an index or a comparison does, a last bit of what leads to it shows. That
 * cannot be helped where it comes from the score, which has been rounded already.
 */
function exactSteps(steps: readonly Step[]): Set<number> {
  const fromScore: boolean[] = [];
  for (const { kind, isFloat, operands } of steps)
    fromScore.push((kind === 'input' && isFloat) || operands.some((i) => fromScore[i]));
  const jumps = ({ isFloat, slot }: Step): boolean =>
    !isFloat || ['sign', 'floorDiv', 'truncDiv', 'remainder'].includes(String(slot));
  const roots = [...steps.keys()].filter((index) => jumps(steps[index]) && !fromScore[index]);
  return stepsBehind(steps, roots);
}

class ModWriter {
  private readonly steps: readonly Step[];
  private readonly stages: number[] = [];
  /** The steps that must be computed as the CPU would. */
  private readonly exact: ReadonlySet<number>;
  private readonly known: StepRanges;
  /** Those behind the result. Each pass must round them alike, so no product joins a sum. */
  private readonly unfused: ReadonlySet<number>;
  /** What the query and the key each bring to the functions of a score. */
  private readonly hoisted: Readonly<Record<number, readonly number[]>>;

  constructor(
    private readonly expression: Expression,
    private readonly tensors: readonly View[],
  ) {
    const { steps, results } = expression;
    this.steps = steps;
    for (const { kind, slot, operands } of steps) {
      const own = kind === 'input' ? INPUT_SOURCES[INPUTS[+slot]][0] : HEAD;
      this.stages.push(operands.reduce((stage, operand) => stage | this.stages[operand], own));
    }
    const { value, slope = value, partials = [] } = results;
    const roots = partials.flatMap(({ load, derivative }) => [derivative, ...steps[load].operands]);
    const needed = this.behindScores([value, slope, ...roots]);
    const brought = (stage: number): number[] =>
      [...needed].filter((i) => this.stages[i] === stage && steps[i].kind !== 'input');
    this.hoisted = { [QUERY]: brought(QUERY), [KEY]: brought(KEY) };
    this.exact = exactSteps(steps);
    this.known = rangesOf(steps, (place) => tensors[place].dtype === 'bool');
    this.unfused = stepsBehind(steps, [value]);
  }

  write(name: string, isMask: boolean, withPartials: boolean): string {
    const { value, slope, partials = [] } = this.expression.results;
    const hasSlope = slope !== undefined && !isOne(this.steps[slope]);
    const perScore = this.inStage(SCORE).map((index) => this.steps[index]);
    const divisors = perScore.filter((step) => this.dividesByConstant(step));
    const shifts = divisors.map(({ operands }) => `is_power_of_two(${nameOf(operands[1])})`);
    const faultsByScore = this.inStage(SCORE).some(
      (i) => this.steps[i].kind === 'load' || this.known.fallible.has(i),
    );
    const members = this.inStage(HEAD).map((i) => `${typeOf(this.steps[i])} ${nameOf(i)};`);
    const assignments = this.inStage(HEAD).map((i) => `${nameOf(i)} = ${this.sourceOf(i)};`);
    const terms = withPartials ? partials : [];
    const result = isMask
      ? nameOf(value)
      : `{${nameOf(value)}, ${hasSlope ? nameOf(slope) : '1.f'}}`;
    return `
struct ${name} : gpu::Mod {
  static constexpr bool kExists = true, kHasSlope = ${hasSlope}, kDivides = ${divisors.length > 0};
  static constexpr bool kFaultsByScore = ${faultsByScore};
  static constexpr int kPartials = ${terms.length};
  using Query = gpu::Position<${this.hoisted[QUERY].length}>;
  using Key = gpu::Position<${this.hoisted[KEY].length}>;
  ${members.join(' ')}
  bool shifts;

  FT_DEVICE ${name}(const Captures& captures, const Sequence& sequence, int32_t head) : Mod(captures) {
    ${assignments.join('\n    ')}
    shifts = ${['true', ...shifts].join(' && ')};
  }
${this.position('Query', QUERY)}
${this.position('Key', KEY)}

  template <bool kShifts>
  FT_DEVICE ${isMask ? 'bool' : 'gpu::Modified'} at(const Query& query, const Key& key, float score, bool counts) {
    ${this.scoreBody([value, slope ?? value])}
    return ${result};
  }
${terms.map((term, i) => this.partial(i, term.load, term.derivative)).join('\n')}
};`;
  }

  private inStage(stage: number): number[] {
    return [...this.steps.keys()].filter((index) => this.stages[index] === stage);
  }

  /** The steps of the last stage behind `roots`, and the earlier ones that those take directly. */
  private behindScores(roots: readonly number[]): Set<number> {
    const cut = this.steps.map((step, i) =>
      this.stages[i] === SCORE ? step : { ...step, operands: [] },
    );
    return stepsBehind(cut, roots);
  }

  private declare(index: number, source = this.sourceOf(index)): string {
    return `const ${typeOf(this.steps[index])} ${nameOf(index)} = ${source};`;
  }

  private position(type: string, stage: number): string {
    const name = type.toLowerCase();
    const lines = this.inStage(stage).map((index) => this.declare(index));
    const words = this.hoisted[stage].map((index) => `bit_cast<int32_t>(${nameOf(index)})`);
    return `
  template <class Reader>
  FT_DEVICE ${type} ${name}(int32_t position) {
    const ${type} ${name}{position};
    ${lines.join('\n    ')}
    return {position, {${words.join(', ')}}};
  }`;
  }

  private scoreBody(roots: readonly number[]): string {
    const indices = [...this.behindScores(roots)].filter((index) => this.stages[index] !== HEAD);
    const lines = indices
      .sort((a, b) => a - b)
      .map((index) => {
        const stage = this.stages[index];
        const word = this.hoisted[stage]?.indexOf(index) ?? -1;
        const held = `${stage === QUERY ? 'query' : 'key'}.words[${word}]`;
        return word < 0
          ? this.declare(index)
          : this.declare(index, `bit_cast<${typeOf(this.steps[index])}>(${held})`);
      });
    return lines.join('\n    ');
  }

  private partial(nth: number, load: number, derivative: number): string {
    const { slot, operands } = this.steps[load];
    const varies = [QUERY, KEY].map((bit) => Boolean(this.stages[load] & bit));
    return `
  FT_DEVICE gpu::Term<${slot}, ${varies.join(', ')}> partial(gpu::Nth<${nth}>, const Query& query, const Key& key, float score) {
    constexpr bool kShifts = false, counts = false;
    ${this.scoreBody([derivative, ...operands])}
    return {${nameOf(derivative)}, element(${[slot, ...operands.map(nameOf)].join(', ')})};
  }`;
  }

  private dividesByConstant({ slot, isFloat, operands }: Step): boolean {
    const divides = !isFloat && (slot === 'floorDiv' || slot === 'remainder');
    return divides && this.stages[operands[1]] === HEAD;
  }

  private product(index: number, x: string, y: string): string {
    return this.unfused.has(index) ? `__fmul_rn(${x}, ${y})` : `${x} * ${y}`;
  }

  private sourceOf(index: number): string {
    const source = this.uncheckedSourceOf(index);
    if (!this.known.fallible.has(index)) return source;
    const { slot, operands } = this.steps[index];
    const counts = this.stages[index] === SCORE ? 'counts' : 'true';
    return `checked<ScalarFunction::${slot}>(${[source, counts, ...operands.map(nameOf)].join(', ')})`;
  }

  private uncheckedSourceOf(index: number): string {
    const step = this.steps[index];
    const { kind, slot, isFloat } = step;
    const operands = step.operands.map(nameOf);
    const perScore = this.stages[index] === SCORE;
    switch (kind) {
      case 'input':
        return INPUT_SOURCES[INPUTS[+slot]][1];
      case 'number':
        return `captures.numbers[${slot}].${isFloat ? 'real' : 'whole'}`;
      case 'literal':
        return String(slot);
      case 'convert':
        return `gpu::convert<${typeOf(step)}>(${operands[0]})`;
      case 'load': {
        const table = this.tensors[+slot];
        const form = `${ELEMENT_TYPES[table.dtype]}, ${isDenseAt(table, operands.length - 1)}`;
        const reader = this.stages[index] in this.hoisted ? ', Reader' : '';
        const indices = step.operands.map((i) =>
          this.known.ranges[i][0] < 0 ? nameOf(i) : `uint32_t(${nameOf(i)})`,
        );
        return `load<${form}${reader}>(${[slot, perScore ? 'counts' : 'true', ...indices].join(', ')})`;
      }
      case 'apply':
        if (this.stages[index] !== HEAD && this.dividesByConstant(step))
          return `${slot}<${perScore ? 'kShifts' : 'false'}>(${operands.join(', ')})`;
        if (slot === 'mul' && isFloat) return this.product(index, operands[0], operands[1]);
        if (this.exact.has(index)) return `scalar::${slot}(${operands.join(', ')})`;
        // The compiler then takes one reciprocal for all of a thread's scores.
        if (perScore && slot === 'div' && this.stages[step.operands[1]] !== SCORE)
          return this.product(index, operands[0], `math::div(1.f, ${operands[1]})`);
        return `math::${slot}(${operands.join(', ')})`;
    }
  }
}

function identity(name: string, result: string, value: string): string {
  return `
struct ${name} : gpu::NoMod {
  using NoMod::NoMod;

  template <bool>
  FT_DEVICE ${result} at(const Query&, const Key&, float score, bool) { return ${value}; }
};`;
}

export function maskSource(mask: Expression | undefined, tensors: readonly View[] = []): string {
  if (!mask) return identity('Mask', 'bool', 'true');
  return new ModWriter(mask, tensors).write('Mask', true, false);
}

export function scoreSource(
  score: Expression | undefined,
  tensors: readonly View[] = [],
  withPartials = false,
): string {
  if (!score) return identity('Score', 'gpu::Modified', '{score, 1.f}');
  return new ModWriter(score, tensors).write('Score', false, withPartials);
}
