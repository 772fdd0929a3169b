// LoRA: the weights are frozen, and chosen linear layers each learn a change of low rank.
import * as ft from '..';
import { Conv1D } from './blocks/layers';
import { expect, kind, KINDS, listOf, readOptions, show, wholeNumber } from './checks';
import { PretrainedModel } from './model';
import { expectNotQuantized } from './quantized/layer';
import { projectionsOf, slotsOf, type Projection, type Slot } from './slots';
import { asOwn } from './snapshot';

export interface LoraOptions {
  /** 16 by default. */
  rank?: number;
  /** The change is multiplied by `alpha / rank`. Twice the rank by default. */
  alpha?: number;
  /** On the adapters' inputs. 0 by default. */
  dropout?: number;
  /**
   * The ends of the layers' names, such as `'q_proj'`. By default every linear layer is adapted,
   * except the output layer and a mixture's routers and stacked experts.
   */
  targetModules?: readonly string[];
}

export const LORA_OPTIONS = {
  rank: wholeNumber(1, 4096),
  alpha: KINDS.positive,
  dropout: KINDS.rate,
  targetModules: listOf(KINDS.name),
};

type LoraSettings = Required<Omit<LoraOptions, 'targetModules'>>;

/** The frozen parameters keep their names, and the adapter's have those of `peft`. */
export class Adapted extends ft.nn.Module {
  weight: ft.nn.Parameter;
  bias: ft.nn.Parameter | null;
  lora_A: ft.nn.Linear;
  lora_B: ft.nn.Linear;
  readonly #base: Projection;

  constructor(
    base: Projection,
    readonly settings: LoraSettings,
    device = base.weight.device,
  ) {
    super();
    this.#base = base;
    ({ weight: this.weight, bias: this.bias } = base);
    this.lora_A = new ft.nn.Linear(base.inFeatures, settings.rank, { bias: false, device });
    this.lora_B = new ft.nn.Linear(settings.rank, base.outFeatures, { bias: false, device });
    ft.nn.init.zeros_(this.lora_B.weight);
    asOwn(this);
  }

  get base(): Projection {
    return this.#base;
  }

  forward(x: ft.Tensor): ft.Tensor {
    const { rank, alpha, dropout } = this.settings;
    const weight = this.#base instanceof Conv1D ? this.weight.transpose(0, 1) : this.weight;
    const input = dropout ? ft.dropout(x, { p: dropout, training: this.training }) : x;
    // The adapters stay in float32 beside 16-bit weights, so that small steps add up.
    const narrow = ft.linear(input, this.lora_A.weight.to(x.dtype)).mul(alpha / rank);
    return ft.linear(x, weight, this.bias).add(ft.linear(narrow, this.lora_B.weight.to(x.dtype)));
  }

  merged(): Projection {
    const { weight, lora_A, lora_B, settings } = this;
    ft.scope(() =>
      ft.noGrad(() => {
        const change = lora_B.weight.matmul(lora_A.weight).mul(settings.alpha / settings.rank);
        weight.copy_(weight.add(this.#base instanceof Conv1D ? change.transpose(0, 1) : change));
      }),
    );
    return this.#base.train(this.training);
  }
}

export const adaptersOf = (model: ft.nn.Module): Slot<Adapted>[] =>
  slotsOf(model, (layer) => layer instanceof Adapted);

export const endsWith = (name: string, end: string): boolean => `.${name}`.endsWith(`.${end}`);

export const MODULE = kind<ft.nn.Module>('a module', (value) => value instanceof ft.nn.Module);

export function expectNoLora(where: string, model: ft.nn.Module): void {
  if (adaptersOf(model).length > 0)
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      `${where}: the model already has LoRA. Call mergeLora first`,
    );
}

/** What each model trained before it had adapters. */
const frozenBy = new WeakMap<ft.nn.Module, ft.nn.Parameter[]>();

export function attachLora(
  model: ft.nn.Module,
  targets: readonly Slot<Projection>[],
  settings: LoraSettings,
  device?: ft.Device,
): void {
  const trained = model.parameters().filter(({ requiresGrad }) => requiresGrad);
  const adapted = targets.map(({ layer }) =>
    new Adapted(layer, settings, device).train(layer.training),
  );
  for (const parameter of trained) [parameter.grad, parameter.requiresGrad] = [null, false];
  targets.forEach(({ owner, field }, i) => (owner[field] = adapted[i]));
  frozenBy.set(model, trained);
}

/** Freezes a model, and gives its linear layers float32 adapters that start by changing nothing. */
export function addLora<M extends ft.nn.Module>(model: M, options?: LoraOptions): M {
  expectNoLora('addLora', expect('addLora', 'model', model, MODULE));
  expectNotQuantized('addLora', model);
  const {
    rank = 16,
    alpha = 2 * rank,
    dropout = 0,
    targetModules,
  } = readOptions('addLora', options, LORA_OPTIONS);
  const all = projectionsOf(model);
  const targets = all.filter(
    ({ name }) => targetModules?.some((end) => endsWith(name, end)) ?? true,
  );
  const unmatched = targetModules?.find((end) => !all.some(({ name }) => endsWith(name, end)));
  if (unmatched !== undefined || targets.length === 0) {
    const fields = [...new Set(all.map(({ field }) => field))].join(', ') || 'none';
    throw new ft.FlashtraceError(
      'INVALID_ARGUMENT',
      `addLora: targetModules must name the model's linear layers (${fields}), but got ${show(unmatched ?? targetModules)}`,
    );
  }
  attachLora(model, targets, { rank, alpha, dropout });
  return model;
}

/** Adds each adapter's change to its weight. That leaves an ordinary model, which is not frozen. */
export function mergeLora<M extends ft.nn.Module>(model: M): M {
  const adapters = adaptersOf(expect('mergeLora', 'model', model, MODULE));
  if (adapters.length === 0)
    throw new ft.FlashtraceError('INVALID_ARGUMENT', 'mergeLora: the model has no LoRA');
  for (const { owner, field, layer } of adapters) owner[field] = layer.merged();
  for (const parameter of frozenBy.get(model) ?? []) parameter.requiresGrad = true;
  if (model instanceof PretrainedModel) model.storedAt = undefined;
  return model;
}
