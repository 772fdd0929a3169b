// A group's source, and its launches.
import type { SourceFile } from '../../backend/addon-types';
import type { Module } from '../../backend/code';
import { generatedLaunch, type Parameter } from '../../backend/generated-launch';
import type { Device } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import { BYTES, type Shape, type View } from '../../backend/view';
import { int64s, STORED } from '../../ir/emit';
import { sameView, taskOf, type StorageTest, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { Code, type Value } from './code';
import { geometryOf, LANES, MAX_THREADS } from './geometry';
import { RANK, type Group } from './group';

const ENTRIES = { dense: true, strided: false };

/** Sizes or strides of any rank as the kernel's four: the rows' first dim stays first. */
function padded(values: Shape, filler: number): number[] {
  const [first = filler, ...inner] = values.slice(0, -1);
  const missing = new Array<number>(RANK - 2 - inner.length).fill(filler);
  return [first, ...missing, ...inner, values[values.length - 1]];
}

export class FusedKernel {
  readonly source: SourceFile;
  private readonly code = new Code();
  private readonly stores: View[] = [];
  private isDense: boolean;

  /** It stores only what `isWanted` elsewhere. With `specialised`, the sizes are part of the source. */
  constructor(
    readonly group: Group,
    isWanted: StorageTest,
    specialised: boolean,
  ) {
    const { code } = this;
    this.isDense = group.columns % LANES === 0;
    const sizes = padded(group.shape, 1).with(0, group.rows);
    const space = specialised ? `{${sizes.join(', ')}}` : code.declare('Space', ...int64s(sizes));
    this.writeBody(isWanted);

    const sums = group.sums.map(({ of }, i) => ({ name: `sum${i}`, partial: `partial${i}`, of }));
    const declarations = [...code.declarations, ...sums.map(({ partial }) => `float* ${partial}`)];
    const names = declarations.map((declaration) => declaration.split(' ').at(-1));
    const lines = [
      '#include "gpu/fused.cuh"',
      'namespace ft::gpu::fused {',
      'template <bool kDense>',
      `FT_DEVICE void run(${declarations.join(', ')}) {`,
      `  Walk<kDense> walk(${space});`,
      ...sums.map(({ name }) => `  Lanes<float> ${name}{};`),
      '  while (walk.next_row()) {',
      ...code.statements.map((statement) => `    ${statement}`),
      '  }',
      ...sums.map(
        ({ name, partial, of }) =>
          `  walk.${of === 'all' ? 'finish_total' : 'finish_columns'}(${partial}, ${name});`,
      ),
      '}',
      ...Object.entries(ENTRIES).map(
        ([entry, dense]) =>
          `extern "C" __global__ void __launch_bounds__(${MAX_THREADS}) ${entry}(${declarations.join(', ')}) { run<${dense}>(${names.join(', ')}); }`,
      ),
      '}',
    ];
    this.source = { name: 'fused.cu', text: lines.join('\n') };
  }

  /** Every load comes first, so that all are in flight at once, and every store last. */
  private writeBody(isWanted: StorageTest): void {
    const { code } = this;
    const members = this.group.parts.map(({ member }) => member);
    const known: { view: View; value: Value }[] = [];
    const valueOf = (view: View): Value | undefined =>
      known.findLast((entry) => sameView(entry.view, view))?.value;

    const written = new Set<Storage>();
    for (const { reads, writes } of members) {
      for (const view of reads) {
        if (written.has(view.storage) || valueOf(view)) continue;
        const [primitive, operand] = this.access('load', view);
        known.push({ view, value: code.define(`${primitive}(${operand})`) });
      }
      for (const { storage } of writes) written.add(storage);
    }

    const latest = new Map<Storage, View>();
    let sums = 0;
    for (const member of members) {
      const { reads, writes } = member;
      const results = member.compute(code, reads.map(valueOf) as Value[]);
      writes.forEach((view, i) => {
        known.push({ view, value: code.define(`rounded<${STORED[view.dtype]}>(${results[i]})`) });
        latest.set(view.storage, view);
      });
      for (const term of results.slice(writes.length))
        code.statements.push(`walk.accumulate(sum${sums++}, ${term});`);
    }

    for (const view of latest.values()) {
      if (!isWanted(view.storage)) continue;
      const [primitive, operand] = this.access('store', view);
      code.statements.push(`${primitive}(${operand}, ${valueOf(view)});`);
      this.stores.push(view);
    }
  }

  private access(action: 'load' | 'store', view: View): [primitive: string, operand: string] {
    const strides = padded(
      view.strides.map((stride, dim) => (view.shape[dim] > 1 ? stride : 0)),
      0,
    );
    const perRow = strides[RANK - 1] === 0;
    if (!perRow) {
      this.isDense &&=
        strides[RANK - 1] === 1 && strides.slice(0, -1).every((stride) => stride % LANES === 0);
    }
    const pointer: Parameter = [perRow ? 'pointer' : 'widePointer', view];
    const operand = this.code.declare(
      `Operand<${STORED[view.dtype]}>`,
      pointer,
      ...int64s(strides),
    );
    return [`walk.${action}${perRow ? '_row' : ''}`, operand];
  }

  /** `module` is what `source` compiled to. */
  task(module: Module, device: Device, temporaries: Temporaries): Task {
    const { group } = this;
    const [dense, strided] = module.kernels(device, Object.keys(ENTRIES));
    const kernel = this.isDense ? dense : strided;
    const { grid, block } = geometryOf(group, device, kernel.registers);

    const partials = group.sums.map(({ of }): View => {
      const [bands, columns] = of === 'all' ? [grid[0] * grid[1], 1] : [grid[1], group.columns];
      const storage = temporaries.add(new Storage(device, bands * columns * BYTES.float32));
      const [shape, strides] = [
        [1, bands, columns],
        [0, columns, 1],
      ];
      return { storage, dtype: 'float32', offset: 0, shape, strides };
    });
    const parameters = [
      ...this.code.parameters,
      ...partials.map((partial): Parameter => ['pointer', partial]),
    ];
    const finishes = group.sums.map(({ out, scale }, i): Launch => ({
      kernel: 'Reduce',
      kind: 'sum',
      x: partials[i],
      out,
      scale,
    }));
    const call = { kernel, unaligned: strided, grid, block, parameters, startsEarly: true };
    const written = [...this.stores, ...partials, ...group.sums.map(({ out }) => out)];
    return taskOf(
      group.parts.map(({ task }) => task.name).join('+'),
      device,
      [generatedLaunch(call), ...finishes],
      written.map(({ storage }) => storage),
    );
  }
}
