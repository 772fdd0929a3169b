// A group's kernel on a GPU, and its launches.
import type { SourceFile } from '../../backend/addon-types';
import type { Module } from '../../backend/code';
import type { Device } from '../../backend/device';
import { RowKernel } from '../../ir/emit-rows';
import { viewsBy, type Expression } from '../../ir/expr';
import { rowLaunches } from '../../ir/launch-rows';
import { taskOf, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import type { Group } from './group';

export class FusedKernel {
  readonly source: SourceFile;
  private readonly code: RowKernel;

  /** With `specialised`, the sizes are part of the source. */
  constructor(
    readonly group: Group,
    expression: Expression,
    specialised: boolean,
  ) {
    this.code = new RowKernel(expression, group.sums, specialised);
    this.source = this.code.source;
  }

  /** `module` is what `source` compiled to. */
  task(module: Module, device: Device, temporaries: Temporaries): Task {
    const { code, group } = this;
    const { launches, partials } = rowLaunches(code, module, device);
    for (const { storage } of partials) temporaries.add(storage);
    const sums = group.sums.map(({ out }) => out);
    const written = [...viewsBy(code.expression, 'write'), ...partials, ...sums];
    return taskOf(
      group.name,
      device,
      launches,
      written.map(({ storage }) => storage),
    );
  }
}
