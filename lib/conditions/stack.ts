// What a stack shows to be a tensor: the result of the user's call into the library, and then of
// each function that returns it.
import type { AnyNode, CallExpression } from 'acorn';
import { mode } from '../core/mode';
import { framesOf, isOwn, layerOf, type Site } from '../core/site';
import { Flow, Uncertainty, weakened, type Value } from './flow';
import { IS_V8 } from './inspector';
import { givesBool, isTensorFunction, isTensorMethod, WRAPPERS } from './library';
import { ConditionError, type Misuse } from './misuse';
import { positionIn, scriptOf, type Parsed } from './scripts';
import { calleeOf, isFunction, lastNameOf, type Syntax } from './syntax';

type Frame = NodeJS.CallSite;

/** The array methods that take their callback's result as a condition. */
const SEARCHES = /^(every|some|filter|find(Last)?(Index)?)$/;

const isLibrary = (frame: Frame): boolean => isOwn(frame.getFileName() ?? '');
const isBuiltIn = (frame: Frame): boolean => frame.getLineNumber() === null;
const isUser = (frame: Frame): boolean => !isLibrary(frame) && !isBuiltIn(frame);
const nameOf = (frame: Frame): string => frame.getFunctionName() ?? '';
const folderOf = (frame: Frame): string => layerOf(frame.getFileName() ?? '') ?? '';

/** The trap of a proxy around a module's method, which gives what that does. */
const isProxyTrap = (frame: Frame): boolean =>
  nameOf(frame) === 'apply' && isLibrary(frame) && folderOf(frame) === 'nn';

/** The call stacks that have been checked, each cut where a tensor can be returned no further. */
const passed = new Set<string>();

function refuse({ script }: Parsed, misuse: Misuse): never {
  throw new ConditionError(misuse, positionIn(script, misuse.node.start), !!mode.mod);
}

/** Whether the call that enters the library at `frame` gives a tensor. */
function givesTensor(frame: Frame): boolean {
  const name = nameOf(frame);
  const folder = folderOf(frame);
  if (!isLibrary(frame) || folder === 'compile') return false;
  return isTensorFunction(name) || (isTensorMethod(name) && ['ops', 'core'].includes(folder));
}

/** The user's frames from `first` on, and past `noGrad` and the like, up to the mod or the body. */
function callersFrom(frames: readonly Frame[], first: number): Frame[] {
  const callers: Frame[] = [];
  for (let i = first; i < frames.length; i++) {
    const frame = frames[i];
    if (!isLibrary(frame)) callers.push(frame);
    else if (folderOf(frame) !== 'core') break;
    else if (i + 1 < frames.length && !isLibrary(frames[i + 1]) && !WRAPPERS.has(nameOf(frame)))
      break;
  }
  return callers;
}

/** Whether a call reaches one function on every run. A method or a callback may be replaced. */
function isFixed(syntax: Syntax, call: CallExpression): boolean {
  const callee = calleeOf(call);
  const root = callee.type === 'MemberExpression' && !callee.computed ? callee.object : callee;
  const { declaration, writes = [] } = syntax.variableOf(root) ?? {};
  const init = declaration?.type === 'VariableDeclarator' ? declaration.init : undefined;
  const isImported = declaration?.type.startsWith('Import') ?? false;
  const isRequired = init?.type === 'CallExpression' && lastNameOf(init.callee) === 'require';
  return isFunction(syntax.definitionOf(callee)) || ((isImported || isRequired) && !writes.length);
}

function followReturns(entry: string, callers: readonly Frame[]): void {
  const inMod = !!mode.mod;
  let value: Value | undefined = { uncertainty: Uncertainty.None, isTruthValue: givesBool(entry) };
  for (const [i, frame] of callers.entries()) {
    const isSearch = isBuiltIn(frame) && SEARCHES.test(nameOf(frame));
    const user = isSearch ? (callers[i + 1] as Frame | undefined) : frame;
    const parsed = user && isUser(user) ? scriptOf(user) : undefined;
    const call = user && parsed?.syntax.at(user.getPosition());
    if (!value || !parsed || call?.type !== 'CallExpression') return;
    if (isSearch) {
      const misuse = { node: call, use: 'condition', operator: `${nameOf(frame)}()` } as const;
      return value.uncertainty === Uncertainty.None ? refuse(parsed, misuse) : undefined;
    }
    const { syntax } = parsed;
    const isDirect = i === 0 && lastNameOf(calleeOf(call)) === entry;
    if (!isDirect && !isFixed(syntax, call)) value = weakened(value, Uncertainty.Result);
    const rules = { inMod, infers: false, report: (misuse: Misuse) => refuse(parsed, misuse) };
    const flow: Flow = new Flow({ syntax }, syntax.functionAround(call), rules);
    value = flow.fromExpression(call, value).result;
  }
}

/**
 * Throws if the user's code uses the tensor that an op gives as a condition. `site` is from within
 * that op. For a stack that it has seen, it only reads the frames.
 */
export function checkConditions(site: Site): void {
  const frames = IS_V8 ? framesOf(site).filter((frame) => !isProxyTrap(frame)) : [];
  const first = frames.findIndex(isUser);
  if (first < 1 || !givesTensor(frames[first - 1])) return;
  // An op in one of the library's own mods says nothing about the code that called attention.
  if (frames.slice(0, first).some((frame) => nameOf(frame) === 'callChecked')) return;
  const entry = nameOf(frames[first - 1]);
  const callers = callersFrom(frames, first);
  const places = callers.map((frame) => `${frame.getScriptHash()}${frame.getPosition()}`);
  const key = `${entry} ${!!mode.mod} ${places.join()}`;
  if (passed.has(key)) return;
  followReturns(entry, callers);
  passed.add(key);
}

/** Throws if `site`, in a tensor's conversion to a string, is for `array[tensor]`. */
export function checkIndex(site: Site): void {
  const frame = IS_V8 ? framesOf(site).find((found) => !isLibrary(found)) : undefined;
  const parsed = frame && isUser(frame) ? scriptOf(frame) : undefined;
  const member = frame && parsed?.syntax.at(frame.getPosition());
  if (!parsed || member?.type !== 'MemberExpression') return;
  // In `${tensors[0]}` the conversion has no position of its own, and V8 gives the one before.
  const isPrinting = (outer: AnyNode): boolean => outer.type === 'TemplateLiteral';
  const outer = parsed.syntax.around(member, (node) => isPrinting(node) || isFunction(node));
  if (!outer || !isPrinting(outer))
    refuse(parsed, { node: member.property, use: 'index', operator: '[]' });
}
