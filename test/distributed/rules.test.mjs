import assert from 'node:assert/strict';
import { onEachDevice } from '../support/devices.mjs';
import { assertClose, onRanks, withMpi } from '../support/ranks.mjs';
import { CASES } from './jobs/rules.mjs';

withMpi('sharding rules on a 2 × 2 mesh', () => {
  let ranks;
  before(
    () => void (ranks = onRanks(4, 'rules.all', Number(process.env.FLASHTRACE_FUZZ_ROUNDS ?? 24))),
  );

  for (const name of Object.keys(CASES)) {
    it(`${name} gives the whole tensors' result and gradients, or refuses`, () => {
      assert.ok(ranks[0].agreed[name] >= 3, `only ${ranks[0].agreed[name]} splits were taken`);
    });
  }

  it('follow a model from meta, through accumulation and a skipped step, to another sharding', () => {
    for (const {
      loops: [alone, sharded],
    } of ranks) {
      assertClose(sharded.values, alone.values);
      assert.deepEqual(sharded.specs, [['a', 'b'], ['a'], ['a', null], ['a', 'b']]);
    }
  });

  it("start each bucket's sum before the next layer's backward pass, and wait at the end", () => {
    const backward = ranks[0].layered.ops.filter((op) => /^(matmul|allReduce.+)$/.test(op));
    assert.equal(
      backward.join(' ').replaceAll('allReduce', ''),
      'matmul matmul Start matmul matmul Start matmul Start Wait Wait Wait',
    );
  });

  it("gather the next layer's weights under this one's products, in both passes", () => {
    const SHORT = {
      allGather: 'gather',
      collectiveWait: 'wait',
      reduceScatter: 'reduce',
      linear: 'x',
      matmul: 'x',
    };
    for (const kernels of ranks[0].layered.prefetched) {
      assert.equal(
        kernels.flatMap((name) => SHORT[name] ?? []).join(' '),
        'gather wait gather x wait gather x wait x ' +
          'gather wait gather x x reduce wait x x reduce x reduce',
      );
    }
  });

  it('gather in one order whether a rank runs compiled or not, through a checkpoint too', () => {
    for (const { layered } of ranks) assertClose(...layered.mixed);
  });

  it("keep within twice one process's error under autocast", () => {
    const { alone, sharded } = ranks[0].layered.errors;
    assert.ok(sharded <= 2 * alone, `${sharded} against ${alone}`);
  });

  it('lay the ranks out in row-major order, with one seed', () => {
    const { drawn } = ranks[0].own;
    ranks.forEach(({ own }, rank) => {
      const [a, b] = [rank >> 1, rank & 1];
      const shard = [2 * a, 2 * a + 1];
      assert.deepEqual(own, { coordinates: { a, b }, whole: [0, 4, 2, 6], shard, drawn });
    });
  });

  for (const [name, pattern] of Object.entries({
    mesh: /^INVALID_ARGUMENT mesh: axes must be .* the world's, 4, but got { data: 3 }/,
    indivisible: /^SHAPE_MISMATCH markSharding: dim 0 .* a multiple of 2, .* 'data', but got 3/,
    softmax: /^NOT_SUPPORTED softmax has no sharding rule for x with dim 1 split over 'model'/,
    clash: /^NOT_SUPPORTED add has no sharding rule for y with dim 1 .* beside another dim/,
    meshes: /^INVALID_ARGUMENT add: y must be on the mesh of x/,
    shapes: /^SHAPE_MISMATCH add: shapes \[4\] and \[2\]/,
    sequence: /^NOT_SUPPORTED .* for dropout in a ring over 'data' and 'model'. Turn it off/,
    groups: /^SHAPE_MISMATCH attention: dim 2 of k must be a multiple of 2/,
    overflow: /^INVALID_ARGUMENT int32 overflow/,
    write: /^INVALID_ARGUMENT copy_: the target must be other than a part of a fully sharded/,
  })) {
    it(`refuse by name: ${name}`, () => {
      for (const { refusals } of ranks) assert.match(refusals[name], pattern);
    });
  }
});

withMpi('the collectives', () => {
  onEachDevice('on 2 ranks', (device) => {
    it('give their results and gradients', () => {
      const gathered = [
        [0, 1],
        [10, 11],
      ];
      onRanks(2, 'rules.collectives', device).forEach((results, rank) =>
        assert.deepEqual(results, {
          allReduce: [
            [10, 12],
            [3, 3],
          ],
          allGather: [gathered, [3, 3]],
          reduceScatter: [10 + 2 * rank, [1, 2]],
          allToAll: [
            [rank, 10 + rank],
            [1, 2],
          ],
          sendRecv: [gathered[1 - rank], [2 - rank, 2 - rank]],
        }),
      );
    });
  });
});
