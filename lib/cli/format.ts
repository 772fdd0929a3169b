// Counts, times and loss curves as text for a terminal.

export function formatCount(count: number): string {
  return Math.round(count).toLocaleString('en-US');
}

export function formatSeconds(seconds: number): string {
  const whole = Math.round(seconds);
  return whole < 60 ? `${whole} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

export function mean(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

export function lossCurve(losses: readonly number[], width = 60, height = 10): string {
  const columns = Math.min(width, losses.length);
  const edge = (column: number): number => Math.round((column * losses.length) / columns);
  const points = Array.from({ length: columns }, (_, column) =>
    mean(losses.slice(edge(column), edge(column + 1))),
  );
  const [low, high] = [Math.min(...points), Math.max(...points)];
  const rowOf = (point: number): number =>
    Math.round(((high - point) / (high - low || 1)) * (height - 1));
  const rows = Array.from({ length: height }, (_, row) => {
    const label = (high - ((high - low) * row) / (height - 1)).toFixed(2).padStart(6);
    return `${label} ┤${points.map((point) => (rowOf(point) === row ? '•' : ' ')).join('')}`.trimEnd();
  });
  const end = `step ${losses.length}`;
  return [...rows, `       └${'─'.repeat(columns)}`, `        ${end.padStart(columns)}`].join('\n');
}
