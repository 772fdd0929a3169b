// A command as one of several processes, for which rank 0 speaks.
import * as ft from '..';

/** Each write still happens, with nothing in it, since its callback may be awaited. */
function mute(stream: NodeJS.WriteStream): void {
  const write = stream.write.bind(stream);
  stream.write = (_: unknown, ...rest: unknown[]) => write('', ...(rest as []));
}

/** Joins the other ranks, if there are any. Only rank 0 then prints to stdout. */
export function joinQuietly(device: ft.Device | undefined): ft.distributed.World {
  const world = ft.distributed.init({ device });
  if (world.rank > 0) mute(process.stdout);
  return world;
}
