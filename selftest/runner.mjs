// One process of `flashtrace test`, which lib/cli/test.ts starts. It sends each case's outcome.
import { promisify } from 'node:util';
import { matrixCases } from './matrix.mjs';

const { device, dtype, runs, grep } = JSON.parse(process.argv[2]);
const send = promisify(process.send.bind(process));

for (const { title, check } of matrixCases(dtype, runs)) {
  if (!title.includes(grep)) continue;
  let failure;
  try {
    check(device);
  } catch (error) {
    failure = String(error);
  }
  await send({ title, failure });
}
