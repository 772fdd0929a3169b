// One process of a job that ranks.mjs has started.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';

const [folder, job, args] = process.argv.slice(2);
const [file, name] = job.split('.');
const functions = await import(`../distributed/jobs/${file}.mjs`);
const result = await functions[name](...JSON.parse(args));
writeFileSync(join(folder, process.env.OMPI_COMM_WORLD_RANK), JSON.stringify(result ?? null));
