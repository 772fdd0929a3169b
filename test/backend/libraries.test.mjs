// What the CUDA addon does where NVIDIA's libraries are old, lack a kernel or wait for a peer.
import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import * as ft from 'flashtrace';
import { onEachDevice, onGpu } from '../support/devices.mjs';
import { withCompiler } from '../support/fusion.mjs';
import { inChild, ROOT } from '../support/process.mjs';

let folder;

function withFolder() {
  before(() => (folder = mkdtempSync(join(tmpdir(), 'flashtrace-'))));
  after(() => rmSync(folder, { recursive: true }));
}

/** Builds one of `stand-ins` as this file of the folder. */
function standIn(name, file, ...flags) {
  const [source, library] = [join(ROOT, `test/backend/stand-ins/${name}.cc`), join(folder, file)];
  mkdirSync(dirname(library), { recursive: true });
  execFileSync('c++', ['-shared', '-fPIC', source, '-o', library, ...flags, '-ldl']);
  return library;
}

withCompiler('NVRTC', () => {
  withFolder();

  it("is the newest copy, and not the one on the loader's path", () => {
    const soname = '-Wl,-soname,libnvrtc.so.13';
    standIn('nvrtc', 'system/libnvrtc.so.13', '-DMINOR=70', soname);
    standIn(
      'nvrtc',
      '.local/share/flashtrace/nvidia/nvrtc/lib/libnvrtc.so.13',
      '-DMINOR=90',
      soname,
    );
    standIn('nvrtc', 'conda/lib/libnvrtc.so.13', '-DMINOR=80', soname);
    const version = () => require('./dist/backend/addon.js').addonFor('cuda').compilerVersion();
    const env = {
      ...{ HOME: folder, CONDA_PREFIX: join(folder, 'conda'), FLASHTRACE_NVRTC: undefined },
      LD_LIBRARY_PATH: join(folder, 'system'),
    };
    assert.equal(inChild(version, [], { env }), 'NVRTC 13.90');
  });
});

/** How many elements of a product with a batch of more than 65,535 are wrong. */
function errorsInLongBatch(ft, device) {
  const count = 2 * 65535 + 7;
  const x = ft.arange(count, { dtype: 'float32', device }).view([count, 1, 1]);
  const product = x
    .expand([count, 2, 2])
    .contiguous()
    .matmul(ft.ones([count, 2, 2], { device }));
  return product.ne(x.mul(2)).sum().item();
}

onEachDevice('a matrix product', (device) => {
  it('takes a batch of more than 65,535', () => assert.equal(errorsInLongBatch(ft, device), 0));
});

onGpu("NVIDIA's libraries", (device) => {
  withFolder();
  before(function () {
    if (!device.startsWith('cuda')) this.skip();
  });

  function withLackingLibrary() {
    const { path } = ft
      .info()
      .backends.flatMap(({ libraries }) => libraries)
      .find(({ name }) => name === 'cuBLASLt');
    const flags = [`-DREAL="${path}"`, path, `-Wl,-rpath,${dirname(path)}`];
    return { FLASHTRACE_CUBLASLT: standIn('cublaslt', 'liblacking.so', ...flags) };
  }

  it('may lack a kernel for a long batch, which then runs in parts', () => {
    assert.equal(inChild(errorsInLongBatch, [device], { env: withLackingLibrary() }), 0);
  });

  it('may lack a kernel for a bias or an activation, which then run by themselves', () => {
    const env = withLackingLibrary();
    const results = (ft, device) => {
      ft.manualSeed(1);
      const options = { device, dtype: 'bfloat16', requiresGrad: true };
      const [x, weight, bias] = [[32, 16], [64, 16], [64]].map((shape) => ft.randn(shape, options));
      return [ft.relu, (h) => ft.gelu(h, { approximate: 'tanh' })].flatMap((activation) => {
        const step = ft.compile(() => {
          const out = activation(ft.linear(x, weight, bias));
          return [out, ...ft.grad(out.to('float32').sin().sum(), [x, bias])];
        });
        return step().map((result) => [...result.dataSync()]);
      });
    };
    const [expected, actual] = [{}, env].map((each) => inChild(results, [device], { env: each }));
    expected.forEach((values, i) => {
      const error = Math.hypot(...values.map((value, j) => value - actual[i][j]));
      assert.ok(error < Math.hypot(...values) / 16, `result ${i} is off by ${error}`);
    });
  });

  describe('where NCCL', () => {
    const withNccl = (fn) =>
      inChild(fn, [device], { env: { FLASHTRACE_NCCL: standIn('nccl', 'libnccl.so') } });

    it('waits to connect in its first collective, give up at the timeout', () => {
      const message = withNccl((ft, device) => {
        ft.distributed.init({ device, engine: 'nccl', timeout: 0.5 });
        try {
          return ft.ops.allReduce({ x: ft.ones([1], { device, dtype: 'int32' }), ranks: [0] });
        } catch (error) {
          return error.message;
        }
      });
      assert.match(message, /gave up after 0.5 s of connecting/);
    });

    it("would need all ranks to capture together, capture no collective as a rank's addresses move", () => {
      const total = withNccl((ft, device) => {
        ft.distributed.init({ device, engine: 'nccl' });
        const step = ft.compile((x) => (ft.ops.allReduce({ x, ranks: [0] }), x.add_(1)));
        const results = Array.from({ length: 200 }, () => step(ft.zeros([1], { device })));
        return ft.cat(results).sum().item();
      });
      assert.equal(total, 200);
    });
  });
});
