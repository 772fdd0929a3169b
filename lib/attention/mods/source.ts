// A mod as GPU source: a class of the form that native/gpu/attention/mods/mod.cuh describes. Only the
// expression's structure and its tensors' dtypes and layouts go into it, and never a user's text.
import type { DType, View } from '../../backend/view';
import { DIVISIONS } from '../../core/faults';
import { Emitter, nameOf, namesOf, typeOf, type Applied } from '../../ir/emitter';
import { noForm, stepsBehind, type Step } from '../../ir/expr';
import { isOne, tableOf, type Expression, type InputName } from './expression';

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

const INPUT_SOURCES: Record<InputName, readonly [stage: number, source: string]> = {
  score: [SCORE, 'score'],
  sequence: [HEAD, 'sequence.index'],
  head: [HEAD, 'head'],
  query: [QUERY, 'query.index'],
  key: [KEY, 'key.index'],
  firstQuery: [HEAD, 'sequence.first_query'],
  firstKey: [HEAD, 'sequence.first_key'],
  diagonal: [HEAD, 'sequence.diagonal'],
};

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
  for (const { kind, exact, operands } of steps)
    fromScore.push((kind === 'input' && !exact) || operands.some((i) => fromScore[i]));
  const jumps = (step: Step): boolean =>
    step.exact || (step.kind === 'apply' && ['sign', ...DIVISIONS].includes(step.fn));
  const roots = [...steps.keys()].filter((index) => jumps(steps[index]) && !fromScore[index]);
  return stepsBehind(steps, roots);
}

class ModEmitter extends Emitter {
  private readonly stages: number[] = [];
  /** The steps that must be computed as the CPU would. */
  private readonly exact: ReadonlySet<number>;
  /** Those behind the result. Each pass must round them alike, so no product joins a sum. */
  private readonly unfused: ReadonlySet<number>;
  /** What the query and the key each bring to the functions of a score. */
  private readonly hoisted: Readonly<Record<number, readonly number[]>>;

  constructor(
    private readonly expression: Expression,
    tensors: readonly View[],
  ) {
    super(expression.steps, tensors);
    const { steps, results } = expression;
    for (const step of steps) {
      const own = step.kind === 'input' ? INPUT_SOURCES[step.input][0] : HEAD;
      this.stages.push(step.operands.reduce((stage, operand) => stage | this.stages[operand], own));
    }
    const { value, slope = value, partials = [] } = results;
    const roots = partials.flatMap(({ load, derivative }) => [derivative, ...steps[load].operands]);
    const needed = this.behindScores([value, slope, ...roots]);
    const brought = (stage: number): number[] =>
      [...needed].filter((i) => this.stages[i] === stage && steps[i].kind !== 'input');
    this.hoisted = { [QUERY]: brought(QUERY), [KEY]: brought(KEY) };
    this.exact = exactSteps(steps);
    this.unfused = stepsBehind(steps, [value]);
  }

  write(name: string, isMask: boolean, withPartials: boolean): string {
    const { value, slope, partials = [] } = this.expression.results;
    const hasSlope = slope !== undefined && !isOne(this.steps[slope]);
    const perScore = this.inStage(SCORE).map((index) => this.steps[index]);
    const divisors = perScore.filter((step) => this.dividesByConstant(step));
    const shifts = divisors.map(({ operands }) => `is_power_of_two(${nameOf(operands[1])})`);
    const faultsByScore = this.inStage(SCORE).some(
      (i) => this.steps[i].kind === 'lookup' || this.known.fallible.has(i),
    );
    const members = this.inStage(HEAD).map((i) => `${typeOf(this.steps[i])} ${nameOf(i)};`);
    const assignments = this.inStage(HEAD).map((i) => `${nameOf(i)} = ${this.valueOf(i)};`);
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

  private position(type: string, stage: number): string {
    const name = type.toLowerCase();
    const lines = this.inStage(stage).map((index) => this.definitionOf(index));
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
          ? this.definitionOf(index)
          : this.definitionOf(index, `bit_cast<${typeOf(this.steps[index])}>(${held})`);
      });
    return lines.join('\n    ');
  }

  private partial(nth: number, load: number, derivative: number): string {
    const [slot, { operands }] = [tableOf(this.steps[load]), this.steps[load]];
    const varies = [QUERY, KEY].map((bit) => Boolean(this.stages[load] & bit));
    return `
  FT_DEVICE gpu::Term<${slot}, ${varies.join(', ')}> partial(gpu::Nth<${nth}>, const Query& query, const Key& key, float score) {
    constexpr bool kShifts = false, counts = false;
    ${this.scoreBody([derivative, ...operands])}
    return {${nameOf(derivative)}, element(${[slot, ...operands.map(nameOf)].join(', ')})};
  }`;
  }

  private dividesByConstant(step: Step): boolean {
    if (step.kind !== 'apply' || !step.exact) return false;
    return ['floorDiv', 'remainder'].includes(step.fn) && this.stages[step.operands[1]] === HEAD;
  }

  /** Whether a fault of the step is reported. */
  private counts(index: number): string {
    return this.stages[index] === SCORE ? 'counts' : 'true';
  }

  protected override checked(result: string, { fn, operands }: Applied, index: number): string {
    return `checked<ScalarFunction::${fn}>(${result}, ${this.counts(index)}, ${namesOf(operands)})`;
  }

  protected override fetched(step: Step, index: number): string {
    if (step.kind === 'input') return INPUT_SOURCES[step.input][1];
    if (step.kind === 'constant') {
      const place = this.steps.slice(0, index).filter(({ kind }) => kind === 'constant').length;
      return `captures.numbers[${place}].${step.exact ? 'whole' : 'real'}`;
    }
    if (step.kind !== 'lookup') throw noForm(step);
    const table = this.tensors[step.tensor];
    const form = `${ELEMENT_TYPES[table.dtype]}, ${isDenseAt(table, step.operands.length - 1)}`;
    const reader = this.stages[index] in this.hoisted ? ', Reader' : '';
    const indices = step.operands.map((i) =>
      this.known.ranges[i][0] < 0 ? nameOf(i) : `uint32_t(${nameOf(i)})`,
    );
    return `load<${form}${reader}>(${[step.tensor, this.counts(index), ...indices].join(', ')})`;
  }

  /** A score's functions may be the kernel's own approximate ones. */
  protected override applied(step: Applied, index: number): string {
    const [x, y] = step.operands.map(nameOf);
    const [perScore, operands] = [this.stages[index] === SCORE, namesOf(step.operands)];
    const product = (factor: string): string =>
      this.unfused.has(index) ? `__fmul_rn(${x}, ${factor})` : `${x} * ${factor}`;
    if (this.stages[index] !== HEAD && this.dividesByConstant(step))
      return `${step.fn}<${perScore ? 'kShifts' : 'false'}>(${operands})`;
    if (step.fn === 'mul' && !step.exact) return product(y);
    if (this.exact.has(index)) return super.applied(step, index);
    // The compiler then takes one reciprocal for all of a thread's scores.
    if (perScore && step.fn === 'div' && this.stages[step.operands[1]] !== SCORE)
      return product(`math::div(1.f, ${y})`);
    return `math::${step.fn}(${operands})`;
  }

  /** A lookup of bools gives a byte. */
  protected override definitionOf(index: number, value = this.valueOf(index)): string {
    return `const ${typeOf(this.steps[index])} ${nameOf(index)} = ${value};`;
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
  return new ModEmitter(mask, tensors).write('Mask', true, false);
}

export function scoreSource(
  score: Expression | undefined,
  tensors: readonly View[] = [],
  withPartials = false,
): string {
  if (!score) return identity('Score', 'gpu::Modified', '{score, 1.f}');
  return new ModEmitter(score, tensors).write('Score', false, withPartials);
}
