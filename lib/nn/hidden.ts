// Detects layers that a module uses but `parameters()` cannot find, as in a #private field or a closure,
// so that they are not silently left untrained or unsaved. Only a layer that has had a gradient is an
// error: a frozen one, or a teacher under noGrad, may be hidden on purpose.
import { FlashtraceError, formatShape } from '../backend/errors';
import { captureSite, userLine } from '../core/site';
import type { Tensor } from '../core/tensor';
import { calls, watchMethod } from './calls';
import { isFoundIn, isModule, membersOf, type AnyModule, type Member } from './members';
import { noteNames } from './names';

/** What is known of a module. It does not refer to the module, which parameters may outlive. */
class ModuleRecord {
  /** The parameters and layers whose use has been looked into. */
  readonly examined = new WeakSet<object>();
  /** The hidden parameters that have had a gradient, each with its layer's description. */
  readonly hidden = new Map<Tensor, string>();
  /** The records of the modules that were under this one when it was asked for its parameters. */
  readonly listed = new Set<ModuleRecord>();
}

/** What is known of a parameter. */
class ParameterRecord {
  /** The modules whose `parameters()` have included it. */
  readonly listedBy = new Set<ModuleRecord>();
  /** The modules that hide it, until its next gradient. */
  readonly hiddenBy = new Map<ModuleRecord, string>();
  isOptimized = false;
  /** Whether the program has asked for it by itself, as for a model of its own. */
  isKnown = false;
}

function lazily<Key extends object, T>(make: () => T): (key: Key) => T {
  const made = new WeakMap<Key, T>();
  return (key) => made.get(key) ?? (made.set(key, make()).get(key) as T);
}

const moduleRecordOf = lazily<AnyModule, ModuleRecord>(() => new ModuleRecord());
const parameterRecordOf = lazily<Tensor, ParameterRecord>(() => new ParameterRecord());

/** Until these are true, a gradient and a step have nothing to check. */
let [isAnySuspected, isAnyHidden] = [false, false];

const classOf = (module: object): string => module.constructor.name || 'an unnamed module';

function privateNames(module: AnyModule): string[] {
  return [...new Set(String(module.constructor).match(/(?<=this\.)#[\w$]+/g))];
}

/** Whether `target` came in through the arguments. A callback is assumed to bring it, unless `host` has private fields. */
function isPassedIn(target: object, host: AnyModule): boolean {
  const [{ args }] = calls;
  const hasCallback = args.some((arg) => typeof arg === 'function');
  return (hasCallback && privateNames(host).length === 0) || isFoundIn(args, target);
}

/** The running module that hides `target`, if one does, and the layer that it called. */
function findHidingModule(target: object): { host: AnyModule; layer?: AnyModule } | undefined {
  const { examined } = moduleRecordOf(calls[0].module);
  if (examined.has(target)) return undefined;
  const members = membersOf(calls[0].module);
  for (const { member } of members) examined.add(member);
  if (examined.has(target)) return undefined;
  examined.add(target);
  const modules = calls.map(({ module }) => module);
  const layer = modules.find((module) => isFoundIn([module], target));
  const host = modules[(layer ? modules.indexOf(layer) : modules.length) - 1];
  return isPassedIn(target, host) ? undefined : { host, layer };
}

function usedBy(host: AnyModule): string {
  const names = privateNames(host).join(', ');
  const hint = names && ` (its private members: ${names})`;
  return `that ${classOf(host)} uses at ${userLine(captureSite())} is in none of its public fields${hint}`;
}

/** An op is recording that its result depends on `parameter`. */
export function noteUse(parameter: Tensor): void {
  const found = calls.length > 0 && findHidingModule(parameter);
  if (!found) return;
  const { host, layer } = found;
  // A layer that has been put in eval mode by itself is not meant to learn.
  if (layer && !layer.peekTraining() && host.peekTraining()) return;
  const name = layer && membersOf(layer).find(({ member }) => member === parameter)?.name;
  const shape = formatShape(parameter.shape);
  const what = layer ? `${classOf(layer)} (${name} ${shape})` : `Parameter ${shape}`;
  parameterRecordOf(parameter).hiddenBy.set(moduleRecordOf(host), `the ${what} ${usedBy(host)}`);
  isAnySuspected = true;
}

export function noteGradient(parameter: Tensor): void {
  if (!isAnySuspected) return;
  const { hiddenBy } = parameterRecordOf(parameter);
  for (const [{ hidden }, description] of hiddenBy) hidden.set(parameter, description);
  isAnyHidden ||= hiddenBy.size > 0;
  hiddenBy.clear();
}

/** `module` is giving out these of its parameters. */
export function noteRead(module: AnyModule, parameters: Iterable<Tensor>): void {
  if (calls.some((call) => call.module !== module)) return;
  for (const parameter of parameters) parameterRecordOf(parameter).isKnown = true;
}

/** `root`, which has these members, is giving `parameters` as all of its own. */
export function noteListing(
  root: AnyModule,
  members: readonly Member[],
  parameters: readonly Tensor[],
): void {
  const listing = moduleRecordOf(root);
  listing.listed.clear();
  for (const { member } of members) {
    if (!isModule(member)) continue;
    listing.listed.add(moduleRecordOf(member));
    // As a field, it did not yet exist when `Module`'s constructor ran.
    watchMethod(member, 'forward');
  }
  for (const parameter of parameters) parameterRecordOf(parameter).listedBy.add(listing);
  noteNames(listing, members, parameters);
  noteRead(root, parameters);
}

export function noteOptimizer(parameters: readonly Tensor[]): void {
  for (const parameter of parameters) parameterRecordOf(parameter).isOptimized = true;
}

/** The learning parameters that these modules hide, but for those that a larger model shares with them. */
function* hiddenIn(records: Iterable<ModuleRecord>): Generator<[Tensor, string]> {
  for (const record of records) {
    for (const [parameter, description] of record.hidden) {
      const isShared = [...parameterRecordOf(parameter).listedBy].some(({ listed }) =>
        listed.has(record),
      );
      if (!isShared && parameter.isLeaf && !parameter.disposed) yield [parameter, description];
    }
  }
}

const REMEDY =
  'Keep it in a public field or, if it is not to learn, freeze it or call it under noGrad';

/** Before a step on parameters that modules gave as all of theirs. */
export function expectAllTrained(parameters: readonly Tensor[]): void {
  if (!isAnyHidden) return;
  const listedBy = new Set(
    parameters.flatMap((parameter) => [...parameterRecordOf(parameter).listedBy]),
  );
  for (const [parameter, description] of hiddenIn([...listedBy].flatMap((l) => [...l.listed]))) {
    if (parameterRecordOf(parameter).isOptimized) continue;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `step: ${description}, so parameters() misses it. It has a gradient, and no optimizer would update it. ${REMEDY}`,
    );
  }
}

/** Before the state of `root` is taken. `isElsewhere` says which parameters are someone else's to save. */
export function expectAllSaved(
  where: string,
  root: AnyModule,
  isElsewhere = (parameter: Tensor): boolean => parameterRecordOf(parameter).isKnown,
): void {
  if (!isAnyHidden) return;
  const members = new Set<object>(membersOf(root).map(({ member }) => member));
  const records = root.modules().map(moduleRecordOf);
  for (const [parameter, description] of hiddenIn(records)) {
    if (members.has(parameter) || isElsewhere(parameter)) continue;
    throw new FlashtraceError(
      'INVALID_ARGUMENT',
      `${where}: ${description}, so the state would lack it, though it has had a gradient. ${REMEDY}`,
    );
  }
}

/** `layer`, on which neither train() nor eval() has ever been called, is about to act on its mode. */
export function expectModeReaches(layer: AnyModule): void {
  const found = calls.length > 0 && !calls[0].module.peekTraining() && findHidingModule(layer);
  if (!found) return;
  moduleRecordOf(calls[0].module).examined.delete(layer);
  throw new FlashtraceError(
    'INVALID_ARGUMENT',
    `the ${classOf(layer)} ${usedBy(found.host)}, so eval() has left it in training mode. Keep it in a public field, or call its own train() or eval()`,
  );
}
