// Loading a tokenizer and its chat template from a model's files.
import { join } from 'node:path';
import { badFile, KINDS, messageOf, readOptions, type Json } from '../checks';
import { spellingOf } from '../spelling';
import { Tokenizer, type Render } from '../tokenizer';
import type { Backend } from '../tokenizer-backend';
import { decodeText, parseObject } from './json';
import { openSource, readFiles, TOKENIZER_FILES, type SourceOptions } from './source';

async function makeRenderer(): Promise<Render> {
  const { Template } = await import('@huggingface/jinja');
  let last: { source: string; parsed: InstanceType<typeof Template> } | undefined;
  return (source, variables) => {
    if (last?.source !== source) last = { source, parsed: new Template(source) };
    return last.parsed.render(variables);
  };
}

/** Loads `tokenizer.json` and the chat template, from a folder or from the Hugging Face Hub. */
export async function loadTokenizer(source: string, options?: SourceOptions): Promise<Tokenizer> {
  const { revision } = readOptions('loadTokenizer', options, { revision: KINDS.name });
  const opened = await openSource('loadTokenizer', source, revision);
  const files = await readFiles(opened, TOKENIZER_FILES);
  const objectIn = (name: string): Json => {
    const bytes = files.get(name);
    return bytes ? parseObject(join(opened.name, name), bytes) : {};
  };
  if (!files.has('tokenizer.json')) throw badFile(`${opened.name} has no tokenizer.json`);
  const template = files.get('chat_template.jinja');
  const config = {
    ...objectIn('special_tokens_map.json'),
    ...objectIn('chat_template.json'),
    ...objectIn('tokenizer_config.json'),
    ...(template && {
      chat_template: decodeText(join(opened.name, 'chat_template.jinja'), template),
    }),
  };
  const definition = objectIn('tokenizer.json');
  const library = (await import('@huggingface/tokenizers')) as unknown as {
    Tokenizer: new (definition: Json, config: Json) => Backend;
  };
  const render = await makeRenderer();
  try {
    const backend = new library.Tokenizer(definition, config);
    return new Tokenizer(backend, render, spellingOf(definition.decoder), config, files);
  } catch (cause) {
    throw badFile(
      `${join(opened.name, 'tokenizer.json')} is not a tokenizer: ${messageOf(cause)}`,
      cause,
    );
  }
}
