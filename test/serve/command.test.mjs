import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fails, MAIN } from '../cli/support.mjs';
import { scratchFolder } from '../support/folder.mjs';
import { copyModel } from '../support/models.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';
import { posting } from './support.mjs';

describe('flashtrace serve', () => {
  const at = scratchFolder();
  const roomy = () => copyModel('llama-3', at('model'), { max_position_embeddings: 512 });

  it('finishes its streams on SIGTERM, and exits with 0', async () => {
    const child = spawn(process.execPath, [MAIN, 'serve', roomy(), '--port', '0'], {
      env: { ...process.env, FLASHTRACE_API_KEY: 'key' },
    });
    const exit = once(child, 'exit');
    try {
      const [url] = /http:\S+/.exec(await once(child.stdout, 'data'));
      assert.equal((await fetch(`${url}/models`)).status, 401);
      const body = { prompt: 'a', max_tokens: 100, ignore_eos: true, stream: true };
      const headers = { Authorization: 'Bearer key' };
      const response = await fetch(`${url}/completions`, posting(body, { headers }));
      child.kill('SIGTERM');
      assert.equal((await response.text()).match(/^data: /gm).length, 101);
      assert.deepEqual(await exit, [0, null]);
    } finally {
      child.kill('SIGKILL');
    }
  });

  it('asks for a key before it loads the model', () => {
    fails(['serve', at('missing'), '--host', '0.0.0.0'], 2, /needs an API key/);
  });

  it("runs its page's sample", () => {
    const sample = samplesIn('serving.md')[0]
      .replace("'HuggingFaceTB/SmolLM2-135M-Instruct'", JSON.stringify(roomy()))
      .replace('port: 8000', 'port: 0');
    const program = `${sample}
      console.log((await fetch(url + '/health')).status);
      process.kill(process.pid, 'SIGTERM');`;
    assert.equal(printedBy(program).split('\n').at(-2), '200');
  });
});
