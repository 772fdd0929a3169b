// `flashtrace test` under a launcher. Rank 0 prints a report, line by line, so that a hang shows its place.
import { readFileSync } from 'node:fs';
import { hostname } from 'node:os';
import { join } from 'node:path';
import * as ft from '../..';
import { ROOT } from '../../backend/addon';
import { rankInfoOf } from '../../backend/world/launcher';
import { exchangeText } from '../../distributed/exchange';
import { checkCollective, CHECKED, measureBandwidth } from './collectives';
import { checkStep, PLANS } from './steps';

const TIMEOUT_SECONDS = 60;

function describeJob({ size, device, engine }: ft.distributed.World): string[] {
  const { name, architecture } = ft.deviceInfo(device);
  const places = exchangeText(`${hostname()}, ${device}: ${name}, ${architecture}`);
  // `ft.info` would start the other ranks' GPUs.
  const { version } = JSON.parse(readFileSync(join(ROOT, 'package.json'), 'utf8')) as {
    version: string;
  };
  const settings = Object.keys(process.env).filter((key) => /^(NCCL|RCCL)_/.test(key));
  return [
    `flashtrace ${version}, Node ${process.versions.node}, ${process.platform}-${process.arch}`,
    `${size} ranks from ${rankInfoOf(process.env).launcher}, through ${engine?.toUpperCase()}`,
    ...places.map((place, rank) => `  rank ${rank}: ${place}`),
    ...settings.map((key) => `  ${key}=${process.env[key]}`),
  ];
}

export function testRanks(device: ft.Device): void {
  const timeout = process.env.FLASHTRACE_TIMEOUT ? undefined : TIMEOUT_SECONDS;
  const world = ft.distributed.init({ device, timeout });
  const print = (text: string): unknown => world.rank === 0 && process.stdout.write(text);
  print(`${describeJob(world).join('\n')}\n\n`);

  const checks = [
    ...CHECKED.map((name) => [name, () => checkCollective(name, world)] as const),
    ...Object.entries(PLANS).map(
      ([name, plan]) => [`training with ${name}`, () => checkStep(plan, world)] as const,
    ),
  ];
  const failed = checks.filter(([title, check]) => {
    print(title.padEnd(34));
    const faults = exchangeText(ft.scope(check) ?? '');
    const lines = faults.flatMap((fault, rank) => (fault ? `  rank ${rank}: ${fault}\n` : []));
    print(lines.length > 0 ? `FAILED\n${lines.join('')}` : 'ok\n');
    return lines.length > 0;
  }).length;
  print(`\n${ft.scope(() => measureBandwidth(world))}\n`);
  print(`${checks.length - failed} passed, ${failed} failed\n`);
  print('To report a problem, send this with what `flashtrace info` prints.\n');
  // A launcher ends every rank once one has failed, and the report must be out by then.
  ft.distributed.barrier();
  if (failed > 0) process.exitCode = 1;
}
