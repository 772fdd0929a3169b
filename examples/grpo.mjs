// @ts-check
// Reinforcement learning with GRPO, in which one model both samples and trains. A small Llama is
// rewarded for counting on from its prompt, and the engine sees each update with no copy.
//   node examples/grpo.mjs [device]
import * as ft from 'flashtrace';
import { createModel, Engine } from 'flashtrace/models';

const device = /** @type {ft.Device} */ (process.argv[2] ?? ft.bestDevice());
const [DIGITS, GROUP, LENGTH, STEPS, UPDATES, CLIP] = [8, 8, 4, 20, 2, 0.2];

ft.manualSeed(0);
ft.setBatchInvariant(true); // So that the sampler's log-probabilities are the trainer's.
const config = {
  model_type: 'llama',
  vocab_size: DIGITS,
  hidden_size: 32,
  intermediate_size: 64,
  num_hidden_layers: 1,
  num_attention_heads: 2,
  max_position_embeddings: 16,
};
const model = createModel(config, { device });
const engine = new Engine(model, { maxBatchSize: DIGITS * GROUP });
const optimizer = new ft.optim.AdamW(model.parameters(), { lr: 0.01 });

/** @type {(row: number[]) => number} */
const rewardOf = (row) =>
  row.slice(1).filter((id, i) => id === (row[i] + 1) % DIGITS).length / LENGTH;

/** A group of answers to each digit. */
async function sample() {
  const options = { n: GROUP, maxNewTokens: LENGTH, temperature: 1, stopTokens: [] };
  const groups = await Promise.all(
    Array.from({ length: DIGITS }, (_, digit) => engine.generate([digit], options)),
  );
  return groups.flatMap(({ choices }, digit) =>
    choices.map(({ tokens, logprobs }) => ({ row: [digit, ...tokens], logprobs })),
  );
}

/** @type {(rows: ft.Tensor) => ft.Tensor} */
const logprobsOf = (rows) =>
  model
    .forward(rows.narrow(1, 0, LENGTH))
    .logSoftmax(-1)
    .gather(2, rows.narrow(1, 1, LENGTH).unsqueeze(2))
    .squeeze(2);

for (let step = 0; step <= STEPS; step++) {
  const answers = await sample();
  ft.scope(() => {
    const rows = ft.tensor(
      answers.map(({ row }) => row),
      { dtype: 'int32', device },
    );
    const sampled = ft.tensor(
      answers.map(({ logprobs }) => logprobs),
      { device },
    );
    const rewards = ft.tensor(
      answers.map(({ row }) => rewardOf(row)),
      { shape: [DIGITS, GROUP], device },
    );
    if (step % 5 === 0) {
      const gap = logprobsOf(rows).sub(sampled).abs().max().item();
      console.log(
        `step ${step}: reward ${rewards.mean().item().toFixed(2)}, sampler and trainer differ by ${gap}`,
      );
    }

    // An answer is compared with the others of its group, so no model of values is needed.
    const advantages = rewards
      .sub(rewards.mean(1, { keepdim: true }))
      .div(rewards.std(1, { keepdim: true }).add(1e-4))
      .view([-1, 1]);
    for (let update = 0; update < UPDATES; update++) {
      const ratios = logprobsOf(rows).sub(sampled).exp();
      const clipped = ratios.clamp(1 - CLIP, 1 + CLIP);
      optimizer.zeroGrad();
      ratios.mul(advantages).minimum(clipped.mul(advantages)).mean().neg().backward();
      optimizer.step();
    }
  });
}
