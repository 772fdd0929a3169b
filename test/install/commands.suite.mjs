// Runs the shell commands of the users' pages as they are written, beside the release's tarball.
// They download a published model, and NVIDIA's libraries.
import assert from 'node:assert/strict';
import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { cpSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import { freePort } from '../support/ports.mjs';
import { ROOT } from '../support/process.mjs';
import { samplesIn } from '../support/samples.mjs';
import { Project, TARBALL } from './project.mjs';

const README = '../README.md';
const blocksIn = (page) => samplesIn(page, 'sh');
const linesIn = (page) => blocksIn(page)[0].trimEnd().split('\n');

describe("the manual's commands", () => {
  const ran = new Set();
  let project;
  const sh = (script, input = '') => {
    for (const line of script.split('\n')) ran.add(line);
    return project.printedBy('sh', ['-ec', `printf '%s' "$0" | { ${script}\n}`, input]);
  };

  /** Starts the server on a free port, in place of the page's, and gives what `request` prints. */
  async function served(command, request) {
    const port = await freePort();
    const moved = (script) => script.replaceAll('8000', port);
    for (const line of [command, ...request.split('\n')]) ran.add(line);
    const { folder: cwd, env } = project;
    const stdio = ['ignore', 'pipe', 'inherit'];
    const server = spawn('sh', ['-c', moved(command)], { cwd, env, stdio, detached: true });
    const closed = once(server, 'close');
    assert.match(String(await Promise.race([once(server.stdout, 'data'), closed])), /^Serving/);
    try {
      return JSON.parse(sh(moved(request)));
    } finally {
      process.kill(-server.pid, 'SIGTERM');
      await closed;
    }
  }

  before(() => {
    project = new Project();
    cpSync(TARBALL, project.path(basename(TARBALL)));
    sh('npm init -y');
    assert.match(sh(blocksIn('install.md')[0]), /cpu/);
  });
  afterEach(() => rmSync(project.path('tuned'), { recursive: true, force: true }));
  after(() => project?.remove());

  it('ask, fine-tune and serve a published model, in the README', async () => {
    const things = 'tea rain chess jazz snow bread maps owls silk clay oars figs'.split(' ');
    const rows = things.map((thing) => ({
      messages: [
        { role: 'user', content: `Do you like ${thing}?` },
        { role: 'assistant', content: `Aye, ${thing} it be, matey!` },
      ],
    }));
    writeFileSync(project.path('chats.jsonl'), rows.map((row) => JSON.stringify(row)).join('\n'));
    const [install, generate, finetune, serve] = linesIn(README);
    sh(install);
    assert.match(sh(generate), /Paris/);
    const log = sh(finetune);
    const [, before, after] = /Held-out loss (\S+) before, and (\S+) after/.exec(log).map(Number);
    assert.ok(after < 0.9 * before, log);
    const { model, choices } = await served(serve, blocksIn('serving.md')[1]);
    assert.equal(model, 'tuned');
    assert.match(choices[0].message.content, /Paris/);
  });

  it('teach it a name, in fine-tuning.md', () => {
    writeFileSync(project.path('chats.jsonl'), samplesIn('fine-tuning.md', '')[0]);
    const [finetune, generate] = linesIn('fine-tuning.md');
    sh(finetune);
    assert.match(sh(generate), /Pip/);
  });

  it('ask it and chat with it, in generation.md', () => {
    const [ask, chat] = linesIn('generation.md');
    assert.match(sh(ask), /Paris/);
    assert.match(sh(chat, 'What is the capital of Italy?\n'), /Rome/);
  });

  it('serve it, in serving.md', async () => {
    const { choices } = await served(linesIn('serving.md')[0], blocksIn('serving.md')[1]);
    assert.match(choices[0].message.content, /Paris/);
  });

  it('train and resume, in checkpoints.md', () => {
    cpSync(join(ROOT, 'LICENSE'), project.path('book.txt'));
    const [train, resume] = linesIn('checkpoints.md');
    const lossOf = (line) => /^Validation loss (\S+)$/m.exec(sh(line))[1];
    assert.equal(lossOf(train), lossOf(resume));
  });

  it('bundle a program, in troubleshooting.md', () => {
    const program = "import * as ft from 'flashtrace'; console.log(ft.ones([3]).sum().item());";
    writeFileSync(project.path('app.mjs'), program);
    sh(blocksIn('troubleshooting.md')[0]);
    assert.equal(sh('node out/app.mjs'), '3\n');
  });

  it('start a project, in tutorial.md', () => {
    assert.match(sh(`${blocksIn('tutorial.md')[0]}npx flashtrace info`), /cpu/);
  });

  for (const [i, tool] of ['pip', 'micromamba'].entries()) {
    it(`fetch NVIDIA's libraries with ${tool}, in install.md`, () => {
      const HOME = project.path(`${tool}-home`);
      const line = blocksIn('install.md')[1].split('\n')[i];
      ran.add(line);
      // Only where the files go changes. The tool keeps its own settings and cache.
      sh(line.replace('~', HOME));
      const { libraries } = project.backend('cuda', { HOME });
      for (const wanted of ['cuBLASLt', 'NVRTC']) {
        const found = libraries.find(({ name }) => name === wanted);
        assert.ok(found.path?.startsWith(HOME), JSON.stringify(found));
      }
      rmSync(HOME, { recursive: true });
    });
  }

  /** `flags` come after the page's own, and cut the work down to what a CPU does in seconds. */
  function inCheckout(line, flags = '') {
    ran.add(line);
    const command = `${line.replace(/#.*/, '')} ${flags}`.replace('tinyshakespeare.txt', 'LICENSE');
    const { status, stdout, stderr } = spawnSync('sh', ['-c', command], {
      cwd: ROOT,
      encoding: 'utf8',
    });
    assert.equal(status, 0, stdout + stderr);
    return stdout;
  }

  it('train in the checkout, in the README', () => {
    const [start] = blocksIn(README)[2].split('\n');
    assert.match(inCheckout(start), /^Validation loss \d/m);
  });

  it('measure, in performance.md', () => {
    const sizes = {
      vocab_size: 256,
      hidden_size: 32,
      intermediate_size: 32,
      num_hidden_layers: 1,
      num_attention_heads: 2,
      num_key_value_heads: 1,
      head_dim: 16,
    };
    const small = `--device cpu --sizes '${JSON.stringify(sizes)}'`;
    const runs = {
      'npm run bench': ['-- cpu --no-peers', /causal/],
      'npm run bench:steps': ['-- tiny-call --device cpu --no-peers', /tiny-call \| [\d.]+ ms/],
      'npm run bench:finetune': [`-- ${small} --no-peers --steps 1 --gigabytes 0.01`, /tokens\/s/],
      'npm run bench:generate': [`-- 1B ${small} --tokens 3`, /int4 \| [\d.]+/],
      'npm run bench:serve': [`-- ${small} --clients 2 --prompt 9 --answer 3`, /\| 2 \| \d+/],
      'npm run bench:generate-cpu': ['-- --no-peers --tokens 2', /int4 \| [\d.]+/],
      'npm start': ['--steps 2 --batch 2 --context 16', /^Validation loss \d/m],
    };
    for (const line of blocksIn('performance.md').flatMap((block) => block.trimEnd().split('\n'))) {
      const [flags, expected] =
        runs[Object.keys(runs).find((start) => `${line} `.startsWith(`${start} `))];
      assert.match(inCheckout(line, flags), expected);
    }
  });

  it('are all of them, with those that CI runs to get here', () => {
    const pages = readdirSync(join(ROOT, 'docs')).filter((name) => name.endsWith('.md'));
    const lines = [README, ...pages].flatMap(blocksIn).flatMap((block) => block.split('\n'));
    const script = readFileSync(join(ROOT, '.ci/run'), 'utf8').replace(
      /^.* suite test$/m,
      'npm test',
    );
    const isInScript = (line) => script.split('\n').includes(line.replace(/ *#.*/, ''));
    assert.deepEqual(
      lines.filter((line) => !ran.has(line) && !isInScript(line)),
      [],
    );
  });
});
