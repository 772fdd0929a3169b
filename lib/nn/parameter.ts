import { expectFloating, expectTensor, KINDS, readOptions } from '../core/checks';
import { isFloating } from '../core/dtype';
import { noGrad } from '../core/mode';
import { keep } from '../core/scope';
import { Tensor, type Source } from '../core/tensor';
import { noteGradient, noteUse } from './hidden';
import { registerKind } from './members';

/** A tensor that is part of a module's state. It shares `data`'s memory if that is contiguous. */
export abstract class ModuleTensor extends Tensor {
  protected constructor(data: Tensor) {
    const source = noGrad(() => expectTensor(new.target.name, 'data', data).contiguous());
    super(source);
    source.dispose();
    keep(this);
    registerKind(this, 'tensor');
  }
}

/** What a module learns. */
export class Parameter extends ModuleTensor {
  constructor(data: Tensor, options?: { requiresGrad?: boolean }) {
    const { requiresGrad } = readOptions('Parameter', options, { requiresGrad: KINDS.boolean });
    if (requiresGrad) expectFloating('Parameter', 'data', expectTensor('Parameter', 'data', data));
    super(data);
    this.requiresGrad = requiresGrad ?? isFloating(this.dtype);
  }

  /** @internal */
  override source(): Source {
    noteUse(this);
    return super.source();
  }

  /** @internal */
  override replaceGrad(grad: Tensor | null): void {
    if (grad) noteGradient(this);
    super.replaceGrad(grad);
  }
}

/** State that moves with a module and is not learned. */
export class Buffer extends ModuleTensor {
  /** Whether `stateDict` lists it. */
  readonly persistent: boolean;

  constructor(data: Tensor, options?: { persistent?: boolean }) {
    const { persistent = true } = readOptions('Buffer', options, { persistent: KINDS.boolean });
    super(data);
    this.persistent = persistent;
  }
}
