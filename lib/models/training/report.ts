// A run's losses, as they come.

export interface FinetuneProgress {
  /** The steps that have been taken, of `steps`. */
  step: number;
  steps: number;
  /** This step's. There is none before the first. */
  loss?: number;
  /** Set where it was measured after this step. */
  heldOutLoss?: number;
  /** Without padding. */
  tokensPerSecond: number;
  /** NaN before the first step. */
  secondsLeft: number;
}

export interface History {
  /** One for each step. */
  losses: number[];
  /** The first is from before training. */
  heldOutLosses: { step: number; loss: number }[];
}

/** A terminal rewrites one line. A log gets a line for each twentieth of the run. */
export function printProgress(): (progress: FinetuneProgress) => void {
  return ({ step, steps, loss, heldOutLoss, tokensPerSecond, secondsLeft }) => {
    const stays = heldOutLoss !== undefined || step === steps;
    const { isTTY } = process.stderr;
    if (!stays && (loss === undefined || (!isTTY && step % Math.ceil(steps / 20) > 0))) return;
    const line = [
      `step ${String(step).padStart(String(steps).length)}/${steps}`,
      loss !== undefined &&
        `loss ${loss.toFixed(4)}   ${Math.round(tokensPerSecond)} tokens/s   ${Math.round(secondsLeft)} s left`,
      heldOutLoss !== undefined && `held-out loss ${heldOutLoss.toFixed(4)}`,
    ]
      .filter(Boolean)
      .join('   ');
    process.stderr.write(isTTY ? `\r\x1b[K${line}${stays ? '\n' : ''}` : `${line}\n`);
  };
}
