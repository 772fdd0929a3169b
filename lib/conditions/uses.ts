// What the code around one expression does with its value.
import type { AnyNode } from 'acorn';
import { givesBool } from './library';
import { calleeOf, lastNameOf, type Syntax } from './syntax';

const STATEMENTS: Partial<Record<AnyNode['type'], string>> = {
  IfStatement: 'if',
  WhileStatement: 'while',
  DoWhileStatement: 'while',
  ForStatement: 'for',
  ConditionalExpression: '?:',
};

const TYPE_TESTS = /^is(Array|Boolean|Finite|Integer|Number|Numeric|Scalar|Tensor)/;

/** The operator that takes `node` for true or false, if one does. */
export function testOf(syntax: Syntax, node: AnyNode): string | undefined {
  const parent = syntax.parentOf(node);
  switch (parent.type) {
    case 'UnaryExpression':
      return parent.operator === '!' ? '!' : undefined;
    case 'LogicalExpression':
    case 'AssignmentExpression':
      if (!/^(&&|\|\|)/.test(parent.operator)) return undefined;
      if (parent.left === node) return parent.operator;
      return isDiscarded(syntax, parent) ? testOf(syntax, parent) : undefined;
    case 'CallExpression': {
      const { callee } = parent;
      const converts = callee.type === 'Identifier' && callee.name === 'Boolean';
      return converts && parent.arguments[0] === node ? 'Boolean()' : undefined;
    }
    default:
      return 'test' in parent && parent.test === node ? STATEMENTS[parent.type] : undefined;
  }
}

/** Whether it is tested and no more. `a || b` also gives `a`, and may be supplying a default. */
export function isDiscarded(syntax: Syntax, node: AnyNode): boolean {
  const operator = testOf(syntax, node);
  if (!operator?.startsWith('||')) return operator !== undefined;
  return isDiscarded(syntax, syntax.parentOf(node));
}

/** The operator that compares `node` for identity, if one does, and with what. */
export function comparisonOf(
  syntax: Syntax,
  node: AnyNode,
): { operator: string; other?: AnyNode } | undefined {
  const parent = syntax.parentOf(node);
  if (parent.type === 'SwitchStatement') return { operator: 'switch' };
  if (parent.type !== 'BinaryExpression' || !/^[=!]==?$/.test(parent.operator)) return undefined;
  const other = syntax.definitionOf(parent.left === node ? parent.right : parent.left);
  return { operator: parent.operator, other };
}

export function isTypeTested(syntax: Syntax, node: AnyNode): boolean {
  const parent = syntax.parentOf(node);
  if (parent.type === 'CallExpression') return TYPE_TESTS.test(lastNameOf(calleeOf(parent)) ?? '');
  return 'operator' in parent && ['typeof', 'instanceof'].includes(parent.operator);
}

/** Whether it is written as `a.lt(b)` or the like, which only a tensor has. */
export function isPredicate(syntax: Syntax, given: AnyNode): boolean {
  const node = syntax.definitionOf(given);
  if (node.type !== 'CallExpression') return false;
  return node.callee.type === 'MemberExpression' && givesBool(lastNameOf(node.callee));
}
