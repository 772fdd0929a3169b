// A kernel that is yet to be compiled, and the task that it becomes.
import type { SourceFile } from '../../backend/addon-types';
import type { Module } from '../../backend/code';
import type { Device } from '../../backend/device';
import type { Launch } from '../../backend/kernels/launch';
import type { View } from '../../backend/view';
import { RowKernel } from '../../ir/emit-rows';
import { viewsBy, type Expression } from '../../ir/expr';
import { rowLaunches } from '../../ir/launch-rows';
import type { Sum } from '../../ir/rows';
import { taskOf, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import type { Group } from './group';

interface Code {
  readonly source: SourceFile;
  /** `module` is what the source compiled to. The `partials` are new, and have no memory yet. */
  launches(module: Module, device: Device): { launches: Launch[]; partials: View[] };
}

/** By a unit's place: the kernels in its stead, or null if another kernel has taken it on. */
export type Kernels = Map<number, GeneratedKernel | GeneratedKernel[] | null>;

export const writtenBy = (expression: Expression, sums: readonly Sum[]): View[] => [
  ...viewsBy(expression, 'write'),
  ...sums.map(({ out }) => out),
];

export class GeneratedKernel {
  readonly source: SourceFile;

  constructor(
    readonly name: string,
    private readonly code: Code,
    readonly written: readonly View[],
  ) {
    this.source = code.source;
  }

  task(module: Module, device: Device, temporaries: Temporaries): Task {
    const { launches, partials } = this.code.launches(module, device);
    for (const { storage } of partials) temporaries.add(storage);
    const written = [...this.written, ...partials];
    return taskOf(
      this.name,
      device,
      launches,
      written.map(({ storage }) => storage),
    );
  }
}

export function rowKernel(
  { name, sums }: Group,
  expression: Expression,
  specialised: boolean,
): GeneratedKernel {
  const rows = new RowKernel(expression, sums, specialised);
  const code = { source: rows.source, launches: rowLaunches.bind(undefined, rows) };
  return new GeneratedKernel(name, code, writtenBy(expression, sums));
}
