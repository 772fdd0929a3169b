// Which kernels a GPU runs for a launch with mods. The choices are those that
// native/gpu/attention/dispatch.cc and the launchers behind it make for the kernels' host side.
import type { DType } from '../../backend/view';
import type { ViewsOf } from '../../core/dispatch/registry';
import { inKernelOrder, keySizes } from '../layout';
import type { AttentionPath } from '../paths';
import type { Problem } from '../problem';

export interface Kernel {
  /** Under native/. */
  readonly header: string;
  /** In terms of `Mods`. It has `Params`, `kThreads` and `run`. */
  readonly type: string;
  /** Whether it makes the gradients of the score mod's tensors. */
  readonly withPartials?: boolean;
}

export const MATH_HEADERS = {
  scalar: 'common/scalar.h',
  'sm90::approximate': 'cuda/sm90/approximate.cuh',
};

/** All that a launch's source depends on, beside its mods. */
export interface Selection {
  readonly kernels: readonly Kernel[];
  readonly decodes?: boolean;
  /** The namespace of the scalar functions. */
  readonly math: keyof typeof MATH_HEADERS;
  readonly dtype?: DType;
  readonly constants: Readonly<Record<string, number | boolean>>;
}

export const CLASSIFIER: Selection = {
  kernels: [{ header: 'gpu/attention/mods/classify.cuh', type: 'gpu::Classifier<Mods>' }],
  math: 'scalar',
  constants: {},
};

const PORTABLE_PATHS: Partial<Record<AttentionPath, string>> = {
  'portable-sm75': 'PortableSm75',
  'portable-sm86': 'PortableSm86',
  'portable-mfma': 'PortableMfma',
};

const DECODING_CHIPS: Partial<Record<AttentionPath, string>> = {
  'portable-sm75': 'Turing',
  'portable-mfma': 'Cdna',
};

function hopperKernels(backward: boolean, twoPasses: boolean): Kernel[] {
  const names = !backward ? ['Forward'] : twoPasses ? ['OverKeys', 'OverQueries'] : ['Backward'];
  return names.map((name) => ({
    header: 'cuda/sm90/generated.cuh',
    type: `sm90::Generated<Mods>::${name}`,
    withPartials: name !== 'OverKeys',
  }));
}

function portableKernel(path: AttentionPath, backward: boolean): Kernel {
  const family = `mma::Generated<Mods, AttentionPath::${PORTABLE_PATHS[path] ?? 'PortableSm80'}>`;
  const type = `${family}::${backward ? 'Backward' : 'Forward'}`;
  return { header: 'gpu/attention/portable/generated.cuh', type, withPartials: true };
}

function decodingKernel(path: AttentionPath, rows: number): Kernel {
  const chip = `portable::decoding::${DECODING_CHIPS[path] ?? 'Ampere'}`;
  const share = `portable::decoding::WarpsShare::${rows <= 16 ? 'Keys' : 'Rows'}`;
  const type = `portable::decoding::Generated<Mods, ${chip}, ${share}>`;
  return { header: 'gpu/attention/decode/generated.cuh', type };
}

/** Nothing is selected for a problem that has no scores. */
export function select(problem: ViewsOf<Problem>, backward: boolean): Selection | undefined {
  const { q, k, v, layout = 'bshd', path = 'cpu', dropout, segmentIdsQ, cuSeqlensQ } = problem;
  const [batch, queries, heads, headDim] = inKernelOrder(q.shape, layout);
  const [, keys, kvHeads, valueDim] = keySizes(v, problem);
  if (batch * queries * keys === 0 || cuSeqlensQ?.shape[0] === 1) return undefined;
  const dim = [64, 128].find((size) => size >= Math.max(headDim, valueDim)) ?? 256;
  const exact = backward && Boolean(problem.deterministic);
  const hasKeysToShare = keys >= 256 || problem.blockTable !== undefined;
  const decodes =
    !backward && queries <= 16 && hasKeysToShare && !(dropout || segmentIdsQ || cuSeqlensQ);
  const takesWgmma = path === 'sm90' && k.dtype !== 'float32';
  return {
    kernels:
      takesWgmma && !decodes
        ? hopperKernels(backward, exact || dim > 128)
        : [
            decodes
              ? decodingKernel(path, (queries * heads) / kvHeads)
              : portableKernel(path, backward),
          ],
    decodes,
    math: takesWgmma ? 'sm90::approximate' : 'scalar',
    dtype: q.dtype,
    constants: {
      ...{ kDim: dim, kDrops: Boolean(dropout), kSegments: Boolean(segmentIdsQ) },
      ...{ kExact: exact, kForward: !backward },
    },
  };
}
