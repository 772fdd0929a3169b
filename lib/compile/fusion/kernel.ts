// A group's kernel on a GPU, and its launches.
import type { SourceFile } from '../../backend/addon-types';
import type { Module } from '../../backend/code';
import type { Device } from '../../backend/device';
import { generatedLaunch, type Parameter } from '../../backend/generated-launch';
import type { Launch } from '../../backend/kernels/launch';
import { Storage } from '../../backend/storage';
import { BYTES, type View } from '../../backend/view';
import { ENTRIES, RowKernel } from '../../ir/emit-rows';
import { geometryOf } from '../../ir/geometry';
import { taskOf, type StorageTest, type Task } from '../passes/task';
import type { Temporaries } from '../passes/temporaries';
import { compose } from './compose';
import type { Group } from './group';

export class FusedKernel {
  readonly source: SourceFile;
  private readonly code: RowKernel;
  private readonly stored: readonly View[];

  /** It stores only what `isWanted` elsewhere. With `specialised`, the sizes are part of the source. */
  constructor(
    readonly group: Group,
    isWanted: StorageTest,
    specialised: boolean,
  ) {
    const { expression, stored } = compose(group, isWanted);
    this.code = new RowKernel(expression, specialised);
    this.source = this.code.source;
    this.stored = stored;
  }

  /** `module` is what `source` compiled to. */
  task(module: Module, device: Device, temporaries: Temporaries): Task {
    const { group } = this;
    const [dense, strided] = module.kernels(device, ENTRIES);
    const kernel = this.code.isDense ? dense : strided;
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
    const written = [...this.stored, ...partials, ...group.sums.map(({ out }) => out)];
    return taskOf(
      group.name,
      device,
      [generatedLaunch(call), ...finishes],
      written.map(({ storage }) => storage),
    );
  }
}
