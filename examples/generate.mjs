// Continues prompts with a GPT-2 or a Llama in Hugging Face's layout, through a paged cache.
//   node examples/generate.mjs FOLDER PROMPT... [--help]
import { runCommand } from './pretrained/command.mjs';
import { loadModel, loadTokenizer } from './pretrained/folder.mjs';
import { generate } from './pretrained/generation.mjs';

const DEFAULTS = { tokens: 50, temperature: 0.8, 'top-k': 40 };

await runCommand(['FOLDER', 'PROMPT...'], DEFAULTS, async ([folder, ...texts], flags) => {
  const tokenizer = await loadTokenizer(folder);
  const { model, config } = await loadModel(folder, flags);
  const prompts = texts.map((text) => tokenizer.encode(text).ids);
  const outputs = await generate(model, prompts, flags.tokens, {
    temperature: flags.temperature,
    topK: flags['top-k'],
    stops: [config.eos_token_id ?? []].flat(),
  });
  for (const [i, output] of outputs.entries())
    console.log(tokenizer.decode([...prompts[i], ...output], { skip_special_tokens: true }));
});
