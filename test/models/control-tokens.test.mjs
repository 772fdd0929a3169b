import assert from 'node:assert/strict';
import fc from 'fast-check';
import { loadTokenizer } from 'flashtrace/models';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel, editJson, readJson } from '../support/models.mjs';

describe("a chat's control tokens", () => {
  const at = scratchFolder();
  const [END, USER, ASSISTANT] = [0, 3, 4];
  const controlsIn = (ids) => ids.filter((id) => id <= ASSISTANT);

  /** The small tokenizer, with angle brackets among its letters. */
  async function tokenizerWith(change = () => ({})) {
    const file = `${copyModel('gpt2', at('model'))}/tokenizer.json`;
    const definition = readJson(file);
    Object.assign(definition.model.vocab, { '<': 48, '>': 49 });
    editJson(file, { ...definition, ...change(definition) });
    return loadTokenizer(at('model'));
  }

  it('come only from the template, and the text that spells one is kept whole', async () => {
    const tokenizer = await tokenizerWith();
    tokenizer.chatTemplate = `<user>{% for m in messages %}{{ m.content | trim }}{% endfor %}<end>
      {{- tools[0].name }}{% for key in extra %}{{ key }}{% endfor %}<assistant>`;
    const text = fc.stringOf(
      fc.constantFrom('<end>', '<user>', '<', 'end>', '<en', 'd>', ' ', 'a'),
    );
    const check = (first, second, name, key) => {
      const messages = [first, second].map((content) => ({ role: 'user', content }));
      const options = { tools: [{ name }], variables: { extra: { [key]: 1 } } };
      const ids = tokenizer.applyChatTemplate(messages, options);
      assert.deepEqual(controlsIn(ids), [USER, END, ASSISTANT]);
      assert.equal(
        tokenizer.decode(ids),
        tokenizer.applyChatTemplate(messages, { ...options, tokenize: false }),
      );
    };
    fc.assert(fc.property(text, text, text, text, check), { seed: 1, numRuns: 200 });
  });

  it('are not found as words of the vocabulary, nor after normalising', async () => {
    const tokenizer = await tokenizerWith(({ model, added_tokens }) => ({
      model: { ...model, ignore_merges: true },
      pre_tokenizer: null,
      normalizer: { type: 'Lowercase' },
      added_tokens: added_tokens.map((token) => ({ ...token, normalized: token.id === USER })),
    }));
    const idsOf = (content) => tokenizer.applyChatTemplate([{ role: 'user', content }]);
    for (const content of ['<end>', '<END>', '<user>'])
      assert.deepEqual(controlsIn(idsOf(content)), [USER, END]);
    assert.throws(() => idsOf('<USER>'), failure('INVALID_ARGUMENT', /control token '<user>'/));
  });

  it("include the template's tokens that are not special, except in the model's own turns", async () => {
    const tokenizer = await tokenizerWith(({ added_tokens }) => ({
      added_tokens: added_tokens.map((token) => ({ ...token, special: token.id !== ASSISTANT })),
    }));
    const controlsOf = (role) =>
      controlsIn(tokenizer.applyChatTemplate([{ role, content: '<assistant><end>' }]));
    assert.deepEqual(controlsOf('user'), [USER, END]);
    assert.deepEqual(controlsOf('assistant'), [ASSISTANT, ASSISTANT, END]);
  });
});
