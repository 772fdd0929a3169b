// A process or a worker thread that saves versions as it is told, and says when each has begun and ended.
import { parentPort } from 'node:worker_threads';
import { saveVersion } from './versions.mjs';

const port = parentPort ?? process;
const tell = (message) => (parentPort ? parentPort.postMessage(message) : process.send(message));

port.on('message', (order) => {
  const saving = saveVersion(order);
  tell({ begun: order.version });
  saving.then(
    () => tell({ ended: order.version }),
    (error) => tell({ ended: order.version, error: error.stack }),
  );
});
tell({ isReady: true });
