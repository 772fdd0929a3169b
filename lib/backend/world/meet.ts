// One rank's side of the rendezvous, as a program: it reads a Meeting and prints an Outcome.
import { readFileSync } from 'node:fs';
import { receive, visit, type Meeting } from './meeting';
import { meetInStore } from './torch-store';

const meeting = JSON.parse(readFileSync(0, 'utf8')) as Meeting;
const meet = meeting.hasStore ? meetInStore : meeting.rank === 0 ? receive : visit;
void meet(meeting).then((outcome) =>
  process.stdout.write(JSON.stringify(outcome), () => process.exit()),
);
