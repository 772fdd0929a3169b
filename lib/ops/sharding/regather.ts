// Keeps a gathered parameter from living until the backward pass, which gathers it again.
import { Storage } from '../../backend/storage';
import { viewOf } from '../../backend/view';
import type { Node } from '../../core/autograd/history';
import { save } from '../../core/autograd/record';
import { temporaries } from '../../core/scope';
import type { Tensor } from '../../core/tensor';

export interface Gathering {
  readonly shard: Tensor;
  readonly whole: Tensor;
  readonly gather: (shard: Tensor) => Tensor;
}

/** Has `node` save the shard in place of whatever shows the whole. */
export function regatherFor(node: Node, { shard, whole, gather }: Gathering): void {
  const released = node.saved.filter(({ tensor }) => tensor.storage === whole.storage);
  if (released.length === 0 || whole.storage === shard.storage) return;
  const kept = save(released[0].name, shard);
  node.saved = [...node.saved.filter((saved) => !released.includes(saved)), kept];

  const nowhere = new Storage(shard.device, 0);
  const show = (storage: Storage): void =>
    released.forEach(({ tensor }) => tensor.point({ ...viewOf(tensor), storage }));
  show(nowhere);
  const { derivative, prefetch } = node;
  let isShown = false;
  const regather = (): void => {
    if (!isShown) temporaries(() => show(gather(kept.tensor).storage));
    isShown = true;
  };
  node.signature = undefined;
  node.prefetch = () => {
    prefetch?.();
    // A checkpoint has yet to recompute the shard's cast.
    if (!kept.tensor.storage.fake) regather();
  };
  node.derivative = (grads, needed, own) => {
    regather();
    try {
      return derivative(grads, needed, own);
    } finally {
      show(nowhere);
      isShown = false;
    }
  };
}
