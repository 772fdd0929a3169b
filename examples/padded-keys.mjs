// An attention layer over padded keys, whose lengths change on each call. With the lengths in a
// tensor it is one graph. Reading them to the host breaks the graph there, and still compiles once.
//   node examples/padded-keys.mjs [device]
import { realpathSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import * as ft from 'flashtrace';

const [BATCH, LENGTH, WIDTH, HEADS] = [8, 100, 128, 8];
const { BlockDiagonalCausalWithOffsetPaddedKeysMask } = ft.attnBias;

export class PaddedKeysAttention extends ft.nn.Module {
  constructor({ readsLengths }) {
    super();
    this.readsLengths = readsLengths;
    this.qkv = new ft.nn.Linear(WIDTH, 3 * WIDTH);
    this.output = new ft.nn.Linear(WIDTH, WIDTH);
    this.dropout = new ft.nn.Dropout(0.2);
  }

  forward(x, lengths) {
    const packed = [1, BATCH * LENGTH, 3, HEADS, WIDTH / HEADS];
    const [q, k, v] = this.qkv.forward(x).reshape(packed).unbind(2);
    // Queries lie end to end and keys in slots of LENGTH. The rows after the last query give 0.
    const seqlens = this.readsLengths ? lengths.toArray() : lengths;
    const attnBias = BlockDiagonalCausalWithOffsetPaddedKeysMask.fromSeqlens({
      qSeqlen: seqlens,
      kvPadding: LENGTH,
      kvSeqlen: seqlens,
    });
    const mixed = ft.memoryEfficientAttention(q, k, v, { attnBias });
    return this.dropout.forward(this.output.forward(mixed.reshape(x.shape)));
  }
}

/** A layer, its eager training step, and a source of that step's arguments. */
export function training(device, { readsLengths }) {
  ft.manualSeed(0);
  const layer = new PaddedKeysAttention({ readsLengths }).to(device);
  const optimizer = new ft.optim.AdamW(layer.parameters(), { lr: 3e-3 });
  const step = (x, lengths) => {
    optimizer.zeroGrad();
    const loss = ft.mseLoss(layer.forward(x, lengths), ft.onesLike(x));
    loss.backward();
    optimizer.step();
    return loss;
  };
  const batch = () => [
    ft.randn([BATCH, LENGTH, WIDTH], { device }),
    ft.randint(10, LENGTH, [BATCH], { device }),
  ];
  return { layer, step, batch };
}

function main(device = ft.bestDevice()) {
  for (const readsLengths of [false, true]) {
    console.log(readsLengths ? '\nWith lengths.toArray():' : 'With the lengths in a tensor:');
    const { layer, step, batch } = training(device, { readsLengths });
    console.log(ft.explain(layer)(...batch()));
    const compiled = ft.compile(step, { fullgraph: !readsLengths });
    for (let i = 1; i <= 20; i++) {
      const loss = ft.scope(() => compiled(...batch()).item());
      if (i % 5 === 0) console.log(`step ${i}: loss ${loss.toFixed(4)}`);
    }
    console.log(compiled.stats);
  }
}

if (realpathSync(process.argv[1] ?? '.') === fileURLToPath(import.meta.url)) main(process.argv[2]);
