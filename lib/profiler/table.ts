import { deviceTimeOf, type ProfileRow } from './rows';
import type { Timeline } from './session';

/** An optimizer's step takes hundreds. */
const MAX_INPUTS = 4;

interface Column {
  readonly title: string;
  readonly numeric?: boolean;
  /** A column that no row fills is left out. */
  cell(row: ProfileRow): string | undefined;
}

/** A name cannot break a row or drive the terminal. */
function printable(text: string): string {
  return text.replace(
    /\p{Cc}/gu,
    (control) => `\\x${control.charCodeAt(0).toString(16).padStart(2, '0')}`,
  );
}

function listInputs(inputs: readonly string[]): string {
  const more = inputs.length - MAX_INPUTS;
  return inputs.slice(0, MAX_INPUTS).join(' ') + (more > 0 ? ` and ${more} more` : '');
}

const COLUMNS: readonly Column[] = [
  { title: 'name', cell: ({ kind, name }) => printable(kind === 'range' ? `[${name}]` : name) },
  { title: 'device', cell: ({ device }) => device },
  { title: 'calls', numeric: true, cell: ({ calls }) => String(calls) },
  { title: 'host ms', numeric: true, cell: ({ hostMs }) => hostMs.toFixed(3) },
  { title: 'device ms', numeric: true, cell: ({ deviceMs }) => deviceMs.toFixed(3) },
  {
    title: 'wait ms',
    numeric: true,
    cell: ({ waitMs }) => (waitMs > 0 ? waitMs.toFixed(3) : undefined),
  },
  { title: 'share', numeric: true, cell: ({ share }) => `${(100 * share).toFixed(1)}%` },
  { title: 'inputs', cell: ({ inputs }) => inputs && listInputs(inputs) },
];

export function formatTable(rows: readonly ProfileRow[], { ops, wallMs }: Timeline): string {
  const columns = COLUMNS.flatMap((column) => {
    const cells = rows.map((row) => column.cell(row) ?? '');
    if (!cells.some(Boolean)) return [];
    cells.unshift(column.title);
    const width = cells.reduce((most, { length }) => Math.max(most, length), 0);
    return [cells.map((cell) => (column.numeric ? cell.padStart(width) : cell.padEnd(width)))];
  });
  const lines = (columns[0] ?? []).map((_, line) =>
    columns
      .map((cells) => cells[line])
      .join('  ')
      .trimEnd(),
  );
  const total = `ops: ${ops.length}, device: ${deviceTimeOf(ops).toFixed(3)} ms, wall: ${wallMs.toFixed(3)} ms`;
  return [...lines, total].join('\n');
}
