// Fine-tunes a GPT-2 or a Llama in Hugging Face's layout on a text file, and writes a new folder.
//   node examples/fine-tune.mjs FOLDER TEXT OUTPUT [--lora RANK] [--help]
import { mkdirSync, readdirSync } from 'node:fs';
import * as ft from 'flashtrace';
import { runCommand } from './pretrained/command.mjs';
import { loadModel, loadTokenizer, readText, saveModel } from './pretrained/folder.mjs';
import { addLora, mergeLora } from './pretrained/lora.mjs';
import { fineTune } from './pretrained/training.mjs';

const DEFAULTS = { steps: 100, batch: 4, length: 256, accumulate: 1, lr: 5e-5, lora: 0 };

await runCommand(['FOLDER', 'TEXT', 'OUTPUT'], DEFAULTS, async ([folder, file, output], flags) => {
  const { device, dtype, length, lora } = flags;
  mkdirSync(output, { recursive: true });
  if (readdirSync(output).length > 0) throw new Error(`${output} must be a new or empty folder`);
  const { ids } = (await loadTokenizer(folder)).encode(await readText(file));
  if (ids.length <= length)
    throw new Error(`${file} has ${ids.length} tokens, and --length ${length} needs more`);

  // Weights that learn stay in float32, and autocast lowers them. Frozen ones need not.
  const { model, config } = await loadModel(folder, { device, dtype: lora ? dtype : 'float32' });
  if (length > model.sizes.context)
    throw new Error(
      `--length must be at most the model's ${model.sizes.context}, but got ${length}`,
    );
  if (lora && config.model_type !== 'llama') throw new Error('--lora needs a Llama');
  if (lora) addLora(model, lora);

  let step = 0;
  for await (const loss of fineTune(model, ft.tensor(ids, { dtype: 'int32', device }), flags)) {
    console.log(`step ${++step}  loss ${loss.toFixed(4)}`);
    if (!Number.isFinite(loss)) throw new Error('The loss is not finite. Try a smaller --lr');
  }
  if (lora) mergeLora(model);
  await saveModel(output, model, folder);
});
