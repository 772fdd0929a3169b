// A JSON Schema, as a grammar in XGrammar's EBNF. Every text of the grammar is valid under the schema,
// and a keyword that cannot be held to is refused.
//
// XGrammar's own conversion passes over keywords that it lacks, lets numbers past their bounds, and
// writes keys and patterns unescaped.
import { choice, CHOICE_RULES, literal } from './ebnf';
import { numbersWithin } from './numbers';
import { characterOf, FORMATS, patternOf } from './patterns';

type Schema = Readonly<Record<string, unknown>>;

export class SchemaError extends Error {}

const JSON_RULES = String.raw`
value ::= object | array | string | number | boolean | null
object ::= "{" (string colon value (comma string colon value)*)? "}"
array ::= "[" (value (comma value)*)? "]"
string ::= "\"" rest
rest ::= ("\"" | [^\0-\x1f"\\] rest | "\\" (["\\/bfnrt] | "u" hex hex hex hex) rest) (= [,}\]:])
character ::= ${characterOf('[^]')}
hex ::= [0-9a-fA-F]
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]{1,17})? ([eE] [+-]? [0-9] [0-9]?)?
boolean ::= "true" | "false"
null ::= "null"
colon ::= ":" " "?
comma ::= "," " "?`;

/** Of a number that has bounds. */
const DECIMAL_PLACES = 6;

/** XGrammar matches more repeats than this quickly only if they are of one class. */
const MOST_REPEATS = 128;

const BOUNDS = ['minimum', 'maximum', 'exclusiveMinimum', 'exclusiveMaximum'];

const KEYWORDS = {
  object: ['properties', 'required', 'additionalProperties', 'propertyNames'],
  array: ['items', 'prefixItems', 'minItems', 'maxItems'],
  string: ['minLength', 'maxLength', 'pattern', 'format'],
  number: BOUNDS,
  integer: BOUNDS,
  boolean: [] as string[],
  null: [] as string[],
};

type Type = keyof typeof KEYWORDS;

const TYPES = Object.keys(KEYWORDS) as Type[];

/** Keywords that say nothing of what is valid. */
const ANNOTATION =
  /^(\$schema|\$id|\$comment|\$defs|definitions|title|description|default|examples?|deprecated|readOnly|writeOnly|x-.*)$/;

const isObject = (value: unknown): value is Schema =>
  typeof value === 'object' && value !== null && !Array.isArray(value);

const isOfType = (value: unknown, type: Type): boolean =>
  type === 'integer'
    ? Number.isInteger(value)
    : type === (value === null ? 'null' : Array.isArray(value) ? 'array' : typeof value);

function refuse(path: string, fault: string): never {
  throw new SchemaError(`${path} ${fault}`);
}

function listAt(path: string, value: unknown): unknown[] {
  return Array.isArray(value) ? value : refuse(path, 'must be an array');
}

function oneOf(path: string, choices: readonly string[]): string {
  return choices.length > 0 ? choice(choices) : refuse(path, 'allows no value');
}

/** A pair of keywords such as `minItems` and `maxItems`. */
function countsOf(path: string, schema: Schema, what: string): [number, number] {
  const [least = 0, most = Infinity] = [`min${what}`, `max${what}`].map((keyword) => {
    const count = schema[keyword] as number | undefined;
    if (count === undefined || (Number.isInteger(count) && count >= 0 && count < 2 ** 31))
      return count;
    return refuse(`${path}/${keyword}`, 'must be a whole number, 0 or more');
  });
  return least <= most ? [least, most] : refuse(path, 'allows no value');
}

const repeated = (what: string, least: number, most: number): string =>
  most <= 0 ? '""' : `${what}{${Math.max(least, 0)},${most === Infinity ? '' : most}}`;

function numberOf(path: string, schema: Schema, places: number): string {
  const given = BOUNDS.filter((keyword) => keyword in schema);
  for (const keyword of given)
    if (typeof schema[keyword] !== 'number') refuse(`${path}/${keyword}`, 'must be a number');
  return places > 0 && given.length === 0 ? 'number' : oneOf(path, numbersWithin(schema, places));
}

function stringOf(path: string, schema: Schema): string {
  const { format, pattern = FORMATS.get(format) } = schema;
  const [least, most] = countsOf(path, schema, 'Length');
  const hasLength = least > 0 || most < Infinity;
  const quoted = (inside: string): string => `"\\"" ${inside} "\\""`;
  if (pattern === undefined && format !== undefined)
    refuse(`${path}/format`, `must be one of ${[...FORMATS.keys()].join(', ')}`);
  if (pattern === undefined) {
    const isLong = (most < Infinity ? most : least) > MOST_REPEATS;
    const character = isLong ? String.raw`[^\0-\x1f"\\]` : 'character';
    return hasLength ? quoted(repeated(character, least, most)) : 'string';
  }
  if (hasLength) refuse(path, 'may have a length, or a pattern or format, but not both');
  if (typeof pattern !== 'string') refuse(`${path}/pattern`, 'must be a string');
  try {
    return quoted(patternOf(pattern));
  } catch (error) {
    return refuse(`${path}/pattern`, `cannot be used: ${(error as Error).message}`);
  }
}

class Converter {
  readonly rules: string[] = [];
  readonly #references = new Map<unknown, string>();

  constructor(private readonly root: unknown) {}

  /** Gives an expression for the values of a schema, which is at `path` in the root. */
  convert(path: string, schema: unknown): string {
    if (schema === true) return 'value';
    if (!isObject(schema)) return refuse(path, 'must be a schema');
    const keywords = Object.keys(schema).filter((keyword) => !ANNOTATION.test(keyword));
    const expectOnly = (...known: string[]): void => {
      const other = keywords.find((keyword) => !known.includes(keyword));
      if (other !== undefined) refuse(`${path}/${other}`, 'is not supported there');
    };
    if (keywords.length === 0) return 'value';
    if ('$ref' in schema) return (expectOnly('$ref'), this.#reference(`${path}/$ref`, schema.$ref));
    if ('anyOf' in schema) {
      expectOnly('anyOf');
      const choices = listAt(`${path}/anyOf`, schema.anyOf);
      return oneOf(
        path,
        choices.map((choice, i) => this.convert(`${path}/anyOf/${i}`, choice)),
      );
    }

    const named = 'type' in schema ? ([schema.type].flat() as Type[]) : undefined;
    if (named?.some((type) => !TYPES.includes(type)))
      refuse(`${path}/type`, `must be among ${TYPES.join(', ')}`);
    if ('const' in schema || 'enum' in schema) {
      expectOnly('type', 'const' in schema ? 'const' : 'enum');
      const values = 'const' in schema ? [schema.const] : listAt(`${path}/enum`, schema.enum);
      const typed = values.filter((value) =>
        (named ?? TYPES).some((type) => isOfType(value, type)),
      );
      return oneOf(
        path,
        typed.map((value) => literal(JSON.stringify(value))),
      );
    }
    expectOnly('type', ...Object.values(KEYWORDS).flat());
    const types =
      named ?? TYPES.filter((type) => KEYWORDS[type].some((keyword) => keyword in schema));
    return this.#rule(
      oneOf(
        path,
        types.map((type) => this.#typed(path, schema, type)),
      ),
    );
  }

  #rule(body: string): string {
    const name = `rule${this.rules.length}`;
    this.rules.push(`${name} ::= ${body}`);
    return name;
  }

  #typed(path: string, schema: Schema, type: Type): string {
    if (type === 'object') return this.#object(path, schema);
    if (type === 'array') return this.#array(path, schema);
    if (type === 'string') return stringOf(path, schema);
    if (type === 'boolean' || type === 'null') return type;
    return numberOf(path, schema, type === 'number' ? DECIMAL_PLACES : 0);
  }

  #reference(path: string, pointer: unknown): string {
    if (typeof pointer !== 'string' || !/^#(\/|$)/.test(pointer))
      return refuse(path, 'must point into the same schema');
    const known = this.#references.get(pointer);
    if (known) return known;
    let target = this.root;
    for (const step of decodeURIComponent(pointer).split('/').slice(1)) {
      const key = step.replaceAll('~1', '/').replaceAll('~0', '~');
      if (!Object.hasOwn(Object(target) as object, key)) refuse(path, 'points to nothing');
      target = (target as Schema)[key];
    }
    const name = `reference${this.#references.size}`;
    this.#references.set(pointer, name);
    const body = this.convert(pointer, target);
    this.rules.push(`${name} ::= ${body}`);
    return name;
  }

  /** An object has its named properties in their order. Only one that names none may have others. */
  #object(path: string, schema: Schema): string {
    const { properties = {}, additionalProperties: others = true, propertyNames = true } = schema;
    if (!isObject(properties)) return refuse(`${path}/properties`, 'must be an object');
    if (propertyNames !== true && JSON.stringify(propertyNames) !== '{"type":"string"}')
      refuse(`${path}/propertyNames`, 'is not supported');
    const required = new Set(listAt(`${path}/required`, schema.required ?? []).map(String));
    const valueOf = (key?: string): string =>
      key !== undefined && Object.hasOwn(properties, key)
        ? this.convert(`${path}/properties/${key}`, properties[key])
        : this.convert(`${path}/additionalProperties`, others);
    const keys = [...new Set([...Object.keys(properties), ...required])];
    if (keys.length === 0) {
      const entry = others !== false && `string colon ${valueOf()}`;
      return entry ? `"{" (${entry} (comma ${entry})*)? "}"` : '"{}"';
    }
    // From the last key back: the entries from here on, as an object's first ones and after others.
    let [first, later] = ['""', '""'];
    for (const key of keys.toReversed()) {
      const entries = `${literal(JSON.stringify(key))} colon ${valueOf(key)} ${later}`;
      [first, later] = required.has(key)
        ? [entries, `comma ${entries}`]
        : [this.#rule(choice([entries, first])), this.#rule(choice([`comma ${entries}`, later]))];
    }
    return `"{" ${first} "}"`;
  }

  #array(path: string, schema: Schema): string {
    const { items = true, prefixItems = [] } = schema;
    const [least, most] = countsOf(path, schema, 'Items');
    const leading = listAt(`${path}/prefixItems`, prefixItems)
      .slice(0, most)
      .map((item, i) => this.convert(`${path}/prefixItems/${i}`, item));
    const count = leading.length;
    if (items === false || most === count)
      return least > count ? refuse(path, 'allows no value') : `"[" ${leading.join(' comma ')} "]"`;
    const item = this.convert(`${path}/items`, items);
    const start = count > 0 ? leading : [item];
    const more = repeated(`(comma ${item})`, least - start.length, most - start.length);
    return `"[" (${start.join(' comma ')} ${more})${least + count === 0 ? '?' : ''} "]"`;
  }
}

export function grammarOf(schema: unknown): string {
  const converter = new Converter(schema);
  return [
    `root ::= ${converter.convert('#', schema)}`,
    ...converter.rules,
    JSON_RULES,
    CHOICE_RULES,
  ].join('\n');
}
