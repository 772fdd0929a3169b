// A launch is a kernel's name with its arguments, as ./declarations.ts lists them.
import type { View } from '../view';
import { KERNELS, RECORDS } from './declarations';
import { ENUMS, type Enum } from './enums';

interface Primitives {
  tensor: View;
  operand: View | number;
  number: number;
  /** An int32. */
  int: number;
  /** From 0 to 2⁵³. */
  size: number;
  flag: boolean;
  /** The name of a function in native/common/scalar.h. */
  function: string;
}

type Declared = typeof RECORDS & typeof KERNELS;
export type Kernel = keyof typeof KERNELS;

type ValueOf<Type> = Type extends `${infer Item}[]`
  ? readonly ValueOf<Item>[]
  : Type extends `${infer Present}?`
    ? ValueOf<Present>
    : Type extends keyof Primitives
      ? Primitives[Type]
      : Type extends keyof typeof ENUMS
        ? Enum<Type>
        : Type extends keyof Declared
          ? Fields<Type>
          : never;

type Optional<Types> = {
  [F in keyof Types]: Types[F] extends `${string}?` ? F : never;
}[keyof Types];

/** The values of a record, or the arguments of a kernel. */
export type Fields<Name extends keyof Declared, Types = Declared[Name]> = {
  readonly [F in Exclude<keyof Types, Optional<Types>>]: ValueOf<Types[F]>;
} & { readonly [F in Optional<Types>]?: ValueOf<Types[F]> };

export type Launch<Name extends Kernel = Kernel> = {
  [K in Name]: { readonly kernel: K } & Fields<K>;
}[Name];

/** A field of a declaration, parsed. */
export interface Field {
  readonly name: string;
  /** That of one value, without `?` or `[]`. */
  readonly type: string;
  readonly isOptional: boolean;
  readonly isList: boolean;
  /** For an enum. */
  readonly choices?: readonly string[];
  /** For a record. */
  readonly fields?: readonly Field[];
}

const DECLARED: Readonly<Partial<Record<string, Record<string, string>>>> = {
  ...RECORDS,
  ...KERNELS,
};

function parse(declaration: Readonly<Record<string, string>>): Field[] {
  return Object.entries(declaration).map(([name, text]) => {
    const [type] = text.split(/[?[]/);
    const record = DECLARED[type];
    return {
      name,
      type,
      isOptional: text.endsWith('?'),
      isList: text.endsWith('[]'),
      choices: ENUMS[type as keyof typeof ENUMS],
      fields: record && parse(record),
    };
  });
}

/** Of each record and kernel. One comes after those that it contains. */
export const FIELDS = Object.fromEntries(
  Object.entries(DECLARED).map(([name, declaration = {}]) => [name, parse(declaration)]),
) as Readonly<Record<keyof Declared, Field[]>>;

export type Values = Readonly<Record<string, unknown>>;

function mapped(fields: readonly Field[], values: Values, replace: (view: View) => View): Values {
  const result = { ...values };
  for (const { name, isList, fields: inner } of fields) {
    // Of the primitives, only a view is an object.
    const one = (value: unknown): unknown =>
      typeof value !== 'object'
        ? value
        : inner
          ? mapped(inner, value as Values, replace)
          : replace(value as View);
    result[name] = isList ? (values[name] as unknown[]).map(one) : one(values[name]);
  }
  return result;
}

/** The same launch, with what `replace` gives in the place of each tensor. */
export function mapViews<L extends Launch>(launch: L, replace: (view: View) => View): L {
  return mapped(FIELDS[launch.kernel], launch, replace) as L;
}

function collect(fields: readonly Field[], values: Values, views: View[]): void {
  for (const { name, isList, fields: inner } of fields) {
    for (const value of isList ? (values[name] as unknown[]) : [values[name]]) {
      if (typeof value !== 'object') continue;
      if (inner) collect(inner, value as Values, views);
      else views.push(value as View);
    }
  }
}

export function viewsOf(launches: readonly Launch[]): View[] {
  const views: View[] = [];
  for (const launch of launches) collect(FIELDS[launch.kernel], launch, views);
  return views;
}
