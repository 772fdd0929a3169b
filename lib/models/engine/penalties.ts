// What changes float32 scores `[rows, vocabulary]` before a draw. Settings are `[rows, 1]`. A row whose
// setting is off passes through unchanged, so no row depends on another.
import * as ft from '../..';
import { withUnread } from './runner';

/** Each row's `tokens`, the `last` as `lastTokenOf` gives it, their counts, and the penalties. */
export type Penalties<T> = Record<
  'tokens' | 'last' | 'promptLengths' | 'lengths' | 'repetition' | 'presence' | 'frequency',
  T
>;

export function penalise(scores: ft.Tensor, by: Penalties<ft.Tensor>, drawn: ft.Tensor): ft.Tensor {
  const places = ft.arange(by.tokens.shape[1], { device: scores.device });
  const last = withUnread(by.last.to('int32'), drawn);
  const tokens = ft.where(places.eq(by.lengths.sub(1)), last, by.tokens.to('int32'));
  const count = (which: ft.Tensor): ft.Tensor =>
    ft.zerosLike(scores).scatterAdd(1, tokens, which.to('float32'));
  const isToken = places.lt(by.lengths);
  const answered = count(isToken.and(places.ge(by.promptLengths)));
  const lowered = ft.where(scores.gt(0), scores.div(by.repetition), scores.mul(by.repetition));
  return ft
    .where(count(isToken).gt(0), lowered, scores)
    .sub(ft.where(answered.gt(0), by.presence.add(answered.mul(by.frequency)), 0))
    .nanToNum();
}

/** `allowed` is int32, with a bit for each token. */
export function constrain(scores: ft.Tensor, allowed: ft.Tensor): ft.Tensor {
  const shifts = ft.arange(32, { device: scores.device });
  const bits = allowed.unsqueeze(2).bitwiseRightShift(shifts).bitwiseAnd(1).flatten(1);
  return scores.maskedFill(bits.narrow(1, 0, scores.shape[1]).eq(0), -Infinity);
}
