// On Hopper, makes one kernel of products that share an input, such as q, k and v. Each keeps its own
// weight, result and epilogue, so nothing is concatenated.
import { sameView } from '../../backend/view';
import { passTypesOf } from '../../ir/emit-product';
import { operandsOf, passesOf, type Hopper } from '../../ir/product';
import { FURTHEST_MOVE, summingOf } from '../passes/product-sums';
import { Footprint, type Touches } from '../passes/task';
import { touchesOf, type Planned } from './expressions';
import { storing, workOf, writtenByPart, type NamedPart, type Products } from './product-parts';

/** More would lengthen the kernel's code and parameters, and fill its last wave no better. */
const MOST_PARTS = 4;

interface Member {
  readonly place: number;
  readonly part: NamedPart;
  /** As a kernel of its own. */
  readonly time: number;
}

function touchesOfPart(part: NamedPart): Touches {
  const writes = writtenByPart(part);
  const uses = [...part.sums.flatMap(operandsOf), ...part.epilogue.expression.tensors, ...writes];
  return { uses: uses.map(({ storage }) => storage), writes: writes.map(({ storage }) => storage) };
}

function canStandBeside({ sums: a }: NamedPart, { sums: b }: NamedPart): boolean {
  const [first, second] = [a, b].map(passesOf);
  return (
    a.length === b.length &&
    sameView(first[0].left.view, second[0].left.view) &&
    passTypesOf(a).join() === passTypesOf(b).join() &&
    first.every(({ depth }, i) => depth === second[i].depth)
  );
}

class Gatherer {
  constructor(
    private readonly products: Products,
    private readonly plan: readonly Planned[],
    private readonly chip: Hopper,
  ) {}

  /** Joins to the product at `place` those of the later ones that gain most, if any gain. */
  gatherFrom(place: number): void {
    const first = this.memberAt(place);
    if (!first) return;
    const members = [first];
    const moving = new Footprint().add(touchesOfPart(first.part));
    const end = Math.min(place + FURTHEST_MOVE, this.plan.length);
    let best = { gain: 0, count: 1 };
    for (let later = place + 1; later < end && members.length < MOST_PARTS; later++) {
      if (this.touchesAt(later).some((touches) => moving.conflictsWith(touches))) break;
      const member = this.memberAt(later);
      if (!member || !canStandBeside(first.part, member.part)) continue;
      members.push(member);
      moving.add(touchesOfPart(member.part));
      if (!this.chip.isFilledBy(...members.flatMap(({ part }) => part.sums))) continue;
      const apart = members.reduce((sum, { time }) => sum + time, 0);
      const gain = apart - this.chip.ownTimeOf(...members.map(({ part }) => workOf(part)));
      if (gain > best.gain) best = { gain, count: members.length };
    }
    if (best.count === 1) return;
    const chosen = members.slice(0, best.count);
    for (const member of chosen) this.products.set(member.place, []);
    this.products.set(
      chosen[best.count - 1].place,
      chosen.map(({ part }) => part),
    );
  }

  private touchesAt(place: number): Touches[] {
    const { ordered } = this.plan[place].unit;
    return (
      this.products.get(place)?.map(touchesOfPart) ?? [{ ...touchesOf(this.plan[place]), ordered }]
    );
  }

  private memberAt(place: number): Member | undefined {
    const parts = this.products.get(place);
    if (parts?.length === 1)
      return { place, part: parts[0], time: this.chip.ownTimeOf(workOf(parts[0])) };
    const [task] = this.plan[place].unit.tasks;
    const summing = parts ? undefined : summingOf(task);
    if (!summing) return undefined;
    return { place, part: storing(task.name, summing), time: this.chip.timeAlone(summing.sum) };
  }
}

/** Changes `products`. The earlier products of a kernel wait for its last. */
export function setSideBySide(products: Products, plan: readonly Planned[], chip: Hopper): void {
  const gatherer = new Gatherer(products, plan, chip);
  for (const place of plan.keys()) gatherer.gatherFrom(place);
}
