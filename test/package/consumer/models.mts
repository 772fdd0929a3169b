import { Engine, finetune, loadModel, loadTokenizer } from 'flashtrace/models';
import { serve } from 'flashtrace/serve';

const model = await loadModel('folder', { dtype: 'bfloat16' });
const tokenizer = await loadTokenizer('folder');
const { losses } = await finetune(model, { tokenizer, data: 'chats.jsonl', lora: { rank: 16 } });
export const last: number | undefined = losses.at(-1);

const engine = new Engine(model, { tokenizer });
export const text: string = (await engine.generate([{ role: 'user', content: 'Hello' }])).text;
// @ts-expect-error: options are in camelCase.
await engine.generate('Hello', { max_new_tokens: 5 });

export const url: string = (await serve(engine, { port: 0 })).url;
