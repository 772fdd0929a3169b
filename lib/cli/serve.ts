// `flashtrace serve`: a pretrained model behind OpenAI's protocol.
import { Engine } from '../models';
import { KINDS } from '../models/checks';
import { ENGINE_OPTIONS } from '../models/engine/engine';
import { serve } from '../serve';
import { isLoopback } from '../serve/access';
import { SERVE_OPTIONS } from '../serve/options';
import { modelFor, QUANTIZE_FLAG, readModelFlags, tokenizerFor, usageOf } from './model-flags';
import { badFlag, UsageError } from './usage';

const NUMBERS = {
  port: { kind: SERVE_OPTIONS.port, help: '0 takes any that is free (8000)' },
  maxQueue: { kind: SERVE_OPTIONS.maxQueue, help: 'the most answers that run or wait (1024)' },
  maxBodyBytes: { kind: SERVE_OPTIONS.maxBodyBytes, help: 'the largest request (4 MiB)' },
  maxBatchSize: { kind: ENGINE_OPTIONS.maxBatchSize, help: 'the most answers in one step (32)' },
  cacheTokens: { kind: ENGINE_OPTIONS.cacheTokens, help: "the cache's size (what 1 GiB holds)" },
  prefillTokens: { kind: ENGINE_OPTIONS.prefillTokens, help: 'tokens of prompts in one step' },
};

const OTHERS = {
  '--host HOST': 'any but a loopback address needs a key (127.0.0.1)',
  '--api-key KEY': 'or FLASHTRACE_API_KEY, which the list of processes does not show',
  '--model-name NAME': 'the one model that requests may name (any)',
  '--allowed-origins LIST': 'the web pages that may call it, with commas between (none)',
  '--no-share-prefixes': "reuse no pages of other requests' prompts",
  ...QUANTIZE_FLAG,
};

const USAGE = usageOf(
  [
    'Usage: flashtrace serve MODEL [options]',
    '',
    "Serves MODEL, a folder or a name on the Hugging Face Hub, in OpenAI's protocol. After SIGTERM",
    'or Ctrl-C it finishes the open requests, and exits with 0. A second signal ends it at once.',
  ],
  NUMBERS,
  OTHERS,
);

const SIGNALS = ['SIGINT', 'SIGTERM'];

/** Under `npx`, one Ctrl-C comes twice: from the terminal, and passed on by npm. */
const ECHO_MILLISECONDS = 1000;

function nextSignal(): Promise<void> {
  return new Promise((resolve) => {
    const listener = (): void => {
      resolve();
      const restore = (): void => SIGNALS.forEach((signal) => process.off(signal, listener));
      setTimeout(restore, ECHO_MILLISECONDS).unref();
    };
    for (const signal of SIGNALS) process.on(signal, listener);
  });
}

export async function serveCommand(args: string[]): Promise<void> {
  const { values, positionals, numbers, loading } = readModelFlags('serve', args, NUMBERS, OTHERS);
  if (values.help) return console.log(USAGE);
  if (positionals.length !== 1) throw badFlag('serve', 'the arguments', 'one MODEL', positionals);
  const text = (flag: string): string | undefined => {
    const value = values[flag];
    if (value === undefined || KINDS.name.test(value)) return value;
    throw badFlag('serve', `--${flag}`, KINDS.name.expected, value);
  };
  const [host, modelName] = [text('host'), text('model-name')];
  const apiKey = text('api-key') ?? (process.env.FLASHTRACE_API_KEY || undefined);
  if (host !== undefined && apiKey === undefined && !isLoopback(host))
    throw new UsageError(`--host ${host} needs an API key: set FLASHTRACE_API_KEY or --api-key`);
  const allowedOrigins = text('allowed-origins')?.split(',') ?? [];
  const origins = SERVE_OPTIONS.allowedOrigins;
  if (!origins.test(allowedOrigins))
    throw badFlag(
      'serve',
      '--allowed-origins',
      'origins such as https://example.com',
      allowedOrigins,
    );

  const { port, maxQueue, maxBodyBytes, ...sizes } = numbers;
  const model = await modelFor('serve', positionals[0], values, loading());
  const tokenizer = await tokenizerFor(positionals[0], values);
  const engine = new Engine(model, {
    tokenizer,
    sharePrefixes: !values['no-share-prefixes'],
    ...sizes,
  });
  const options = { host, port, apiKey, modelName, allowedOrigins, maxQueue, maxBodyBytes };
  const { url, close } = await serve(engine, options);
  const stopped = nextSignal();
  console.log(`Serving ${positionals[0]} on ${model.device} at ${url}/v1`);
  await stopped;
  console.error('Finishing the open requests.');
  await close();
}
