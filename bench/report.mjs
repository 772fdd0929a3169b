// The benchmark's results as Markdown.

const OURS = {
  auto: 'flashtrace',
  portable: 'portable',
  deterministic: 'deterministic',
  dense: 'dense',
  float8: 'float8 cache',
  layers: 'in a run of layers',
  unpaged: 'without pages',
};
const PEERS = { cudnn: 'cuDNN', fa2: 'FA2', efficient: 'memory-efficient', flex: 'FlexAttention' };
export const TITLES = { ...OURS, ...PEERS };

export function table(header, rows) {
  return [header, header.map(() => '---'), ...rows]
    .map((cells) => `| ${cells.join(' | ')} |`)
    .join('\n');
}

function eachPass(times, format) {
  return times ? Object.keys(times).map(format).join(' / ') : '';
}

export function teraflops({ flops, times }, column, pass) {
  return ((pass === 'backward' ? 2.5 : 1) * flops) / times[column][pass] / 1e9;
}

function figure(row, column) {
  return eachPass(row.times[column], (pass) =>
    row.flops ? Math.round(teraflops(row, column, pass)) : row.times[column][pass].toPrecision(3),
  );
}

function speedups(rows, ours, peer, combine) {
  return eachPass(
    rows[0].times[peer],
    (pass) =>
      `${combine(rows.map(({ times }) => times[peer][pass] / times[ours][pass])).toFixed(2)}×`,
  );
}

export const geometricMean = (ratios) =>
  Math.exp(ratios.reduce((sum, ratio) => sum + Math.log(ratio), 0) / ratios.length);
const least = (ratios) => Math.min(...ratios);

/** Each row beside its fastest peer, for each pass on its own. */
function overFastest(rows, peers) {
  const ratio = ({ times }, pass) =>
    least(peers.filter((peer) => times[peer]).map((peer) => times[peer][pass] / times.auto[pass]));
  const combined = (some, combine) =>
    ['forward', 'backward']
      .map((pass) => some.filter(({ times }) => times.auto[pass]).map((row) => ratio(row, pass)))
      .filter((ratios) => ratios.length > 0)
      .map((ratios) => `${combine(ratios).toFixed(2)}×`)
      .join(' / ');
  const summary = [combined(rows, geometricMean), combined(rows, least)];
  return { each: rows.map((row) => combined([row], least)), summary };
}

function section(suite, rows) {
  const present = (names) =>
    Object.keys(names).filter((name) => rows.some(({ times }) => times[name]));
  const [columns, peers] = [present(TITLES), present(PEERS)];
  const header = ['workload', ...columns.map((column) => TITLES[column])];
  const cells = (row) => [row.name, ...columns.map((column) => figure(row, column))];
  if (['models', 'drawn'].includes(suite) && peers.length > 0) {
    const { each, summary } = overFastest(rows, peers);
    const lines = rows.map((row, i) => [...cells(row), each[i]]);
    return `${suite}: milliseconds, forward / backward\n\n${table([...header, 'over the fastest'], lines)}\n\n${table(['geometric mean', 'worst row'], [summary])}`;
  }
  if (rows[0].bytes) {
    const rate = ({ bytes, times }, column) => (bytes / times[column].forward / 1e9).toFixed(2);
    const lines = rows.map((row) => [
      row.name,
      ...columns.map((column) => `${figure(row, column)}, ${rate(row, column)}`),
    ]);
    return `${suite}: milliseconds, and TB/s of the cache\n\n${table(header, lines)}`;
  }
  if (!rows[0].flops) {
    const ratios = (row) =>
      peers
        .filter((peer) => row.times[peer])
        .map((peer) => `${speedups([row], 'auto', peer, least)} ${PEERS[peer]}`)
        .join('; ');
    const lines = rows.map((row) => [...cells(row), ratios(row)]);
    if (suite === 'gallery' && peers.length > 0)
      lines.push(['geometric mean', '', '', speedups(rows, 'auto', 'flex', geometricMean)]);
    return `${suite}: milliseconds, forward / backward\n\n${table([...header, 'speed-up'], lines)}`;
  }
  if (suite === 'float8') {
    const lines = rows.map((row) => [
      ...cells(row),
      speedups([row], 'auto', 'cudnn', least),
      ...[row.errors.kernel, row.errors.total].map((error) => `${(100 * error).toFixed(1)}%`),
    ]);
    const titles = [...header, 'speed-up', "the kernel's error", "with the inputs' rounding"];
    return `${suite}: TFLOP/s, forward, with the peer in bfloat16\n\n${table(titles, lines)}`;
  }
  const summary = present(OURS).flatMap((ours) =>
    peers.map((peer) => [
      `${OURS[ours]} over ${PEERS[peer]}`,
      speedups(rows, ours, peer, geometricMean),
      speedups(rows, ours, peer, least),
    ]),
  );
  return `${suite}: TFLOP/s, forward / backward\n\n${table(header, rows.map(cells))}\n\n${table(['speed-up', 'geometric mean', 'worst row'], summary)}`;
}

export function report({ gpu, torch, cudnn, rows }) {
  const suites = [...new Set(rows.map(({ suite }) => suite))];
  const sections = suites.map((suite) =>
    section(
      suite,
      rows.filter((row) => row.suite === suite),
    ),
  );
  return [torch ? `${gpu}, PyTorch ${torch}, cuDNN ${cudnn}` : gpu, ...sections].join('\n\n');
}
