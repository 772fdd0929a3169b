// What the checks and the meta function have found out about one kind of call of an op. It holds no
// memory, and serves every call whose tensors have the same types and whose other arguments are equal.
import type { Device } from '../../backend/device';
import { PreparedLaunch } from '../../backend/launch';
import { Storage } from '../../backend/storage';
import { BYTES, viewOf, type View } from '../../backend/view';
import { planHistory, type HistoryPlan } from '../autograd/history-plan';
import { expectRepresentable } from '../checks';
import { mode } from '../mode';
import { denseStrides, sameShape, spanOf } from '../shape';
import { placeholderOf, type Tensor } from '../tensor';
import { typeFor, type TensorType } from '../tensor-type';
import { commonDevice, listOf, mapTensors, type NamedTensor } from './arguments';
import { isNative, launchesOf, runKernel } from './kernels';
import type { Arguments, Op } from './registry';

export interface Output {
  readonly type: TensorType;
  /** For a view: how far after the start of its base it starts. */
  readonly offset: number;
  readonly bytes: number;
}

export class Signature {
  readonly device: Device;
  /** The tensor arguments, in order. */
  readonly inputs: readonly NamedTensor[];
  readonly outputs: readonly Output[];
  /** Whether the op gives an array. */
  readonly several: boolean;
  /** The place among the inputs of the one that the outputs are views of, or -1. */
  readonly base: number;
  readonly mutated: readonly number[];
  /** Undefined where no output gets a history. */
  readonly history: HistoryPlan | undefined;
  /** The arguments, with placeholders for the tensors. */
  private readonly template: Arguments;
  /** The inputs' offsets in the latest eager call, and its launches once those have come twice. */
  private offsets: readonly number[] | undefined;
  private launch: PreparedLaunch | undefined;

  constructor(
    readonly op: Op,
    args: Arguments,
    inputs: readonly NamedTensor[],
  ) {
    this.device = commonDevice(op, args, inputs);
    const specs = op.meta(args);
    this.several = Array.isArray(specs);
    this.base = inputs.findIndex(({ name }) => name === op.aliases);
    const start = this.base < 0 ? 0 : inputs[this.base].tensor.offset;
    this.outputs = listOf(specs).map((spec) => {
      const { shape, dtype, strides = denseStrides(shape), offset = 0 } = spec;
      expectRepresentable(op.name, shape);
      const type = typeFor(spec.device ?? this.device, dtype, shape, strides);
      return { type, offset: offset - start, bytes: spanOf(shape, strides) * BYTES[dtype] };
    });
    this.mutated = [...inputs.keys()].filter((i) => op.mutates?.includes(inputs[i].name));
    this.history = mode.grad ? planHistory(this, args, inputs) : undefined;
    this.inputs = inputs.map(({ name, index, tensor }) => ({
      name,
      index,
      tensor: placeholderOf(tensor.type),
    }));
    this.template = mapTensors(args, (_, place) => this.inputs[place].tensor);
  }

  /** The call's arguments by name, with these in the place of its tensors. */
  argumentsWith(inputs: readonly View[]): Arguments {
    return mapTensors(this.template, (_, place) => inputs[place] as Tensor);
  }

  resultOf<T>(outputs: readonly T[]): T | readonly T[] {
    return this.several ? outputs : outputs[0];
  }

  /** Runs the kernel now. */
  run(inputs: readonly Tensor[], outputs: readonly Tensor[]): void {
    const { op, device } = this;
    const offsets = inputs.map(({ offset }) => offset);
    const isRepeat = this.offsets !== undefined && sameShape(offsets, this.offsets);
    this.offsets = offsets;
    if (!isRepeat) this.launch = undefined;
    else if (!this.launch && isNative(op, device)) this.launch = this.prepare(inputs, outputs);
    if (this.launch && !mode.timer) this.launch.run(inputs, outputs);
    else runKernel(op, this.argumentsWith(inputs), this.resultOf(outputs), device);
  }

  private prepare(inputs: readonly Tensor[], outputs: readonly Tensor[]): PreparedLaunch {
    const { op, device } = this;
    // A storage for each, since a later call's inputs need not share memory as these do.
    const apart = (tensor: Tensor): View => ({
      ...viewOf(tensor),
      storage: new Storage(tensor.device, tensor.storage.bytes),
    });
    const [given, made] = [inputs.map(apart), outputs.map(apart)];
    const launches = launchesOf(op, this.argumentsWith(given), this.resultOf(made), device);
    return new PreparedLaunch(device, launches, [...given, ...made]);
  }
}
