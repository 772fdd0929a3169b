// The frame of an encoder, bare or with a head that classifies texts or tokens.
import * as ft from '../..';
import { KINDS, listOf } from '../checks';
import { PretrainedModel, type ForwardOptions } from '../model';
import type { Settings } from '../settings';

export type Task = 'none' | 'texts' | 'tokens';

export abstract class Encoder extends PretrainedModel {
  readonly task: Task;

  /** The last hidden states, `[batch, length, width]`. */
  abstract encode(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor;

  protected abstract classify(hidden: ft.Tensor, attentionMask?: ft.Tensor): ft.Tensor;

  /** `prefix` starts the names of the family's classes in `transformers`. */
  constructor(settings: Settings, prefix: string) {
    super(settings.values);
    const [name = `${prefix}Model`] =
      settings.optional('architectures', listOf(KINDS.string)) ?? [];
    const tasks: Record<string, Task> = {
      [`${prefix}Model`]: 'none',
      [`${prefix}ForMaskedLM`]: 'none',
      [`${prefix}ForPreTraining`]: 'none',
      [`${prefix}ForSequenceClassification`]: 'texts',
      [`${prefix}ForTokenClassification`]: 'tokens',
    };
    this.task = settings.with({ architectures: name }).choose('architectures', tasks);
    // The heads of pretraining are left out, as `AutoModel` leaves them out.
    if (this.task === 'none') this.amendConfig({ architectures: [`${prefix}Model`] });
  }

  forward(ids: ft.Tensor, options?: ForwardOptions): ft.Tensor {
    if (this.task === 'texts' && options?.segmentIds)
      throw new ft.FlashtraceError(
        'NOT_SUPPORTED',
        'forward: a classifier of texts takes one text in a row, and no segmentIds',
      );
    return ft.scope(() => {
      const hidden = this.encode(ids, options);
      return this.task === 'none' ? hidden : this.classify(hidden, options?.attentionMask);
    });
  }
}

export const labelCount = (settings: Settings): number =>
  Object.keys(settings.optional('id2label', KINDS.object) ?? {}).length ||
  (settings.optional('num_labels', KINDS.count) ?? 2);

/** The mean over each row's tokens, without its padding. */
export function meanOverTokens(hidden: ft.Tensor, attentionMask?: ft.Tensor): ft.Tensor {
  if (!attentionMask) return hidden.mean(1);
  const weights = attentionMask.ne(0).to('float32').unsqueeze(-1);
  return hidden.to('float32').mul(weights).sum(1).div(weights.sum(1)).to(hidden.dtype);
}
