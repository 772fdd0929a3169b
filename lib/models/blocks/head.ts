// The layer from hidden states to logits, which may share its weight with the embeddings.
import * as ft from '../..';
import type { Placement, PretrainedModel } from '../model';
import { linear } from './layers';

export function languageHead(
  embeddings: ft.nn.Embedding,
  tied: boolean,
  at: Placement,
): ft.nn.Linear {
  const { embeddingDim, numEmbeddings, weight } = embeddings;
  const head = linear(embeddingDim, numEmbeddings, false, tied ? { device: 'meta' } : at);
  if (tied) head.weight = weight;
  return head;
}

export function logitsOf(head: ft.nn.Linear, hidden: ft.Tensor, at?: ft.Tensor): ft.Tensor {
  return head.forward(at ? ft.embedding(at, hidden.flatten(0, 1)) : hidden);
}

/** Files hold a tied weight under either name or both. As in `transformers`, two that differ are untied. */
export function resolveTie(
  model: PretrainedModel & { lm_head: ft.nn.Linear },
  stored: ft.nn.StateDict,
): ft.nn.StateDict {
  const { weight } = model.inputEmbeddings;
  if (model.lm_head.weight !== weight) return stored;
  const [[name]] = model.namedParameters().filter(([, parameter]) => parameter === weight);
  const held = [name, 'lm_head.weight'].filter((key) => key in stored).map((key) => stored[key]);
  if (held.length === 0) return stored;
  if (held.length === 1 || areEqual(held[0], held[1]))
    return { ...stored, [name]: held[0], 'lm_head.weight': held[0] };
  model.lm_head = languageHead(model.inputEmbeddings, false, { device: 'meta' });
  model.amendConfig({ tie_word_embeddings: false });
  return stored;
}

function areEqual(a: ft.Tensor, b: ft.Tensor): boolean {
  if (a.shape.join() !== b.shape.join()) return false;
  return a.device === 'meta' || ft.scope(() => Number(a.sub(b).abs().max().item()) === 0);
}
