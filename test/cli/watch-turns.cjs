// Preloaded, it prints the most CPU time that the main thread spent between two turns of its event
// loop. Unlike the time on the wall, that does not grow while other processes have the cores.
const { readFileSync } = require('node:fs');
const { isMainThread } = require('node:worker_threads');

const cpuMilliseconds = () => parseInt(readFileSync('/proc/thread-self/schedstat', 'utf8')) / 1e6;

if (isMainThread) {
  let [last, longest] = [cpuMilliseconds(), 0];
  const turn = () => {
    const now = cpuMilliseconds();
    [last, longest] = [now, Math.max(longest, now - last)];
  };
  setInterval(turn, 5).unref();
  process.on('exit', () => {
    turn();
    console.error(`longest turn ${longest}`);
  });
}
