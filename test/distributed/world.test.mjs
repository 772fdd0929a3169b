// What needs no MPI: the launchers' variables and a mesh in a world of one.
import assert from 'node:assert/strict';
import { spawnSync } from 'node:child_process';
import * as ft from 'flashtrace';
import { rankInfoOf } from '../../dist/backend/world/launcher.js';
import { Footprint } from '../../dist/compile/passes/task.js';
import { assertFails } from '../support/errors.mjs';
import { inChild, ROOT } from '../support/process.mjs';
import { printedBy, samplesIn } from '../support/samples.mjs';

describe("a launcher's variables", () => {
  const SLURM = { SLURM_PROCID: '5', SLURM_STEP_NUM_TASKS: '8', SLURM_LOCALID: '1' };
  for (const [name, env, expected] of [
    ['none', {}, [0, 1, 0, false]],
    ['a Slurm batch script', { SLURM_PROCID: '0', SLURM_NTASKS: '8' }, [0, 1, 0, false]],
    ['srun', SLURM, [5, 8, 1, false]],
    ['srun --mpi=pmix', { ...SLURM, PMIX_RANK: '5' }, [5, 8, 1, true]],
    ['MPICH', { PMI_RANK: '3', PMI_SIZE: '4', MPI_LOCALRANKID: '1' }, [3, 4, 1, true]],
    [
      'torchrun under srun',
      { ...SLURM, RANK: '9', WORLD_SIZE: '16', LOCAL_RANK: '2' },
      [9, 16, 2, false],
    ],
  ]) {
    it(`give the rank under ${name}`, () => {
      const { rank, size, localRank, hasMpi } = rankInfoOf(env);
      assert.deepEqual([rank, size, localRank, hasMpi], expected);
    });
  }

  it('are refused where they make no sense', () => {
    const env = { RANK: '4', WORLD_SIZE: '4' };
    assertFails(
      () => rankInfoOf(env),
      'INVALID_ARGUMENT',
      /RANK must be .* from 0 to 3, but got '4'/,
    );
  });

  it('give each rank its own GPU, and start no other', () => {
    const started = (ft) => {
      const addons = require('./dist/backend/addon.js');
      const { addonFor } = addons;
      const ordinals = new Set();
      // Four GPUs, each of which is the CPU.
      const onCpu = ([name, member]) => [
        name,
        typeof member !== 'function' || /^release|^setCollector/.test(name)
          ? member
          : (ordinal, ...rest) => (ordinals.add(ordinal), member(0, ...rest)),
      ];
      const gpus = {
        ...Object.fromEntries(Object.entries(addonFor('cpu')).map(onCpu)),
        deviceCount: () => 4,
      };
      addons.addonFor = (backend) => (backend === 'cuda' ? gpus : addonFor(backend));
      return [ft.bestDevice(), [...ordinals]];
    };
    const env = { RANK: '6', WORLD_SIZE: '8', LOCAL_RANK: '6' };
    assert.deepEqual(inChild(started, [], { env }), ['cuda:2', [2]]);
  });

  it('make a mesh wait for init, and the CPU for MPI', () => {
    const messagesOf = (ft) =>
      [() => ft.mesh({ data: 2 }), () => ft.distributed.init({ device: 'cpu' })].map((call) => {
        try {
          return call();
        } catch ({ message }) {
          return message;
        }
      });
    const [early, unstarted] = inChild(messagesOf, [], { env: { RANK: '1', WORLD_SIZE: '2' } });
    assert.match(early, /rank 1 of 2. Call distributed.init\(\) first/);
    assert.match(unstarted, /MPI's, which torchrun has not set up/);
  });
});

describe('a mesh in a world of one', () => {
  const meshOfOne = () => ft.mesh({ data: 1, model: 1 });
  afterEach(() => ft.setGlobalMesh(null));

  it("runs the docs' sample", () => {
    assert.ok(Number(printedBy(samplesIn('distributed.md')[0])) > 0);
  });

  it('refuses bad arguments by name', () => {
    const [mesh, x, q] = [meshOfOne(), ft.zeros([2, 2]), ft.zeros([1, 2, 2, 4])];
    const partitionSpec = ['data', null, null, null];
    for (const [call, pattern, code = 'INVALID_ARGUMENT'] of [
      [() => ft.mesh({}), /axes must be the size of each axis/],
      [() => ft.mesh({ data: 2 }), /the world's, 1, but got { data: 2 }/],
      [() => ft.markSharding(x, {}, [null, null]), /mesh must be a mesh/],
      [() => ft.markSharding(x, mesh, ['data']), /each of the 2 dims/, 'SHAPE_MISMATCH'],
      [() => ft.markSharding(x, mesh, ['data', 'data']), /each at most once/],
      [() => ft.markSharding(x, mesh, ['toString', null]), /of the mesh's axes \(data, model\)/],
      [() => ft.markSharding(x, mesh, [0, null]), /partitionSpec must be an array with/],
      [() => ft.attention(q, q, q, { partitionSpec }), /the global mesh must be set/],
      [() => ft.distributed.fullyShard(x, mesh, 'data'), /model must be a Module/],
      [() => ft.distributed.init({ timeout: 0 }), /timeout must be a number of seconds/],
      [() => ft.ops.allReduce({ x, ranks: [0, 1] }), /ranks must be distinct ranks below 1/],
      [() => ft.ops.allToAll({ x, ranks: [0] }), /a part for each rank/, 'SHAPE_MISMATCH'],
      [
        () => ft.ops.geluBackward({ grad: x, x: ft.markSharding(x, mesh, ['data', null]) }),
        /^geluBackward has no sharding rule, and x is .* sharded \["data",null\]/,
        'NOT_SUPPORTED',
      ],
    ])
      assertFails(call, code, pattern);
  });

  it('keeps each sharding through a compiled function', () => {
    const double = ft.compile((x) => x.mul(2));
    for (const spec of [
      ['data', null],
      [null, 'data'],
      [null, null],
      ['data', null],
    ]) {
      const result = double(ft.markSharding(ft.ones([2, 2]), meshOfOne(), spec));
      assert.deepEqual(ft.distributed.partitionSpecOf(result), spec);
    }
    assert.equal(double.stats.traces, 1);
  });

  it('keeps a Splash config a value', () => {
    const settings = { mesh: meshOfOne(), qkvPartitionSpec: [['data', 'model'], null, null, null] };
    const config = new ft.SplashAttentionConfig(settings);
    assert.ok(ft.SplashAttentionConfig.fromJSON(JSON.stringify(config)).equals(config));
    assert.ok(!config.equals(new ft.SplashAttentionConfig({ mesh: meshOfOne() })));
    assert.throws(() => config.qkvPartitionSpec[0].pop(), TypeError);
  });

  it('keeps unused and repeated collectives in a graph, and never swaps two', () => {
    const twice = (x) => [0, 1].forEach(() => ft.ops.allReduce({ x, ranks: [0] }));
    assert.deepEqual(ft.explain(twice)(ft.ones([2])).opsPerGraph, [['allReduce', 'allReduce']]);
    const collective = { uses: [], writes: [], ordered: true };
    assert.ok(new Footprint().add(collective).conflictsWith(collective));
  });
});

describe("NCCL's declarations", () => {
  const { NCCL_INCLUDE } = process.env;
  (NCCL_INCLUDE ? it : it.skip)('agree with its header', () => {
    const args = ['-std=c++17', '-Inative', `-I${NCCL_INCLUDE}`, '-c', '-o', '/dev/null'];
    const { status, stderr } = spawnSync(
      process.env.CUDACXX ?? 'nvcc',
      [...args, 'test/distributed/nccl-header.cc'],
      { cwd: ROOT, encoding: 'utf8' },
    );
    assert.equal(status, 0, stderr);
  });
});
