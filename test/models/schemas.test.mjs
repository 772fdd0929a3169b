import assert from 'node:assert/strict';
import Ajv from 'ajv/dist/2020.js';
import fc from 'fast-check';
import * as ft from 'flashtrace';
import { createModel, Engine, loadTokenizer } from 'flashtrace/models';
import { createHandler } from 'flashtrace/serve';
import { Grammars } from '../../dist/models/grammar/grammars.js';
import { posting, refusal } from '../serve/support.mjs';
import { onEachDevice } from '../support/devices.mjs';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, editJson, fixture, readJson } from '../support/models.mjs';

const SIZE = 300;

/** The small tokenizer, with every byte and a few tokens that span JSON's marks. */
async function byteTokenizer(folder) {
  const file = `${copyModel('gpt2', folder)}/tokenizer.json`;
  const { model } = readJson(file);
  const letters = Array.from({ length: 0x144 }, (_, i) => String.fromCharCode(i));
  const bytes = letters.filter((letter) => /[!-~¡-¬®-Ń]/.test(letter));
  for (const token of [...bytes, '":', '",', '"}', '{"', 'Ġ"', 'true', '"]', '10', '\\"', 'Ã©'])
    model.vocab[token] ??= Object.keys(model.vocab).length;
  editJson(file, { model });
  return loadTokenizer(folder);
}

const ajv = new Ajv({ strict: false, validateSchema: false, validateFormats: false });
const isValid = (schema, text) => ajv.validate(schema, JSON.parse(text));

describe("a schema's grammar", () => {
  const at = scratchFolder();
  let tokenizer, grammars;
  beforeEach(async () => {
    tokenizer ??= await byteTokenizer(at('model'));
    grammars ??= new Grammars(tokenizer, SIZE);
  });
  after(() => grammars.dispose());

  /** Lets `choose` pick each token among the allowed ones. It gives the text, if that ends. */
  async function walk(schema, choose) {
    const [constraint, tokens] = [grammars.constrain(JSON.stringify(schema), [0]), []];
    try {
      for (;;) {
        const bits = await constraint.allowedAfter(tokens);
        const allowed = [...Array(SIZE).keys()].filter((id) => (bits[id >> 5] >> (id % 32)) & 1);
        const token = choose(allowed, tokens.length);
        if (!allowed.includes(token)) return undefined;
        if (token === 0) return tokenizer.decode(tokens);
        tokens.push(token);
      }
    } finally {
      constraint.close();
    }
  }
  const allows = async (schema, text) => {
    const tokens = [...tokenizer.encode(text), 0];
    return (await walk(schema, (_, i) => tokens[i])) === text;
  };

  const node = {
    properties: { next: { anyOf: [{ $ref: '#/$defs/a~1b' }, { type: 'null' }] } },
    required: ['next'],
  };
  const EXAMPLES = [
    [{}, '{"a": [1.5e3, "\\n", null], "b":{}}'],
    [{ type: 'string' }, '"é \\"<end\\u00e9"'],
    [{ type: ['string', 'null'], minLength: 2, maxLength: 3 }, '"aé\\n"', 'null'],
    [{ pattern: '^[а-я中]{1,2}[\\u0e00-\\u0e7f]?\\p{Emoji_Presentation}$' }, '"я中ก😀"'],
    [
      { type: 'string', pattern: '^(a|)\\s[^a-z]?.{2}$|^"é+?$' },
      '"\\n\\\\é"',
      '"\\"éé"',
      '"a Bcd"',
    ],
    [{ type: 'string', enum: ['a"\\\n', 'é', 1] }, '"a\\"\\\\\\n"', '"é"'],
    [{ const: { a: [1] } }, '{"a":[1]}'],
    [
      { properties: { 'a"': { type: 'null' }, b: { type: 'boolean' }, c: { const: 1 } } },
      '{}',
      '{"a\\"":null, "c":1}',
      '{"b":true}',
    ],
    [
      { properties: { a: { const: 1 } }, required: ['b'], additionalProperties: { const: 2 } },
      '{"b":2}',
      '{"a":1,"b":2}',
    ],
    [{ type: 'object', additionalProperties: { type: 'boolean' } }, '{"x":true,"y":false}'],
    [{ type: 'object', additionalProperties: false }, '{}'],
    [{ items: { type: 'null' }, minItems: 2, maxItems: 3 }, '[null, null]', '[null,null,null]'],
    [{ type: 'array', maxItems: 0 }, '[]'],
    [{ prefixItems: [{ const: 1 }], items: { const: 2 }, minItems: 2 }, '[1,2]', '[1,2,2]'],
    [{ $defs: { 'a/b': node }, $ref: '#/$defs/a~1b' }, '{"next":{"next":null}}'],
    [{ type: 'number', exclusiveMinimum: 0, maximum: 1 }, '0.000001', '1', '1.0', '0.95'],
    [{ type: 'integer', minimum: -(2 ** 53), exclusiveMaximum: 12.5 }, '-999999999999999', '12'],
  ];

  it('allows the values that a model would write, and no walk through it is invalid', async () => {
    const picks = fc.sample(fc.nat(), { seed: 1, numRuns: 5000, unbiased: true }).values();
    const closers = [0, ...[...'"}]'].flatMap((mark) => tokenizer.encode(mark))];
    const choose = (allowed, length) =>
      (length > 12 ? closers.find((id) => allowed.includes(id)) : undefined) ??
      allowed[picks.next().value % allowed.length];
    for (const [schema, ...texts] of EXAMPLES) {
      for (const text of texts)
        assert.ok(isValid(schema, text) && (await allows(schema, text)), text);
      for (let i = 0; i < 8; i++) {
        const text = await walk(schema, choose);
        assert.ok(isValid(schema, text), `${text} under ${JSON.stringify(schema)}`);
      }
    }
  });

  it('allows just the numbers within its bounds', async () => {
    const hundredths = fc.oneof(
      fc.integer({ min: -120, max: 120 }),
      fc.integer({ min: -2e4, max: 2e4 }),
    );
    const check = async (a, b, type, below, above) => {
      const [low, high] = [Math.min(a, b) / 100, (Math.max(a, b) + 200) / 100];
      const schema = { type, [below]: low, [above]: high };
      const near = [low, high].flatMap((x) => [
        x,
        x - 0.001,
        x + 0.001,
        Math.floor(x),
        Math.ceil(x),
      ]);
      for (const text of [...near, 0, (low + high) / 2].map((x) => `${Number(x.toFixed(3))}`))
        assert.equal(await allows(schema, text), isValid(schema, text), text);
    };
    const kinds = [
      ['integer', 'number'],
      ['minimum', 'exclusiveMinimum'],
      ['maximum', 'exclusiveMaximum'],
    ];
    const property = fc.asyncProperty(
      hundredths,
      hundredths,
      ...kinds.map((kind) => fc.constantFrom(...kind)),
      check,
    );
    await fc.assert(property, { seed: 1, numRuns: 16 });
  });

  it('keeps apart alternatives that start or end alike', async () => {
    const words = [...'abc'].flatMap((a) =>
      [...'abc'].flatMap((b) => [...'abc'].map((c) => a + b + c)),
    );
    const { next } = fc.letrec((tie) => ({
      next: fc.oneof(
        { maxDepth: 4 },
        fc.constantFrom('a', 'b', 'c', 'ab', 'bc', '[ab]', '.'),
        fc.tuple(tie('next'), tie('next')).map(([a, b]) => a + b),
        fc
          .tuple(tie('next'), tie('next'), fc.constantFrom('', '?', '*', '+?', '{2}', '{0,2}'))
          .map(([a, b, times]) => `(${a}|${b})${times}`),
      ),
    }));
    const schemas = fc.oneof(
      next.map((pattern) => ({ pattern: `^${pattern}$` })),
      fc
        .subarray(words, { minLength: 3, maxLength: 8 })
        .chain((some) =>
          fc.constantFrom(
            { enum: some },
            { pattern: `^(${some.join('|')})$` },
            { anyOf: some.map((word) => ({ const: word })) },
          ),
        ),
    );
    const check = async (schema) => {
      const allowed = await Promise.all(words.map((word) => allows(schema, `"${word}"`)));
      assert.deepEqual(
        words.filter((_, i) => allowed[i]),
        words.filter((word) => ajv.validate(schema, word)),
      );
    };
    await fc.assert(fc.asyncProperty(schemas, check), {
      seed: 1,
      numRuns: 24,
    });
  });

  it('knows the formats', async () => {
    for (const [format, good, bad] of [
      ['date', '2024-02-29', '2023-02-29'],
      ['date-time', '2023-12-31T23:59:59.5+01:00', '2023-11-31T00:00:00Z'],
      ['email', 'a.b+c@mail.example.com', 'a..b@example.com'],
      ['ipv4', '10.0.199.255', '10.0.0.256'],
      ['uri', 'https://example.com:80/a?b=c', 'example.com'],
      ['uuid', '123e4567-e89b-42d3-a456-426614174000', '123e4567'],
    ])
      assert.deepEqual(
        [await allows({ format }, `"${good}"`), await allows({ format }, `"${bad}"`)],
        [true, false],
        format,
      );
  });

  it('is refused where it could not be held to, with the place', async () => {
    for (const [schema, pattern] of [
      [
        { properties: { a: { multipleOf: 3 } } },
        /at #\/properties\/a\/multipleOf is not supported/,
      ],
      [{ oneOf: [{}, {}] }, /#\/oneOf is not/],
      [{ enum: [1, 9], minimum: 3 }, /#\/minimum is not/],
      [{ type: 'text' }, /#\/type must be among/],
      [{ type: 'integer', minimum: 1.2, maximum: 1.8 }, /allows no value/],
      [{ pattern: '(?!a).' }, /#\/pattern cannot be used/],
      [{ pattern: 'a(b|^c)' }, /#\/pattern cannot be used/],
      [{ pattern: '(' }, /#\/pattern cannot be used/],
      [{ pattern: 'a+', maxLength: 2 }, /not both/],
      [{ $ref: 'other.json' }, /into the same schema/],
      [{ $ref: '#/constructor' }, /points to nothing/],
      [{ $ref: '#' }, /allows no value/],
    ])
      await assert.rejects(allows(schema, ''), failure('INVALID_ARGUMENT', pattern));
  });

  it('goes on in a new thread after another schema has stopped the old one', async () => {
    const [broken, sound] = await Promise.allSettled([
      walk({ const: 12 }, (_, i) => tokenizer.encode('12')[i] ?? 0).then(() =>
        grammars.constrain('{"const":1}', [0]).allowedAfter([5]),
      ),
      allows({ type: 'string' }, '"the quick brown fox"'),
    ]);
    assert.match(broken.reason.message, /could not be used/);
    assert.equal(sound.value, true);
  });
});

onEachDevice('jsonSchema', (device) => {
  const at = scratchFolder();
  const jsonSchema = {
    properties: {
      name: { type: 'string', maxLength: 5 },
      age: { type: 'integer', minimum: 0, maximum: 120 },
    },
    required: ['name', 'age'],
  };
  let engine;
  beforeEach(async () => {
    if (engine) return;
    ft.manualSeed(1);
    const config = {
      ...readJson(fixture('gpt2', 'config.json')),
      vocab_size: SIZE,
      eos_token_id: 0,
    };
    const tokenizer = await byteTokenizer(at('model'));
    engine = new Engine(createModel(config, { device }), { tokenizer, overlapSteps: true });
  });
  after(() => engine?.dispose());

  it('holds each answer to its schema, beside others that have none', async () => {
    const requests = [
      { jsonSchema, n: 3 },
      { maxNewTokens: 20 },
      { jsonSchema: { enum: ['yes', 'no'] }, topK: 1 },
    ];
    const textsOf = async (options) =>
      (await engine.generate('the', { temperature: 1, seed: 1, ...options })).choices.map(
        ({ text }) => text,
      );
    const together = await Promise.all(requests.map(textsOf));
    for (const [i, options] of requests.entries()) {
      assert.deepEqual(together[i], await textsOf(options));
      for (const text of options.jsonSchema ? together[i] : [])
        assert.ok(isValid(options.jsonSchema, text), text);
    }
    await assert.rejects(
      textsOf({ jsonSchema: { not: {} } }),
      failure('INVALID_ARGUMENT', /#\/not/),
    );
    await assert.rejects(
      textsOf({ jsonSchema, stopTokens: [] }),
      failure('INVALID_ARGUMENT', /end token/),
    );
    assert.deepEqual([engine.stats.open, engine.stats.heldTokens], [0, 0]);
  });

  it("is the server's response_format", async () => {
    const messages = [{ role: 'user', content: 'a' }];
    const chat = (response_format, stream) =>
      createHandler(engine)(
        new Request(
          'http://app.test/v1/chat/completions',
          posting({ messages, response_format, stream }),
        ),
      );
    const formatOf = (schema) => ({
      type: 'json_schema',
      json_schema: { name: 'a', strict: true, schema },
    });
    const choiceOf = async (format) => (await (await chat(format)).json()).choices[0];
    const { message, finish_reason } = await choiceOf(formatOf(jsonSchema));
    assert.deepEqual([isValid(jsonSchema, message.content), finish_reason], [true, 'stop']);
    assert.match((await choiceOf({ type: 'json_object' })).message.content, /^{/);
    assert.deepEqual(await refusal(chat(formatOf({ not: {} }), true)), [
      400,
      'invalid_value',
      'response_format',
    ]);
    assert.deepEqual(await refusal(chat({ type: 'xml' })), [
      400,
      'invalid_value',
      'response_format.type',
    ]);
  });
});
