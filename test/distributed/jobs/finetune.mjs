// Fine-tuning runs, each the same call in one process and on several ranks.
import * as ft from 'flashtrace';
import { finetune, loadModel, loadTokenizer } from 'flashtrace/models';
import { fixture } from '../../support/models.mjs';

const WORDS = 'the quick brown fox jumps over lazy dog'.split(' ');
const PAIRS = WORDS.map((prompt) => ({ prompt, chosen: ' lazy dog', rejected: ` ${prompt} fox` }));
const CHATS = fixture('lora', 'chats.jsonl');

/** With a batch of 2, one of 3 ranks has nothing to do. */
const RUNS = {
  experts: ['mixtral', { data: CHATS, batchSize: 2, lr: 1e-3 }],
  dpo: ['llama-3', { data: PAIRS, evalData: PAIRS, method: 'dpo', lora: { rank: 2 }, lr: 1e-2 }],
};

export async function tune(name, options) {
  const [model, own] = RUNS[name];
  return finetune(await loadModel(fixture(model), { device: 'cpu', dtype: 'float32' }), {
    tokenizer: await loadTokenizer(fixture('tokenizer')),
    ...{ steps: 4, microBatchTokens: 20, onProgress() {}, ...own, ...options },
  });
}

/** DPO is stopped after its second step, by the last rank alone. */
export async function onAllRanks(output) {
  const { rank, size } = ft.distributed.init({ device: 'cpu' });
  const stopper = new AbortController();
  const onProgress = ({ step }) => step === 2 && rank === size - 1 && stopper.abort();
  return {
    experts: await tune('experts'),
    dpo: await tune('dpo', { output, onProgress, signal: stopper.signal }),
  };
}
