// A parsed text, with what its tree leaves out: each node's parent, and what each name refers to.
import type * as Acorn from 'acorn';
import type { AnyNode, CallExpression, Identifier, MemberExpression, Pattern } from 'acorn';
import { createRequire } from 'node:module';

export type FunctionNode = Extract<AnyNode, { params: unknown }>;

export interface Variable {
  /** A declarator, a function, a class, an import or a catch clause. */
  readonly declaration: AnyNode;
  readonly name: Identifier;
  readonly reads: Identifier[];
  /** The assignments and the like that change it, but for its first declaration. */
  readonly writes: AnyNode[];
}

let acorn: typeof Acorn | undefined;

/** Either kind of file, and a function that has been cut out of one. */
const LENIENT = {
  ecmaVersion: 'latest',
  allowImportExportEverywhere: true,
  allowReturnOutsideFunction: true,
  allowSuperOutsideMethod: true,
  checkPrivateFields: false,
} as const;

const BLOCKS = /^(Program|BlockStatement|StaticBlock|SwitchStatement|For(In|Of)?Statement)$/;

export function isFunction(node: AnyNode | null | undefined): node is FunctionNode {
  return !!node && 'params' in node;
}

function childrenOf(node: AnyNode): AnyNode[] {
  const values = Object.values(node).flat() as (Partial<AnyNode> | null | undefined)[];
  return values.filter((value): value is AnyNode => typeof value?.type === 'string');
}

function namesIn(pattern: Pattern | null): Identifier[] {
  switch (pattern?.type) {
    case 'Identifier':
      return [pattern];
    case 'AssignmentPattern':
      return namesIn(pattern.left);
    case 'RestElement':
      return namesIn(pattern.argument);
    case 'ArrayPattern':
      return pattern.elements.flatMap(namesIn);
    case 'ObjectPattern':
      return pattern.properties.flatMap((item) => namesIn('value' in item ? item.value : item));
    default:
      return [];
  }
}

/** What is called, without the `(0, f)` that tsc and esbuild put around an import. */
export function calleeOf({ callee }: CallExpression): AnyNode {
  return callee.type === 'SequenceExpression' ? (callee.expressions.at(-1) as AnyNode) : callee;
}

/** The `b` of `b` or of `a.b`. */
export function lastNameOf(node: AnyNode): string | undefined {
  const last = node.type === 'MemberExpression' && !node.computed ? node.property : node;
  return last.type === 'Identifier' ? last.name : undefined;
}

export class Syntax {
  private readonly nodes: AnyNode[];
  private readonly parents = new Map<AnyNode, AnyNode>();
  private readonly scopes = new Map<AnyNode, Map<string, Variable>>();
  private readonly returns = new Map<AnyNode | undefined, AnyNode[]>();
  /** By each offset that a stack may give for it. */
  private readonly places = new Map<number, CallExpression | MemberExpression>();

  private constructor(
    readonly text: string,
    root: AnyNode,
  ) {
    this.nodes = [root];
    for (const node of this.nodes) {
      for (const child of childrenOf(node)) {
        this.parents.set(child, node);
        this.nodes.push(child);
      }
    }
    const targets = new Set(this.nodes.flatMap((node) => this.declareIn(node)));
    for (const node of this.nodes) this.note(node, targets);
  }

  /** Undefined for syntax that is newer than the parser. */
  static of(text: string): Syntax | undefined {
    acorn ??= createRequire(__filename)('acorn') as typeof Acorn;
    for (const sourceType of ['module', 'script'] as const) {
      try {
        return new Syntax(text, acorn.parse(text, { ...LENIENT, sourceType }));
      } catch (error) {
        if (!(error instanceof SyntaxError)) throw error;
      }
    }
    return undefined;
  }

  outermostFunction(): FunctionNode | undefined {
    return this.nodes.find(isFunction);
  }

  /** The call or the `a[i]` that a frame at `offset` is in the middle of. */
  at(offset: number): AnyNode | undefined {
    return this.places.get(offset);
  }

  parentOf(node: AnyNode): AnyNode {
    return this.parents.get(node) ?? node;
  }

  /** The nearest node around `node` that passes `test`. */
  around(node: AnyNode, test: (outer: AnyNode) => boolean): AnyNode | undefined {
    let outer = this.parents.get(node);
    while (outer && !test(outer)) outer = this.parents.get(outer);
    return outer;
  }

  functionAround(node: AnyNode): FunctionNode | undefined {
    return this.around(node, isFunction) as FunctionNode | undefined;
  }

  /** What its `return` statements give: an expression, or the bare statement. */
  resultsOf(fn: FunctionNode): readonly AnyNode[] {
    return fn.expression ? [fn.body] : (this.returns.get(fn) ?? []);
  }

  /** Undefined for anything but a name that this text declares. */
  variableOf(node: AnyNode): Variable | undefined {
    if (node.type !== 'Identifier') return undefined;
    const scope = this.around(node, (outer) => this.scopes.get(outer)?.has(node.name) ?? false);
    return scope && this.scopes.get(scope)?.get(node.name);
  }

  /** What a name stands for, if it is given a value once. Anything else stands for itself. */
  definitionOf(node: AnyNode): AnyNode {
    const { declaration, name, writes } = this.variableOf(node) ?? {};
    if (!declaration || writes?.length || !('id' in declaration) || declaration.id !== name)
      return node;
    return declaration.type === 'VariableDeclarator' ? (declaration.init ?? node) : declaration;
  }

  /** Declares the names that `node` does, and gives them with those that it only assigns to. */
  private declareIn(node: AnyNode): Identifier[] {
    const block = (): AnyNode | undefined => this.around(node, ({ type }) => BLOCKS.test(type));
    switch (node.type) {
      case 'VariableDeclarator': {
        const isVar = (this.parentOf(node) as Acorn.VariableDeclaration).kind === 'var';
        return this.declare(node, [node.id], isVar ? this.functionAround(node) : block());
      }
      case 'FunctionDeclaration':
        return [...this.declare(node, [node.id], block()), ...this.declare(node, node.params)];
      case 'FunctionExpression':
      case 'ArrowFunctionExpression':
        return this.declare(node, [...node.params, node.id ?? null]);
      case 'ClassDeclaration':
        return this.declare(node, [node.id], block());
      case 'CatchClause':
        return this.declare(node, [node.param ?? null]);
      case 'ImportSpecifier':
      case 'ImportDefaultSpecifier':
      case 'ImportNamespaceSpecifier':
        return this.declare(node, [node.local], block());
      case 'AssignmentExpression':
        return node.operator === '=' ? namesIn(node.left) : [];
      default:
        return [];
    }
  }

  private declare(
    declaration: AnyNode,
    patterns: readonly (Pattern | null)[],
    scope = declaration.type === 'VariableDeclarator' ? this.nodes[0] : declaration,
  ): Identifier[] {
    const variables = this.scopes.get(scope) ?? new Map<string, Variable>();
    this.scopes.set(scope, variables);
    const names = patterns.flatMap(namesIn);
    for (const name of names) {
      const earlier = variables.get(name.name);
      if (earlier) earlier.writes.push(declaration);
      else variables.set(name.name, { declaration, name, reads: [], writes: [] });
    }
    return names;
  }

  private note(node: AnyNode, targets: ReadonlySet<AnyNode>): void {
    const written =
      node.type === 'UpdateExpression'
        ? node.argument
        : /^(AssignmentExpression|For(In|Of)Statement)$/.test(node.type) && 'left' in node
          ? node.left
          : null;
    for (const name of namesIn(written as Pattern | null)) this.variableOf(name)?.writes.push(node);

    if (node.type === 'Identifier' && !targets.has(node) && !this.isKey(node)) {
      this.variableOf(node)?.reads.push(node);
    } else if (node.type === 'ReturnStatement') {
      const fn = this.functionAround(node);
      this.returns.set(fn, [...(this.returns.get(fn) ?? []), node.argument ?? node]);
    } else if (node.type === 'MemberExpression' && node.computed) {
      this.places.set(this.text.indexOf('[', node.object.end), node);
      // A store is at its operator.
      const parent = this.parentOf(node);
      if (parent.type === 'AssignmentExpression' && parent.left === node)
        this.places.set(this.text.indexOf(parent.operator, node.end), node);
      if (parent.type === 'UpdateExpression')
        this.places.set(parent.prefix ? parent.start : parent.end - 2, node);
    } else if (node.type === 'CallExpression') {
      // V8 gives the name that is called or, where there is none, the opening parenthesis.
      const { callee } = node;
      const last = callee.type === 'MemberExpression' ? callee.property : callee;
      if (lastNameOf(callee)) this.places.set(last.start, node);
      this.places.set(this.text.indexOf('(', callee.end), node);
    }
  }

  private isKey(name: Identifier): boolean {
    const parent = this.parentOf(name);
    if (!('computed' in parent) || parent.computed) return false;
    return ('key' in parent ? parent.key : parent.property) === name;
  }
}
