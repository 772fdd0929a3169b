// Reading format 1, which did not save the layers that a module keeps in a set or a helper object.
import { warnOnce } from '../../backend/errors';
import { membersOf } from '../../nn/members';
import type { Module } from '../../nn/module';
import type { StateDict } from '../../nn/state';
import { zerosLike } from '../../ops/creation';
import { renumbered } from '../../optim/names';
import type { Optimizer } from '../../optim/optimizer';
import { modulesIn, optimizersIn, type Parts } from './parts';

/** Adds the present values of such layers, and gives the members that it added. */
function completeModule(module: Module, state: StateDict): { name: string; member: object }[] {
  const own = module.stateDict();
  const absent = membersOf(module).filter(
    ({ name, isIndirect }) => isIndirect && Object.hasOwn(own, name) && !Object.hasOwn(state, name),
  );
  for (const { name } of absent) state[name] = own[name];
  return absent;
}

const parameterKeys = (state: StateDict): string[] =>
  Object.keys(state).filter((key) => /^\d+\./.test(key));

/** The saved indices count only the other parameters. The `absent` ones start afresh. */
function completeOptimizer(
  optimizer: Optimizer,
  state: StateDict,
  absent: ReadonlySet<object>,
): StateDict {
  const { parameters } = optimizer;
  const own = optimizer.stateDict();
  if (parameterKeys(state).length >= parameterKeys(own).length) return state;
  let [kept, added] = [0, parameters.filter((weight) => !absent.has(weight)).length];
  const whole = renumbered(
    state,
    parameters.map((weight) => (absent.has(weight) ? added++ : kept++)),
  );
  for (const key of parameterKeys(own))
    if (absent.has(parameters[parseInt(key)])) whole[key] = zerosLike(own[key]);
  return whole;
}

/** Fills in `states`, and gives them. Call it in `temporaries`. */
export function completeFormat1(
  path: string,
  parts: Parts,
  states: Record<string, StateDict>,
): Record<string, StateDict> {
  const absent = new Set<object>();
  for (const [part, module] of modulesIn(parts)) {
    for (const { name, member } of completeModule(module, states[part])) {
      absent.add(member);
      warnOnce(
        `${path} ${part}`,
        `${path} was saved without the layers of ${part} that are in sets or helper objects, such as ${name}. They keep their present values`,
      );
    }
  }
  for (const [part, optimizer] of absent.size > 0 ? optimizersIn(parts) : [])
    states[part] = completeOptimizer(optimizer, states[part], absent);
  return states;
}
