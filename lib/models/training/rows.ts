// Reads training data a row at a time, from text, JSONL, Parquet or an array.
import { createReadStream } from 'node:fs';
import { stat } from 'node:fs/promises';
import { extname } from 'node:path';
import * as ft from '../..';
import { badFile, messageOf } from '../checks';
import { decodeText } from '../files/json';

/** A file's path, or the rows themselves. */
export type Data = string | readonly object[];

export interface Row {
  /** For messages: the file and the line. */
  readonly where: string;
  readonly value: unknown;
  /** For a part of a text file, which the next row goes on from. */
  readonly continues?: boolean;
}

const MAX_LINE_BYTES = 64 << 20;
const TEXT_PART = 1 << 16;
const NEWLINE = 10;

async function* linesOf(path: string): AsyncGenerator<{ where: string; text: string }> {
  let [parts, size, number]: [Buffer[], number, number] = [[], 0, 1];
  const take = (): { where: string; text: string } => {
    const where = `${path}, line ${number++}`;
    const text = decodeText(where, Buffer.concat(parts)).replace(/\r\n?/g, '\n');
    if (text.includes('\0')) throw badFile(`${where} is not UTF-8 text`);
    [parts, size] = [[], 0];
    return { where, text };
  };
  for await (let chunk of createReadStream(path) as AsyncIterable<Buffer>) {
    for (let end; (end = chunk.indexOf(NEWLINE) + 1) > 0; chunk = chunk.subarray(end)) {
      parts.push(chunk.subarray(0, end));
      yield take();
    }
    parts.push(chunk);
    if ((size += chunk.length) > MAX_LINE_BYTES)
      throw badFile(`${path}, line ${number} is longer than ${MAX_LINE_BYTES >> 20} MiB`);
  }
  if (size > 0) yield take();
}

async function* jsonRows(path: string): AsyncGenerator<Row> {
  for await (const { where, text } of linesOf(path)) {
    if (text.trim() === '') continue;
    let value: unknown;
    try {
      value = JSON.parse(text);
    } catch (cause) {
      throw badFile(
        `${where} is not JSON (${messageOf(cause)}). Each line must be one whole object`,
        cause,
      );
    }
    yield { where, value };
  }
}

async function* textRows(path: string): AsyncGenerator<Row> {
  let part = '';
  for await (const { text } of linesOf(path)) {
    // Blank lines stay with the text before them, so that the last part is never blank.
    if (part.length > TEXT_PART && text.trim() !== '') {
      yield { where: path, value: { text: part }, continues: true };
      part = '';
    }
    part += text;
  }
  if (part.trim() !== '') yield { where: path, value: { text: part } };
}

/** Memory holds one group of rows at a time. */
async function* parquetRows(path: string): AsyncGenerator<Row> {
  const { asyncBufferFromFile, parquetMetadataAsync, parquetReadObjects } =
    await import('hyparquet');
  const file = await asyncBufferFromFile(path);
  const metadata = await parquetMetadataAsync(file);
  let rowStart = 0;
  for (const group of metadata.row_groups) {
    const rowEnd = rowStart + Number(group.num_rows);
    for (const value of await parquetReadObjects({ file, metadata, rowStart, rowEnd }))
      yield { where: `${path}, row ${++rowStart}`, value };
  }
}

/** The contents decide where the name does not, so that rows are never taken for plain text. */
async function readerOf(path: string): Promise<(path: string) => AsyncGenerator<Row>> {
  if (!(await stat(path)).isFile())
    throw badFile(`${path} must be a file, since it is read more than once`);
  const extension = extname(path).toLowerCase();
  if (['.csv', '.tsv', '.gz', '.zip', '.zst', '.arrow'].includes(extension))
    throw badFile(`${path} must be text, JSONL or Parquet. Convert it to one of those`);
  let start = '';
  for await (const chunk of createReadStream(path, { end: 4095, encoding: 'utf8' }))
    start += chunk as string;
  if (extension === '.parquet' || start.startsWith('PAR1')) return parquetRows;
  const isJson =
    ['.jsonl', '.ndjson', '.json'].includes(extension) || /^\s*(\[\s*)?\{\s*"/.test(start);
  return isJson ? jsonRows : textRows;
}

export async function* rowsOf(data: Data): AsyncGenerator<Row> {
  if (typeof data !== 'string')
    return yield* data.map((value, i) => ({ where: `row ${i + 1}`, value }));
  try {
    yield* (await readerOf(data))(data);
  } catch (cause) {
    throw cause instanceof ft.FlashtraceError
      ? cause
      : badFile(`${data} cannot be read: ${messageOf(cause)}`, cause);
  }
}
