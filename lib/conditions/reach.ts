// Which reads of a variable are sure to see the value that one assignment gave it.
import type { AnyNode, Identifier } from 'acorn';
import type { Syntax, Variable } from './syntax';

const LOOPS = /^(For(In|Of)?|(Do)?While)Statement$/;

function holds(outer: AnyNode, inner: AnyNode): boolean {
  return outer.start <= inner.start && inner.end <= outer.end;
}

/** The code that runs only after `assignment` has, unless that is itself within an expression. */
function regionAfter(syntax: Syntax, assignment: AnyNode): AnyNode | undefined {
  const statement = syntax.parentOf(assignment);
  if (!/^(VariableDeclaration|ExpressionStatement)$/.test(statement.type)) return undefined;
  const region = syntax.parentOf(statement);
  if (region.type === 'ForStatement') return region.init === statement ? region : undefined;
  return /^(Program|BlockStatement|SwitchCase)$/.test(region.type) ? region : undefined;
}

/**
 * `assignment` is a declarator, an `=`, or the name of a parameter. `isAlike` says which other writes
 * give such a value too, and so do not matter.
 */
export function readsOf(
  syntax: Syntax,
  variable: Variable,
  assignment: AnyNode,
  isAlike: (write: AnyNode) => boolean,
): Identifier[] {
  const fn = syntax.functionAround(assignment);
  const region = assignment === variable.name ? fn : regionAfter(syntax, assignment);
  const others = variable.writes.filter((write) => write !== assignment && !isAlike(write));
  if (!region || others.some((write) => syntax.functionAround(write) !== fn)) return [];

  const isOverwrittenFor = (read: Identifier): boolean => {
    // A closure may be called at any time.
    if (syntax.functionAround(read) !== fn) return others.length > 0;
    const later = others.filter((write) => write.end > assignment.end && holds(region, write));
    const isRewritingLoop = (outer: AnyNode): boolean =>
      LOOPS.test(outer.type) && holds(region, outer) && later.some((write) => holds(outer, write));
    return later.some(({ end }) => end <= read.start) || !!syntax.around(read, isRewritingLoop);
  };
  return variable.reads.filter(
    (read) => read.start >= assignment.end && holds(region, read) && !isOverwrittenFor(read),
  );
}
