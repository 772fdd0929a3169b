import assert from 'node:assert/strict';
import { mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import * as ft from 'flashtrace';
import {
  addLora,
  createModel,
  Engine,
  loadAdapter,
  loadModel,
  loadTokenizer,
  mergeLora,
  saveModel,
} from 'flashtrace/models';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import {
  assertNear,
  copyModel,
  editJson,
  expectedOf,
  fixture,
  idsOf,
  readJson,
} from '../support/models.mjs';
import { inChild } from '../support/process.mjs';

const IDS = idsOf([[5, 9, 20, 7, 33, 12]]);

describe("a model's folder", () => {
  const at = scratchFolder();
  let copies = 0;
  const copy = (name, changes) => copyModel(name, at(`copy-${copies++}`), changes);
  const logitsOf = async (folder) => (await loadModel(folder)).forward(IDS);
  async function rewrite(folder, change) {
    await ft.save(join(folder, 'model.safetensors'), change(await ft.load(folder)));
    return folder;
  }
  const renamed = (rename) => (state) =>
    Object.fromEntries(Object.entries(state).map(([name, tensor]) => [rename(name), tensor]));

  it('keeps its chat template, end tokens and dtype through a save', async () => {
    const source = copy('llama-3');
    editJson(join(source, 'generation_config.json'), { eos_token_id: [0, 7] });
    await saveModel(at('saved'), await loadModel(source));
    for (const name of ['chat_template.jinja', 'tokenizer.json', 'tokenizer_config.json'])
      assert.deepEqual(readFileSync(at('saved', name)), readFileSync(join(source, name)));
    assert.deepEqual(readJson(at('saved', 'generation_config.json')).eos_token_id, [0, 7]);
    assert.equal(readJson(at('saved', 'config.json')).dtype, 'bfloat16');
    await saveModel(at('saved'), await loadModel(source), { dtype: 'float32' });
    assert.equal((await ft.load(at('saved')))['model.norm.weight'].dtype, 'float32');
  });

  it('is saved with its floats as floats, which transformers insists on', async () => {
    await saveModel(at('saved'), await loadModel(fixture('gemma2')));
    const text = readFileSync(at('saved', 'config.json'), 'utf8');
    assert.match(text, /"final_logit_softcapping": 3\.0,/);
    assert.match(text, /"query_pre_attn_scalar": 5,/);
  });

  it('prefers rope_scaling to rope_parameters, as transformers does', async () => {
    const { rope_parameters: right } = readJson(fixture('mistral', 'config.json'));
    const folder = copy('mistral', {
      rope_scaling: right,
      rope_parameters: { rope_type: 'default', rope_theta: 7 },
    });
    assertNear(await logitsOf(folder), await logitsOf(fixture('mistral')));
  });

  it("takes llama3's original length from max_position_embeddings where it is absent", async () => {
    const { rope_parameters: rope } = readJson(fixture('llama-3', 'config.json'));
    const folder = copy('llama-3', {
      max_position_embeddings: 32,
      rope_parameters: { ...rope, original_max_position_embeddings: undefined },
    });
    assertNear(await logitsOf(folder), await logitsOf(fixture('llama-3')));
  });

  it('reads the keys of older releases of transformers', async () => {
    const older = { rope_parameters: undefined, layer_types: undefined };
    const linear = { rope_theta: 100, rope_scaling: { type: 'linear', factor: 4 } };
    for (const [name, changes] of Object.entries({
      mistral: linear,
      gemma2: {},
      gemma3: {
        rope_theta: 100,
        rope_scaling: { rope_type: 'linear', factor: 4 },
        rope_local_base_freq: 30,
        sliding_window_pattern: 2,
      },
      qwen2: {},
      mixtral: {},
      'qwen3-moe': { num_experts: 4, num_local_experts: undefined },
      phi3: {
        rope_theta: 100,
        partial_rotary_factor: 0.5,
        rope_scaling: { type: 'su', short_factor: [1, 1.5], long_factor: [2, 5] },
      },
      modernbert: {},
    })) {
      const { ids, output } = await expectedOf(name);
      assertNear(
        (await loadModel(copy(name, { ...older, ...changes }))).forward(ids),
        output,
        1e-4,
        name,
      );
    }
  });

  it('reads the names of the first files of GPT-2 and BERT', async () => {
    const gpt2 = await rewrite(copy('gpt2'), (state) => ({
      ...renamed((name) => name.replace('transformer.', ''))(state),
      'h.0.attn.bias': ft.ones([1]),
    }));
    assertNear(await logitsOf(gpt2), await logitsOf(fixture('gpt2')));
    const bert = await rewrite(copy('bert', { architectures: ['BertForMaskedLM'] }), (state) => ({
      ...renamed(
        (name) =>
          `bert.${name.replace('Norm.weight', 'Norm.gamma').replace('Norm.bias', 'Norm.beta')}`,
      )(state),
      'cls.predictions.bias': ft.ones([48]),
    }));
    assertNear(await logitsOf(bert), await logitsOf(fixture('bert')));
  });

  for (const [name, embedding] of [
    ['llama-3', 'model.embed_tokens.weight'],
    ['gpt2', 'transformer.wte.weight'],
  ]) {
    it(`keeps a stored head that differs from the embeddings, in ${name}`, async () => {
      const withHead = (scale) =>
        rewrite(copy(name), (state) => ({
          ...state,
          'lm_head.weight': state[embedding].mul(scale),
        }));
      const [same, doubled] = [
        await loadModel(await withHead(1)),
        await loadModel(await withHead(2)),
      ];
      assert.equal(same.lm_head.weight, same.inputEmbeddings.weight);
      await saveModel(at('saved'), doubled);
      assertNear(await logitsOf(at('saved')), same.forward(IDS).mul(2));
      assert.equal(readJson(at('saved', 'config.json')).tie_word_embeddings, false);
    });
  }

  it('refuses by name what is not implemented, and what is not right', async () => {
    for (const [name, changes, code, pattern] of [
      ['llama-3', { model_type: 'falcon' }, 'NOT_SUPPORTED', /model_type must be .*'falcon'/],
      ['llama-3', { model_type: 'constructor' }, 'NOT_SUPPORTED', /model_type/],
      ['llama-3', { hidden_act: 'xielu' }, 'NOT_SUPPORTED', /hidden_act .*'xielu'/],
      [
        'llama-3',
        { rope_scaling: { type: 'dynamic', factor: 2 } },
        'NOT_SUPPORTED',
        /rope_type .*'dynamic'/,
      ],
      ['llama-3', { partial_rotary_factor: 0.5 }, 'NOT_SUPPORTED', /partial_rotary_factor/],
      [
        'llama-3',
        { quantization_config: { quant_method: 'bitsandbytes' } },
        'NOT_SUPPORTED',
        /quantization_config.*bitsandbytes/,
      ],
      [
        'bert',
        { position_embedding_type: 'relative_key' },
        'NOT_SUPPORTED',
        /position_embedding_type/,
      ],
      [
        'bert',
        { architectures: ['BertForQuestionAnswering'] },
        'NOT_SUPPORTED',
        /BertForQuestionAnswering/,
      ],
      [
        'gemma3',
        { use_bidirectional_attention: true },
        'NOT_SUPPORTED',
        /use_bidirectional_attention/,
      ],
      [
        'llama-3',
        { rope_scaling: { rope_type: 'llama3', factor: 8 } },
        'BAD_FILE',
        /low_freq_factor/,
      ],
      ['llama-3', { hidden_size: '16' }, 'BAD_FILE', /hidden_size .*'16'/],
      ['llama-3', { num_key_value_heads: 3 }, 'BAD_FILE', /num_key_value_heads must be a divisor/],
      ['llama-3', { num_hidden_layers: 1e9 }, 'BAD_FILE', /num_hidden_layers/],
      ['llama-3', { num_hidden_layers: 1 }, 'BAD_FILE', /no place for.*layers\.1\./],
      ['llama-3', { tie_word_embeddings: false }, 'BAD_FILE', /lack.*lm_head/],
      ['llama-3', { vocab_size: 50 }, 'BAD_FILE', /embed_tokens.weight must be \[ 50, 16 \]/],
      [
        'qwen2',
        { layer_types: ['chunked_attention', 'full_attention'] },
        'BAD_FILE',
        /layer_types/,
      ],
    ])
      await assert.rejects(loadModel(copy(name, changes)), failure(code, pattern));
  });

  it('says which file is absent or broken, and reads no shard outside it', async () => {
    const folder = copy('llama-2');
    editJson(join(folder, 'model.safetensors.index.json'), {
      weight_map: { a: '../model.safetensors' },
    });
    await assert.rejects(loadModel(folder), failure('BAD_FILE', /in the index's folder/));
    rmSync(join(folder, 'model.safetensors.index.json'));
    await assert.rejects(loadModel(folder), failure('BAD_FILE', /has neither model.safetensors/));
    writeFileSync(join(folder, 'config.json'), '{');
    await assert.rejects(loadModel(folder), failure('BAD_FILE', /config.json is not JSON/));
    await assert.rejects(loadModel(at('absent')), failure('BAD_FILE', /absent does not exist/));
    await assert.rejects(
      loadTokenizer(fixture('gpt2')),
      failure('BAD_FILE', /has no tokenizer.json/),
    );
  });

  it('refuses an adapter that is not plain LoRA or does not fit, and leaves the model alone', async () => {
    const model = await loadModel(fixture('llama-3'));
    await saveModel(at('adapter'), addLora(await loadModel(fixture('llama-2'))));
    await assert.rejects(loadAdapter(model, at('adapter')), failure('BAD_FILE', /does not fit/));
    editJson(at('adapter', 'adapter_config.json'), { use_dora: true });
    await assert.rejects(loadAdapter(model, at('adapter')), failure('NOT_SUPPORTED', /use_dora/));
    await assert.rejects(
      saveModel(at('adapter'), model),
      failure('BAD_FILE', /a model or an adapter/),
    );
    assert.ok(model.parameters().every(({ requiresGrad }) => requiresGrad));
  });

  it("names as an adapter's base only a folder that has the weights as they are", async () => {
    const model = addLora(await loadModel(fixture('llama-3')));
    for (const parameter of model.parameters())
      if (parameter.requiresGrad) ft.nn.init.normal_(parameter, { std: 0.1 });
    await saveModel(at('orphan'), addLora(mergeLora(model)));
    await assert.rejects(loadModel(at('orphan')), failure('BAD_FILE', /names no base model/));
    await saveModel(at('merged'), mergeLora(model), { dtype: 'float32' });
    await saveModel(at('second'), addLora(model));
    assertNear(await logitsOf(at('second')), model.forward(IDS));
  });

  it('pools as its files from sentence-transformers ask', async () => {
    const texts = ['the fox', 'the quick brown fox jumps over the lazy dog', 'dog'];
    const write = (path, value) => (
      mkdirSync(dirname(path), { recursive: true }),
      writeFileSync(path, JSON.stringify(value))
    );
    for (const [pooling, pool] of [
      [{ pooling_mode_mean_tokens: true }, (hidden) => hidden.mean(0)],
      [
        { pooling_mode_cls_token: true, pooling_mode_max_tokens: true },
        (hidden) => ft.cat([hidden.at(0), hidden.max(0)]),
      ],
      [{ pooling_mode: 'lasttoken' }, (hidden) => hidden.select(0, -1)],
    ]) {
      const folder = copy('modernbert');
      write(join(folder, '1_Pooling', 'config.json'), pooling);
      write(join(folder, 'sentence_bert_config.json'), { max_seq_length: 8 });
      write(join(folder, 'modules.json'), [
        { type: 'models.Pooling', path: '1_Pooling' },
        { type: 'models.Normalize' },
      ]);
      await saveModel(at('saved'), await loadModel(folder));
      const [model, tokenizer] = [await loadModel(at('saved')), await loadTokenizer(at('saved'))];
      const vectors = await new Engine(model, { tokenizer }).embed(texts);
      texts.forEach((text, i) => {
        const pooled = pool(model.forward(idsOf([tokenizer.encode(text).slice(0, 8)])).at(0));
        assertNear(vectors[i], pooled.div(pooled.pow(2).sum().sqrt()));
      });
    }
  });

  it('is written from a model that was made at random', async () => {
    const model = createModel(readJson(fixture('qwen3-moe', 'config.json'))).eval();
    await saveModel(at('saved'), model);
    assertNear(await logitsOf(at('saved')), model.forward(IDS), 0);
  });
});

describe('flashtrace/models', () => {
  it('is one instance by import and require, and is not loaded by the core', () => {
    const found = inChild(async () => {
      const extras = Object.keys(require.cache).filter((path) =>
        /huggingface|dist.models/.test(path),
      );
      return [
        extras,
        (await import('flashtrace/models')).Engine === require('flashtrace/models').Engine,
      ];
    });
    assert.deepEqual(found, [[], true]);
  });
});
