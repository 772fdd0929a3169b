// `flashtrace info`: what works on this machine, and why the rest does not.
import * as ft from '..';
import { splitArguments } from './usage';

const USAGE = [
  'Usage: flashtrace info [--json]',
  '',
  'Shows the versions, the devices, the driver and libraries that were found and where, and each',
  'attention path, with the reason for whatever is not available.',
  '',
  '  --json   what ft.info() returns',
  '  --help',
  '',
  'Exits with 0 if attention runs on the CPU, GPU or no GPU; with 1 if it does not; with 2 on a bad flag.',
].join('\n');

type Backend = ft.Info['backends'][number];

const INDENT = 18;

function line(label: string, text: string): string {
  return `${label.padEnd(INDENT - 1)} ${text.replaceAll('\n', `\n${' '.repeat(INDENT)}`)}`;
}

function status({ reason }: { reason?: string }, otherwise = 'available'): string {
  return reason === undefined ? otherwise : `not available: ${reason}`;
}

function section(backend: Backend): string {
  const { name, notes, devices, libraries, attentionPaths } = backend;
  return [
    line(name, status(backend)),
    ...notes.map((note) => line('', note)),
    ...devices.map(({ device, name, architecture, processors, memoryBytes }) => {
      const units = `${processors} ${device === 'cpu' ? 'threads' : 'multiprocessors'}`;
      return line(
        `  device ${device}`,
        `${name}, ${architecture}, ${units}, ${(memoryBytes / 2 ** 30).toFixed(1)} GiB`,
      );
    }),
    ...libraries.map((library) => {
      const { name, version, path } = library;
      const parts = [version, path && `at ${path}`, status(library, path ? '' : undefined)];
      return line(`  ${name}`, parts.filter(Boolean).join(' '));
    }),
    ...attentionPaths.map((path) =>
      line('  attention', `${path.name}: ${status(path, `runs on ${path.devices.join(', ')}`)}`),
    ),
  ].join('\n');
}

export function infoCommand(args: string[]): void {
  const { values } = splitArguments(args, { options: { json: { type: 'boolean' } } });
  if (values.help) return console.log(USAGE);
  const info = ft.info();
  const { versions, platform, backends } = info;
  const title = `flashtrace ${versions.flashtrace}, Node ${versions.node}, ${platform}`;
  console.log(
    values.json ? JSON.stringify(info, null, 2) : [title, ...backends.map(section)].join('\n\n'),
  );
  if (!backends[0].attentionPaths[0].available) process.exitCode = 1;
}
