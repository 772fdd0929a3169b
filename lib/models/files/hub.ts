// Downloads from the Hugging Face Hub, into the cache that Python's libraries use too.
import { existsSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';
import {
  getHFHubCachePath,
  getRepoFolderName,
  HUB_URL,
  HubApiError,
  listFiles,
  modelInfo,
} from '@huggingface/hub';
import { badFile, expect, kind, messageOf } from '../checks';
import { decodeText, readIfThere, writeWhole } from './json';

const COMMIT = /^[0-9a-f]{40}$/;
const REVISION = kind<string>('a branch, a tag or a commit', (value) =>
  /^\w[\w.-]*(\/\w[\w.-]*)*$/.test(value as string),
);

const isSet = (name: string): boolean => /^(1|true|yes|on)$/i.test(process.env[name] ?? '');

async function readLine(path: string): Promise<string | undefined> {
  const bytes = await readIfThere(path);
  return bytes && decodeText(path, bytes).trim();
}

async function readAccess(): Promise<{ hubUrl?: string; accessToken?: string }> {
  const { HF_ENDPOINT, HF_TOKEN, HF_TOKEN_PATH, HF_HOME, XDG_CACHE_HOME } = process.env;
  const home = HF_HOME || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'huggingface');
  return {
    hubUrl: HF_ENDPOINT?.replace(/\/+$/, '') || undefined,
    accessToken: HF_TOKEN || (await readLine(HF_TOKEN_PATH || join(home, 'token'))) || undefined,
  };
}

const isRefusal = (error: unknown): boolean =>
  error instanceof HubApiError && [401, 403, 404].includes(error.statusCode);

function explain(error: unknown): string {
  const cause =
    error instanceof Error && error.cause instanceof Error ? `: ${error.cause.message}` : '';
  return `${messageOf(error)}${cause}${isRefusal(error) ? '. For a private or gated model, set HF_TOKEN' : ''}`;
}

/** Passes the chunks on, with a bar on a terminal, and fails unless `size` bytes come. */
async function* counted(
  label: string,
  size: number,
  chunks: AsyncIterable<Uint8Array>,
): AsyncGenerator<Uint8Array> {
  const shows = size > 1e6 && !isSet('HF_HUB_DISABLE_PROGRESS_BARS');
  const total = `${(size / 1e6).toFixed(0)} MB`;
  if (shows && !process.stderr.isTTY) process.stderr.write(`Downloading ${label}, ${total}\n`);
  let [done, shown] = [0, -1];
  for await (const chunk of chunks) {
    done += chunk.length;
    const percent = Math.min(Math.floor((100 * done) / size), 100);
    if (shows && process.stderr.isTTY && percent > shown)
      process.stderr.write(
        `\r\x1b[K${label} ${'█'.repeat(percent / 5).padEnd(20, '░')} ${percent}% of ${total}${percent === 100 ? '\n' : ''}`,
      );
    shown = percent;
    yield chunk;
  }
  if (done !== size) throw new Error(`${done} bytes came, of ${size}`);
}

/** Downloads those of the files that the repository has, and gives their folder. */
type Fetch = (files: readonly string[]) => Promise<string>;

/** Where the Hub cannot be reached, or with HF_HUB_OFFLINE, it gives what the cache has. */
export async function openRepository(name: string, revision = 'main'): Promise<Fetch> {
  expect(name, 'revision', revision, REVISION);
  const root = join(getHFHubCachePath(), getRepoFolderName({ name, type: 'model' }));
  const [reference, access] = [join(root, 'refs', revision), await readAccess()];
  const fromCache = async (why: string, cause?: unknown): Promise<Fetch> => {
    const commit = COMMIT.test(revision) ? revision : ((await readLine(reference)) ?? '');
    const folder = join(root, 'snapshots', commit);
    if (!COMMIT.test(commit) || !existsSync(folder))
      throw badFile(`${name} is not a folder, nor in the cache, and ${why}`, cause);
    return () => Promise.resolve(folder);
  };
  if (isSet('HF_HUB_OFFLINE')) return fromCache('HF_HUB_OFFLINE is set');

  const sizes = new Map<string, number>();
  let commit: string;
  try {
    ({ sha: commit } = await modelInfo({ name, revision, additionalFields: ['sha'], ...access }));
    if (!COMMIT.test(commit)) throw new Error('it named no commit');
    for await (const { path, size } of listFiles({
      repo: name,
      revision: commit,
      recursive: true,
      ...access,
    }))
      sizes.set(path, size);
  } catch (error) {
    return fromCache(`the Hub did not give it: ${explain(error)}`, error);
  }

  const folder = join(root, 'snapshots', commit);
  // The client's own download first asks for a range and its ETag, which not every mirror gives.
  const download = async (path: string): Promise<void> => {
    const { hubUrl = HUB_URL, accessToken } = access;
    const response = await fetch(`${hubUrl}/${name}/resolve/${commit}/${encodeURI(path)}`, {
      headers: accessToken ? { authorization: `Bearer ${accessToken}` } : {},
    });
    if (!response.ok || !response.body)
      throw new HubApiError(response.url, response.status, undefined, `status ${response.status}`);
    await writeWhole(join(folder, path), counted(path, sizes.get(path) as number, response.body));
  };
  return async (files) => {
    for (const path of files.filter((file) => sizes.has(file) && !existsSync(join(folder, file)))) {
      await download(path).catch((error: unknown) => {
        throw badFile(`${path} of ${name} could not be downloaded: ${explain(error)}`, error);
      });
    }
    if (revision !== commit && (await readLine(reference)) !== commit)
      await writeWhole(reference, commit);
    return folder;
  };
}
