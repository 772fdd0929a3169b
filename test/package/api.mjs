// Lists the public API from the built declarations. `node test/package/api.mjs` rewrites api.txt.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import ts from 'typescript';
import { ROOT } from '../support/process.mjs';

export const REPORT = fileURLToPath(new URL('api.txt', import.meta.url));

/** The built declarations, and the test of whether one is the package's own and public. */
export function declarations(folder = '') {
  const entry = join(ROOT, 'dist', folder, 'index.d.ts');
  const program = ts.createProgram([entry], {
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: [],
  });
  const checker = program.getTypeChecker();
  const isPublic = (declaration) =>
    !program.isSourceFileDefaultLibrary(declaration.getSourceFile()) &&
    !(ts.getCombinedModifierFlags(declaration) & ts.ModifierFlags.NonPublicAccessibilityModifier);
  const resolved = (symbol) =>
    symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol;
  return {
    checker,
    root: checker.getSymbolAtLocation(program.getSourceFile(entry)),
    isPublic,
    resolved,
  };
}

/** Each export, each member of a class (`#`) or an interface, and each string of a union. */
export const publicNames = () => [
  ...namesOf(''),
  ...['models', 'serve'].flatMap((entry) => namesOf(entry).map((name) => `${entry}/${name}`)),
];

function namesOf(folder) {
  const { checker, root, isPublic, resolved } = declarations(folder);
  const membersOf = (type) =>
    checker
      .getPropertiesOfType(type)
      .filter(({ name, declarations }) => !name.startsWith('#') && declarations?.some(isPublic))
      .map((member) => checker.symbolToString(member));

  const namesIn = (module, prefix) =>
    checker.getExportsOfModule(module).flatMap((exported) => {
      const name = prefix + exported.name;
      const symbol = resolved(exported);
      if (symbol.flags & ts.SymbolFlags.ValueModule) return namesIn(symbol, `${name}.`);
      const [value, type] = [
        checker.getTypeOfSymbol(symbol),
        checker.getDeclaredTypeOfSymbol(symbol),
      ];
      return [
        name,
        ...membersOf(value).map((member) => `${name}.${member}`),
        ...membersOf(type).map((member) => `${name}#${member}`),
        ...(type.isUnion() ? type.types : [])
          .filter((part) => part.isStringLiteral())
          .map(({ value }) => `${name} '${value}'`),
      ];
    });
  return namesIn(root, '').sort();
}

if (process.argv[1] === fileURLToPath(import.meta.url))
  writeFileSync(REPORT, `${publicNames().join('\n')}\n`);
