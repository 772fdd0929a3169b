// Follows a tensor from an expression to its uses: through variables, into helpers and out of them.
import type { AnyNode, ArrayExpression, CallExpression } from 'acorn';
import { Tensor } from '../core/tensor';
import { givesBool, isTensorMethod } from './library';
import type { Misuse } from './misuse';
import { readsOf } from './reach';
import { calleeOf, isFunction, lastNameOf, type FunctionNode, type Syntax } from './syntax';
import { comparisonOf, isDiscarded, isPredicate, isTypeTested, testOf } from './uses';

/**
 * A value is a tensor on this run, but may be absent on another, and then a test of it is sound.
 * From the most certain to the least:
 */
export enum Uncertainty {
  /** A tensor on every run, so any test is a misuse. */
  None,
  /** What a replaceable function gave. It is misused if it is a bool that is only ever tested. */
  Result,
  /** The same, but `||` may be giving it a default. */
  Parameter,
  /** No test is a misuse. */
  Optional,
}

export interface Value {
  readonly uncertainty: Uncertainty;
  /** Whether it is a bool or a mod's argument, which a helper would test for its value. */
  readonly isTruthValue: boolean;
}

export function weakened(value: Value, uncertainty: Uncertainty): Value {
  return { ...value, uncertainty: Math.max(value.uncertainty, uncertainty) };
}

/** The code that a value is in. */
export interface Code {
  readonly syntax: Syntax;
  /** What a name from outside the text, or a property of one, stands for. */
  valueAt?(node: AnyNode): unknown;
  /** The same for a function. `bound` counts its parameters before a call's first argument. */
  resolve?(callee: AnyNode): { code: Code; fn: FunctionNode; bound: number } | undefined;
}

export interface Rules {
  readonly inMod: boolean;
  /** Whether to follow what a tensor's methods give, as is needed before the code has run. */
  readonly infers: boolean;
  readonly report: (misuse: Misuse, code: Code) => void;
}

/** How many helpers deep a tensor is followed. */
const DEPTH = 4;

/** One call of `fn`. */
export class Flow {
  /** What `fn` returns, if the tensor gets there. */
  result: Value | undefined;
  private readonly syntax: Syntax;
  private readonly reached = new Map<AnyNode, Value>();

  constructor(
    private readonly code: Code,
    private readonly fn: FunctionNode | undefined,
    private readonly rules: Rules,
    private readonly depth = 0,
  ) {
    this.syntax = code.syntax;
  }

  fromExpression(node: AnyNode, value: Value): this {
    this.reach(node, value);
    return this.drain();
  }

  fromParameter(index: number, value: Value): this {
    const { syntax, fn } = this;
    const names = fn?.params.map((p) => (p.type === 'AssignmentPattern' ? p.left : p)) ?? [];
    // A function that asks for a parameter's type has code for plain values too.
    const reads = names.flatMap((name) => syntax.variableOf(name)?.reads ?? []);
    if (index < names.length && !reads.some((read) => isTypeTested(syntax, read)))
      this.assign(names[index], names[index], value);
    return this.drain();
  }

  private reach(node: AnyNode, value: Value): void {
    if (!this.reached.has(node)) this.reached.set(node, value);
  }

  /** A map's iterator visits what is added on the way. */
  private drain(): this {
    for (const [node, value] of this.reached) {
      this.reportMisuse(node, value);
      this.pass(node, value);
    }
    return this;
  }

  private reportMisuse(node: AnyNode, { uncertainty, isTruthValue }: Value): void {
    const { syntax, code } = this;
    const { inMod, report } = this.rules;
    const test = testOf(syntax, node);
    const mayBeDefault = uncertainty === Uncertainty.Parameter && !isDiscarded(syntax, node);
    if (
      test &&
      (uncertainty === Uncertainty.None ||
        (isTruthValue && uncertainty !== Uncertainty.Optional && !mayBeDefault))
    )
      report({ node, use: 'condition', operator: test }, code);
    const { operator, other } = (inMod && comparisonOf(syntax, node)) || {};
    if (operator && (!other || this.isOperand(other, uncertainty)))
      report({ node, use: 'comparison', operator }, code);
  }

  /** Whether it is a number or a tensor. `null`, a string and the like mark a tensor's absence. */
  private isOperand(node: AnyNode, uncertainty: Uncertainty): boolean {
    const isSure = uncertainty === Uncertainty.None;
    switch (node.type) {
      case 'Literal':
        return typeof node.value === 'number' || (isSure && typeof node.value === 'boolean');
      case 'UnaryExpression':
        return node.operator === '-';
      case 'BinaryExpression':
        return true;
      case 'CallExpression':
        return isSure || isTensorMethod(lastNameOf(node.callee));
      default: {
        if (lastNameOf(node) === 'undefined') return false;
        if (isSure || isFunction(this.syntax.variableOf(node)?.declaration)) return true;
        const value = this.code.valueAt?.(node);
        return typeof value === 'number' || value instanceof Tensor;
      }
    }
  }

  /** Goes on to whatever takes the value of `node`. */
  private pass(node: AnyNode, value: Value): void {
    const parent = this.syntax.parentOf(node);
    switch (parent.type) {
      case 'VariableDeclarator':
        return this.assign(parent.id, parent, value);
      case 'AssignmentExpression':
        if (parent.operator !== '=') return;
        this.assign(parent.left, parent, value);
        return this.reach(parent, value);
      case 'ArrayExpression':
        return this.destructure(parent, node, value);
      case 'SequenceExpression':
        return parent.expressions.at(-1) === node ? this.reach(parent, value) : undefined;
      case 'ChainExpression':
        return this.reach(parent, weakened(value, Uncertainty.Parameter));
      case 'LogicalExpression':
        if (parent.right === node)
          return this.reach(parent, weakened(value, Uncertainty.Parameter));
        return parent.operator === '??' ? this.reach(parent, value) : undefined;
      case 'ConditionalExpression':
        if (parent.test === node) return;
        return this.reach(parent, this.joined(value, node, [parent.consequent, parent.alternate]));
      case 'MemberExpression':
        return parent.object === node ? this.callMethod(parent, value) : undefined;
      case 'CallExpression':
        return this.passTo(parent, node, value);
      case 'ReturnStatement':
      case 'ArrowFunctionExpression':
        return this.returnValue(node, value);
    }
  }

  /** The value of whichever of `choices` is taken, `node` being the one that was. */
  private joined(value: Value, node: AnyNode, choices: readonly AnyNode[]): Value {
    const isSure = choices.every((choice) => choice === node || isPredicate(this.syntax, choice));
    return isSure ? value : weakened(value, Uncertainty.Optional);
  }

  private assign(target: AnyNode, assignment: AnyNode, given: Value): void {
    const { syntax } = this;
    const variable = syntax.variableOf(target);
    if (!variable) return;
    const { declaration, reads } = variable;
    // One that is declared before it has a tensor is an optional one.
    const isLate = declaration !== assignment && assignment !== variable.name;
    const first = declaration.type === 'VariableDeclarator' ? declaration.init : undefined;
    let value =
      isLate && first?.type !== 'CallExpression' ? weakened(given, Uncertainty.Result) : given;
    if (value.uncertainty !== Uncertainty.None) {
      if (reads.some((read) => isTypeTested(syntax, read))) return;
      const isTest = value.uncertainty === Uncertainty.Result ? testOf : isDiscarded;
      if (!reads.every((read) => isTest(syntax, read)))
        value = weakened(value, Uncertainty.Optional);
    }
    const isAlike = (write: AnyNode): boolean =>
      write.type === 'AssignmentExpression' &&
      write.operator === '=' &&
      write.left.type === 'Identifier' &&
      isPredicate(syntax, write.right);
    for (const read of readsOf(syntax, variable, assignment, isAlike)) this.reach(read, value);
  }

  /** `const [a, b] = [x, y]` */
  private destructure(array: ArrayExpression, element: AnyNode, value: Value): void {
    const declarator = this.syntax.parentOf(array);
    if (declarator.type !== 'VariableDeclarator' || declarator.id.type !== 'ArrayPattern') return;
    if (array.elements.some((item) => item?.type === 'SpreadElement')) return;
    const target = declarator.id.elements[array.elements.findIndex((item) => item === element)];
    if (target) this.assign(target, declarator, value);
  }

  private callMethod(member: AnyNode, { uncertainty }: Value): void {
    const call = this.syntax.parentOf(member);
    const name = lastNameOf(member);
    if (!this.rules.infers || call.type !== 'CallExpression' || call.callee !== member) return;
    // What may be no tensor on another run may then be an array, which has an `at` too.
    if (!isTensorMethod(name) || (uncertainty !== Uncertainty.None && name === 'at')) return;
    this.reach(call, {
      uncertainty: Uncertainty.None,
      isTruthValue: this.rules.inMod || givesBool(name),
    });
  }

  /** Into a helper, which may run no op, and so be on no stack. */
  private passTo(call: CallExpression, argument: AnyNode, value: Value): void {
    const { syntax, code, rules, depth } = this;
    const args: readonly AnyNode[] = call.arguments;
    const index = args.indexOf(argument);
    if (index < 0 || depth === DEPTH || !(value.isTruthValue || rules.inMod || rules.infers))
      return;
    if (args.slice(0, index).some(({ type }) => type === 'SpreadElement')) return;
    const local = syntax.definitionOf(calleeOf(call));
    const helper = isFunction(local) ? { code, fn: local, bound: 0 } : code.resolve?.(local);
    if (!helper) return;
    // Among bools alone, `a || b` gives no default.
    const amongBools = args.length > 1 && args.every((arg) => isPredicate(syntax, arg));
    const passed = weakened(value, amongBools ? Uncertainty.Result : Uncertainty.Parameter);
    const flow = new Flow(helper.code, helper.fn, rules, depth + 1);
    const { result } = flow.fromParameter(helper.bound + index, passed);
    if (result) this.reach(call, isFunction(local) ? result : weakened(result, Uncertainty.Result));
  }

  private returnValue(node: AnyNode, value: Value): void {
    const { syntax, fn } = this;
    if (!fn || syntax.functionAround(node) !== fn || fn.async || fn.generator) return;
    const last = fn.body.type === 'BlockStatement' ? fn.body.body.at(-1) : undefined;
    const result = this.joined(value, node, syntax.resultsOf(fn));
    this.result = !last || alwaysLeaves(last) ? result : weakened(result, Uncertainty.Optional);
  }
}

/** False where control may run off its end, so that a function gives `undefined`. */
function alwaysLeaves(statement: AnyNode | null | undefined): boolean {
  switch (statement?.type) {
    case 'BlockStatement':
      return alwaysLeaves(statement.body.at(-1));
    case 'IfStatement':
      return alwaysLeaves(statement.consequent) && alwaysLeaves(statement.alternate);
    case 'TryStatement':
      return (
        alwaysLeaves(statement.block) && alwaysLeaves(statement.handler?.body ?? statement.block)
      );
    default:
      return statement?.type === 'ReturnStatement' || statement?.type === 'ThrowStatement';
  }
}
