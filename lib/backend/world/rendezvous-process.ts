// One rank's side of the rendezvous, as a program: it reads a Rendezvous and prints an Outcome.
import { readFileSync } from 'node:fs';
import { listenForRanks, connectToRank0, type Rendezvous } from './tcp-rendezvous';
import { exchangeThroughStore } from './torch-store';

const request = JSON.parse(readFileSync(0, 'utf8')) as Rendezvous;
const run = request.hasStore
  ? exchangeThroughStore
  : request.rank === 0
    ? listenForRanks
    : connectToRank0;
void run(request).then((outcome) =>
  process.stdout.write(JSON.stringify(outcome), () => process.exit()),
);
