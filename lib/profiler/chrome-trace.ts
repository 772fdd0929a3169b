// The Trace Event format, which Perfetto and chrome://tracing open.
import type { Span, Timeline } from './session';

const PROCESS = 1;

/** Whole nanoseconds, so that spans which end together still nest once a viewer has rounded them. */
function microseconds({ start, end }: Span): { ts: number; dur: number } {
  const [from, to] = [start, end].map((time) => Math.round(time * 1e6));
  return { ts: from / 1e3, dur: (to - from) / 1e3 };
}

/** One track for the host, and one for each device. */
export function chromeTraceOf({ ops, ranges }: Timeline): object {
  const devices = [...new Set(ops.map(({ device }) => device))];
  const tracks = ['host', ...devices];
  const on = (track: string): object => ({ pid: PROCESS, tid: tracks.indexOf(track) + 1 });
  const slice = (cat: string, name: string, track: string, span: Span, args = {}): object => ({
    ph: 'X',
    cat,
    name,
    ...on(track),
    ...microseconds(span),
    args,
  });

  const traceEvents = [
    { ph: 'M', name: 'process_name', pid: PROCESS, args: { name: 'flashtrace' } },
    ...tracks.map((name) => ({ ph: 'M', name: 'thread_name', ...on(name), args: { name } })),
    // Ranges come first: of two slices that start together, viewers take the earlier as the parent.
    ...ranges.flatMap(({ name, onHost, ops: inside }) => [
      slice('range', name, 'host', onHost),
      ...devices.flatMap((device) => {
        const spans = inside.filter((op) => op.device === device).map((op) => op.onDevice);
        if (spans.length === 0) return [];
        return slice('range', name, device, {
          start: spans[0].start,
          end: spans[spans.length - 1].end,
        });
      }),
    ]),
    ...ops.flatMap(({ name, device, inputs, onHost, onDevice }) => [
      slice('op', name, 'host', onHost, { inputs }),
      slice('op', name, device, onDevice, { inputs }),
    ]),
  ];
  return { traceEvents, displayTimeUnit: 'ms' };
}
