import assert from 'node:assert/strict';
import { createOpenAICompatible } from '@ai-sdk/openai-compatible';
import { serve } from 'flashtrace/serve';
import OpenAI from 'openai';
import { assertNear } from '../support/models.mjs';
import { all, CHAT, engineOf } from './support.mjs';

describe("the server, through OpenAI's clients", () => {
  const [model, apiKey] = ['llama-3', 'secret'];
  const sampled = { model, temperature: 1.5, seed: 4, max_tokens: 6 };
  const SAMPLED = { temperature: 1.5, seed: 4, maxNewTokens: 6 };
  const servers = [];
  let engine, encoder, openai, embedding, provider, embeddingProvider;

  async function clientsOf(served) {
    const server = await serve(served, { port: 0, apiKey });
    servers.push(server);
    const options = { baseURL: `${server.url}/v1`, apiKey };
    return [
      new OpenAI({ ...options, maxRetries: 0 }),
      createOpenAICompatible({ ...options, name: 'flashtrace', includeUsage: true }),
    ];
  }
  before(async () => {
    [openai, provider] = await clientsOf((engine = await engineOf(model)));
    [embedding, embeddingProvider] = await clientsOf((encoder = await engineOf('bert')));
  });
  after(() => Promise.all(servers.map(({ close }) => close())));

  it('lists its model', async () => {
    assert.deepEqual((await openai.models.list()).data, [await openai.models.retrieve(model)]);
    assert.equal((await openai.models.retrieve(model)).id, model);
  });

  it("gives the engine's answers to a chat, with usage and log-probabilities", async () => {
    const expected = await engine.generate(CHAT, { ...SAMPLED, n: 2, topLogprobs: 3 });
    const request = { ...sampled, messages: CHAT, n: 2, logprobs: true, top_logprobs: 3 };
    const whole = await openai.chat.completions.create(request);
    const streamed = await openai.chat.completions
      .stream({ ...request, stream_options: { include_usage: true } })
      .finalChatCompletion();
    const promptTokens = engine.tokenizer.applyChatTemplate(CHAT, { addGenerationPrompt: true });
    const generated = expected.choices.flatMap(({ tokens }) => tokens).length;
    for (const { choices, usage } of [whole, streamed]) {
      assert.deepEqual(
        choices.map(({ message, finish_reason }) => [message.role, message.content, finish_reason]),
        expected.choices.map(({ text, finishReason }) => ['assistant', text, finishReason]),
      );
      assert.deepEqual(
        [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens],
        [promptTokens.length, generated, promptTokens.length + generated],
      );
      const { content } = choices[0].logprobs;
      assertNear(
        content.map(({ logprob }) => logprob),
        expected.logprobs,
      );
      assertNear(
        content.flatMap(({ top_logprobs }) => top_logprobs.map(({ logprob }) => logprob)),
        expected.topLogprobs.flat().map(({ logprob }) => logprob),
      );
      const bytes = Buffer.from(content.flatMap(({ bytes }) => bytes));
      assert.equal(bytes.toString(), engine.tokenizer.decode(expected.tokens));
    }
    const again = [...CHAT, streamed.choices[0].message, ...CHAT];
    assert.ok((await openai.chat.completions.create({ ...sampled, messages: again })).usage);
  });

  it('completes several prompts, whole and as a stream', async () => {
    const prompt = ['the quick', [9, 20]];
    const expected = await Promise.all(
      prompt.map((one) => engine.generate(one, { ...SAMPLED, n: 2 })),
    );
    const texts = expected.flatMap(({ choices }) => choices.map(({ text }) => text));
    const request = { ...sampled, prompt, n: 2, logprobs: 1 };
    const { choices } = await openai.completions.create(request);
    assert.deepEqual(
      choices.map(({ text }) => text),
      texts,
    );
    const { tokens, token_logprobs, text_offset } = choices[0].logprobs;
    assertNear(token_logprobs, expected[0].logprobs);
    assert.deepEqual(
      text_offset,
      tokens.map((_, i) => tokens.slice(0, i).join('').length),
    );

    const streamed = ['', '', '', ''];
    for await (const chunk of await openai.completions.create({ ...request, stream: true }))
      streamed[chunk.choices[0].index] += chunk.choices[0].text;
    assert.deepEqual(streamed, texts);
  });

  it('embeds texts, and refuses one that it would have to cut', async () => {
    const input = ['the fox', 'dog'];
    const expected = (await encoder.embed(input)).flat();
    for (const options of [{}, { encoding_format: 'float', dimensions: expected.length / 2 }]) {
      const { data, usage } = await embedding.embeddings.create({ model, input, ...options });
      assertNear(
        data.flatMap((entry) => [...entry.embedding]),
        expected,
      );
      assert.equal(
        usage.prompt_tokens,
        input.flatMap((text) => encoder.tokenizer.encode(text)).length,
      );
    }
    const { embeddings } = await embeddingProvider.embeddingModel(model).doEmbed({ values: input });
    assertNear(embeddings.flat(), expected);
    for (const [client, request, code] of [
      [embedding, { input: 'a '.repeat(100) }, 'context_length_exceeded'],
      [embedding, { input, dimensions: 3 }, 'unsupported_parameter'],
      [openai, { input }, 'unsupported_value'],
    ])
      await assert.rejects(client.embeddings.create({ model, ...request }), { status: 400, code });
  });

  it("answers the AI SDK's provider", async () => {
    const { text, tokens, finishReason } = await engine.generate(CHAT, SAMPLED);
    const prompt = [{ role: 'user', content: [{ type: 'text', text: CHAT[0].content }] }];
    const request = { prompt, temperature: 1.5, seed: 4, maxOutputTokens: 6 };
    const whole = await provider.chatModel(model).doGenerate(request);
    assert.deepEqual(whole.content, [{ type: 'text', text }]);
    const parts = await all((await provider.chatModel(model).doStream(request)).stream);
    assert.equal(parts.map(({ delta = '' }) => delta).join(''), text);
    for (const end of [whole, parts.at(-1)])
      assert.deepEqual(
        [end.finishReason.raw, end.usage.outputTokens.total],
        [finishReason, tokens.length],
      );
  });
});
