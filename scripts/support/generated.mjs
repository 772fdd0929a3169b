// The C++ headers that follow from the declarations in lib/backend/kernels, as built into dist/.
import { ENUMS } from '../../dist/backend/kernels/enums.js';
import { FIELDS } from '../../dist/backend/kernels/launch.js';

const PRIMITIVES = {
  tensor: 'TensorView',
  operand: 'Operand',
  number: 'double',
  int: 'int32_t',
  size: 'int64_t',
  flag: 'bool',
  function: 'ScalarFunction',
};

/** The enumerators whose C++ names are not simply in Pascal case. */
const SPELLINGS = { bfloat16: 'BFloat16', float8_e4m3: 'Float8', uint8: 'UInt8', argmax: 'ArgMax' };

const enumeratorOf = (name) =>
  SPELLINGS[name] ?? name.replace(/(?:^|-)(.)/g, (_, first) => first.toUpperCase());
const snakeCase = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

function header(source, include, namespace, blocks) {
  const preamble = [
    `// Written by \`npm run generate\` from lib/backend/kernels/${source}. Do not edit it.`,
    '// clang-format off',
    '#pragma once',
  ].join('\n');
  const parts = [preamble, `#include "${include}"`, `namespace ${namespace} {`, ...blocks];
  return `${parts.join('\n\n')}\n\n}  // namespace ${namespace}\n`;
}

function enumOf([name, choices]) {
  return [
    `enum class ${name} : int32_t { ${choices.map(enumeratorOf).join(', ')} };`,
    `template <> struct Choices<${name}> { static constexpr int kCount = ${choices.length}; };`,
  ].join('\n');
}

function memberOf({ name, type, isOptional, isList }) {
  const one = PRIMITIVES[type] ?? type;
  const optional = type === 'tensor' ? 'OptionalTensor' : `std::optional<${one}>`;
  const whole = isList ? `std::vector<${one}>` : isOptional ? optional : one;
  return `  ${whole} ${snakeCase(name)} = reader.read<${whole}>();`;
}

function structOf([name, fields]) {
  return [`struct ${name} {`, '  Reader& reader;', ...fields.map(memberOf), '};'].join('\n');
}

/** The text of each, by its path. */
export const GENERATED = {
  'native/common/enums.h': header('enums.ts', 'common/portable.h', 'ft', [
    'template <class Enum> struct Choices;',
    ...Object.entries(ENUMS).map(enumOf),
  ]),
  'native/binding/arguments.h': header(
    'declarations.ts',
    'binding/reader.h',
    'ft::args',
    Object.entries(FIELDS).map(structOf),
  ),
};
