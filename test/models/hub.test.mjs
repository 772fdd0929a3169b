import assert from 'node:assert/strict';
import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { loadModel, loadTokenizer } from 'flashtrace/models';
import { failure } from '../support/errors.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { assertNear, copyModel, expectedOf } from '../support/models.mjs';

const COMMIT = 'a'.repeat(40);

describe('a name on the Hub', () => {
  const at = scratchFolder();
  const environment = process.env;
  let server, downloads, cutsShort;

  /** A Hub with one private model. */
  function answer({ url, headers }, response) {
    const path = url.split('?')[0];
    const json = (value, status = 200) =>
      response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(value));
    if (headers.authorization !== 'Bearer hf_test' || !path.includes('/acme/tiny/'))
      return json({ error: 'Repository not found' }, 401);
    if (path === '/api/models/acme/tiny/revision/main')
      return json({ id: 'acme/tiny', sha: COMMIT });
    if (path === `/api/models/acme/tiny/tree/${COMMIT}`)
      return json(
        readdirSync(at('hub')).map((name) => ({
          type: 'file',
          path: name,
          size: statSync(at('hub', name)).size,
        })),
      );
    const name = path.replace(`/acme/tiny/resolve/${COMMIT}/`, '');
    const bytes = readFileSync(at('hub', name));
    downloads.push(name);
    response.end(cutsShort && name.endsWith('.safetensors') ? bytes.subarray(0, -1) : bytes);
  }

  beforeEach(async () => {
    copyModel('llama-2', at('hub'));
    writeFileSync(at('hub', 'modeling.py'), '');
    [downloads, cutsShort] = [[], false];
    await once((server = createServer(answer).listen(0, '127.0.0.1')), 'listening');
    const HF_ENDPOINT = `http://127.0.0.1:${server.address().port}/`;
    process.env = { HF_ENDPOINT, HF_HOME: at('home'), HF_TOKEN: 'hf_test' };
  });
  afterEach(() => {
    process.env = environment;
    server.close().closeAllConnections();
  });

  it('is downloaded once, into the usual cache, with only the files that are read', async () => {
    const { ids, output } = await expectedOf('llama-2');
    for (let i = 0; i < 2; i++) assertNear((await loadModel('acme/tiny')).forward(ids), output);
    assert.equal((await loadTokenizer('acme/tiny')).eosTokenId, 0);
    const unread = ['expected.safetensors', 'gradients.json', 'modeling.py'];
    assert.deepEqual(
      downloads.sort(),
      readdirSync(at('hub')).filter((name) => !unread.includes(name)),
    );
    const cached = (...names) => at('home', 'hub', 'models--acme--tiny', ...names);
    assert.equal(readFileSync(cached('refs', 'main'), 'utf8'), COMMIT);
    assert.ok(existsSync(cached('snapshots', COMMIT, 'config.json')));
  });

  it('comes from the cache when offline, or when the Hub does not answer', async () => {
    await loadModel('acme/tiny');
    server.removeAllListeners('request').on('request', ({ socket }) => socket.destroy());
    assert.equal((await loadModel('acme/tiny')).config.model_type, 'llama');
    process.env.HF_HUB_OFFLINE = '1';
    assert.equal((await loadModel('acme/tiny')).config.model_type, 'llama');
    await assert.rejects(loadModel('acme/other'), failure('BAD_FILE', /HF_HUB_OFFLINE is set/));
  });

  it('asks for a token, and takes the one of a login', async () => {
    delete process.env.HF_TOKEN;
    await assert.rejects(
      loadTokenizer('acme/tiny'),
      failure('BAD_FILE', /acme\/tiny .*set HF_TOKEN/),
    );
    writeFileSync(at('token'), 'hf_test\n');
    process.env.HF_TOKEN_PATH = at('token');
    assert.equal((await loadTokenizer('acme/tiny')).eosTokenId, 0);
  });

  it('keeps no part of a download that broke off', async () => {
    cutsShort = true;
    await assert.rejects(loadModel('acme/tiny'), failure('BAD_FILE', /could not be downloaded/));
    cutsShort = false;
    assert.equal((await loadModel('acme/tiny')).config.model_type, 'llama');
  });
});
