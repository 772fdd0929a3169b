// A PyTorch script beside this file, which answers each line of JSON with one. It needs a python3
// (or $PYTHON) that has PyTorch.
import { spawn } from 'node:child_process';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';

/** `greeting` is the line that the script starts with. */
export async function startPeer(script, ...args) {
  const python = process.env.PYTHON ?? 'python3';
  const child = spawn(python, [fileURLToPath(new URL(script, import.meta.url)), ...args], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  let cause;
  child.on('error', (error) => (cause = error));
  const answer = async () => {
    const { value } = await lines.next();
    if (value !== undefined) return JSON.parse(value);
    const remedy = 'Set PYTHON to one that has PyTorch (with CUDA, for a GPU), or pass --no-peers.';
    throw new Error(`${python} did not run the peer. ${remedy}`, { cause });
  };
  const ask = (request) => (child.stdin.write(`${JSON.stringify(request)}\n`), answer());
  return { greeting: await answer(), ask, stop: () => child.stdin.end() };
}
