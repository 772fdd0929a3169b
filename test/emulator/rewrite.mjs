// node rewrite.mjs FROM TO
//
// Copies a header, with the two things that are not C++ turned into calls: a launch, and inline PTX.
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname } from 'node:path';

const LAUNCH = /(\w+)<<<(.*?)>>>/gs;
const ASM = /\basm(?: volatile)?\(("(\w+).*?;")(.*?)\)(?=;|\n#)/gs;
const CONSTRAINT = /[:,\s\\]*"[=+]?\w"(?=\()/g;

function call(_, text, instruction, operands) {
  const list = operands.replace(/[:\s]*"memory"/, '').replace(CONSTRAINT, ', ');
  return `emulator::ptx::${instruction}(${text}${list})`;
}

const [from, to] = process.argv.slice(2);
mkdirSync(dirname(to), { recursive: true });
writeFileSync(
  to,
  readFileSync(from, 'utf8').replace(LAUNCH, 'emulator::launcher($1, $2)').replace(ASM, call),
);
