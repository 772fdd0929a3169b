// `flashtrace generate`: one answer to a prompt, or a chat in the terminal.
import { createInterface } from 'node:readline';
import { Engine, type ChatMessage, type GenerateOptions, type Prompt } from '../models';
import { GENERATE_OPTIONS as KINDS } from '../models/engine/request';
import { modelFor, QUANTIZE_FLAG, readModelFlags, tokenizerFor, usageOf } from './model-flags';
import { badFlag, UsageError } from './usage';

const NUMBERS = {
  maxNewTokens: { kind: KINDS.maxNewTokens, help: 'the most tokens in an answer (256)' },
  temperature: { kind: KINDS.temperature, help: '0 takes the likeliest token' },
  topK: { kind: KINDS.topK, help: 'draw among this many tokens' },
  topP: { kind: KINDS.topP, help: 'draw among the tokens that make up this probability' },
  minP: { kind: KINDS.minP, help: 'leave out tokens below this share of the likeliest' },
  repetitionPenalty: { kind: KINDS.repetitionPenalty, help: 'above 1 discourages repeats' },
  seed: { kind: KINDS.seed, help: 'for the same answer on each run' },
};

const OTHERS = {
  '--system TEXT': "the chat's system message",
  '--raw': 'go on from PROMPT as plain text, with no chat template',
  '--stop TEXT': 'end an answer before this',
  ...QUANTIZE_FLAG,
};

const USAGE = usageOf(
  [
    'Usage: flashtrace generate MODEL [PROMPT] [options]',
    '',
    'MODEL is a folder, or a name on the Hugging Face Hub. A model with a chat template answers',
    'PROMPT, and any other goes on from it. With no PROMPT, each line that is typed is a turn of a',
    "chat. Sampling follows the model's generation_config.json, unless flags change it.",
  ],
  NUMBERS,
  OTHERS,
);

async function printAnswer(
  engine: Engine,
  prompt: Prompt,
  options: GenerateOptions,
): Promise<string> {
  let answer = '';
  for await (const { text } of engine.stream(prompt, options)) {
    process.stdout.write(text);
    answer += text;
  }
  process.stdout.write('\n');
  return answer;
}

async function* typedLines(): AsyncGenerator<string> {
  const { isTTY } = process.stdin;
  const reader = createInterface({
    input: process.stdin,
    output: isTTY ? process.stderr : undefined,
  });
  // The reader takes Ctrl-C for itself, which would leave an answer running.
  reader.on('SIGINT', () => {
    reader.close();
    process.kill(process.pid, 'SIGINT');
  });
  if (isTTY) reader.prompt();
  try {
    for await (const line of reader) {
      if (line.trim() !== '') yield line;
      if (isTTY) reader.prompt();
    }
  } finally {
    reader.close();
  }
}

export async function generateCommand(args: string[]): Promise<void> {
  const { values, positionals, numbers, loading } = readModelFlags(
    'generate',
    args,
    NUMBERS,
    OTHERS,
  );
  if (values.help) return console.log(USAGE);
  if (positionals.length < 1 || positionals.length > 2)
    throw badFlag(
      'generate',
      'the arguments',
      'MODEL and at most one PROMPT, in quotes',
      positionals,
    );
  const [name, ...prompts] = positionals;
  const { system, stop } = values as Record<string, string | undefined>;
  const model = await modelFor('generate', name, values, loading());
  const tokenizer = await tokenizerFor(name, values);
  const chats = tokenizer.chatTemplate !== undefined && !values.raw;
  if (system !== undefined && !chats)
    throw new UsageError('--system needs a model with a chat template, and no --raw');

  const engine = new Engine(model, { tokenizer, maxBatchSize: 1 });
  const messages: ChatMessage[] = system === undefined ? [] : [{ role: 'system', content: system }];
  for await (const content of prompts.length > 0 ? prompts : typedLines()) {
    const options = { ...numbers, stop, seed: numbers.seed ?? Math.floor(Math.random() * 2 ** 31) };
    if (chats) {
      messages.push({ role: 'user', content });
      messages.push({ role: 'assistant', content: await printAnswer(engine, messages, options) });
    } else {
      if (prompts.length > 0 && model.config.model_type !== 't5') process.stdout.write(content);
      await printAnswer(engine, content, options);
    }
  }
}
