// Where FLASHTRACE_PYTHON is set, transformers and peft load what was saved.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import * as ft from 'flashtrace';
import { addLora, loadModel, saveModel } from 'flashtrace/models';
import { scratchFolder } from '../support/folder.mjs';
import { assertNear, fixture, idsOf, MODEL_NAMES } from '../support/models.mjs';

const IDS = [[5, 9, 20, 7, 33, 12]];

const PROGRAM = `
import json, sys, peft, torch, transformers
outputs = []
for model_folder, adapter_folder, base_folder in json.loads(sys.argv[1]):
    def load(folder):
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    ids = torch.tensor(${JSON.stringify(IDS)})
    for model in load(model_folder), peft.PeftModel.from_pretrained(load(base_folder), adapter_folder):
        more = dict(decoder_input_ids=ids) if model.config.is_encoder_decoder else {}
        outputs.append(model(input_ids=ids, **more)[0].flatten().tolist())
print(json.dumps(outputs))`;

describe('saved models, in Python', () => {
  const at = scratchFolder();

  it('give the same outputs in transformers, and their adapters in peft', async function () {
    const python = process.env.FLASHTRACE_PYTHON;
    if (!python) this.skip();
    const ours = [];
    for (const name of MODEL_NAMES) {
      const model = await loadModel(fixture(name));
      const options = { decoderIds: name.startsWith('t5') ? idsOf(IDS) : undefined };
      await saveModel(at(name), model);
      ours.push([name, model.forward(idsOf(IDS), options)]);
      for (const [key, parameter] of addLora(model, { rank: 2 }).namedParameters())
        if (key.includes('lora_B')) ft.nn.init.normal_(parameter, { std: 0.1 });
      await saveModel(at(`${name}-lora`), model);
      ours.push([`${name} with LoRA`, model.forward(idsOf(IDS), options)]);
    }
    const folders = MODEL_NAMES.map((name) => [at(name), at(`${name}-lora`), fixture(name)]);
    const theirs = JSON.parse(
      execFileSync(python, ['-c', PROGRAM, JSON.stringify(folders)], { stdio: 'pipe' }),
    );
    assert.equal(theirs.length, ours.length);
    ours.forEach(([label, output], i) => assertNear(output, theirs[i], 1e-4, label));
  });
});
