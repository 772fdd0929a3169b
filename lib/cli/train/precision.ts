// The dtypes that `flashtrace train` gives to autocast.
const PRECISIONS = ['float32', 'bfloat16', 'float8_e4m3'] as const;

export type Precision = (typeof PRECISIONS)[number];

export function isPrecision(value: unknown): value is Precision {
  return PRECISIONS.some((precision) => precision === value);
}

/** That of attention's inputs. */
export function activationDtype(precision: Precision): 'float32' | 'bfloat16' {
  return precision === 'float32' ? precision : 'bfloat16';
}
