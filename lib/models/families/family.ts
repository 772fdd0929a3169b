import type { Json } from '../checks';
import type { Placement, PretrainedModel } from '../model';
import type { Settings } from '../settings';

export interface Family {
  /** What `transformers` takes for the keys that a `config.json` lacks. */
  readonly defaults: Json;
  readonly build: (settings: Settings, at: Placement) => PretrainedModel;
}
